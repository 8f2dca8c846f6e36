// The constants of docs/codecs.md. Changing one breaks every stored checkpoint.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace ckptfast::codec {

static_assert(std::endian::native == std::endian::little, "ckptfast needs a little-endian host");

inline constexpr uint8_t kZstdCodec = 1;
inline constexpr uint8_t kPlanesCodec = 2;

// Raw bytes in every block of a chunk but its last.
inline constexpr size_t kBlockSize = size_t{1} << 17;
inline constexpr size_t kMaxPlanes = 8;

// Packed codes come in groups of kLanes lanes, with eight codes in each lane.
inline constexpr size_t kLanes = 32;
inline constexpr size_t kGroupSize = 8 * kLanes;

constexpr size_t GroupCount(size_t count) { return (count + kGroupSize - 1) / kGroupSize; }
constexpr size_t PackedSize(size_t count, int bits) { return GroupCount(count) * kLanes * bits; }

// The first byte of a stream.
enum class Method : uint8_t { kVerbatim, kConstant, kField, kTier, kRans };

// How many field and tier streams may enclose another stream.
inline constexpr int kMaxDepth = 8;

// Rotate a value left by `rotation`: its low `bits` bits are the field.
struct Field {
  int rotation = 0;
  int bits = 0;
};

inline constexpr int kMaxTierBits = 4;

// Code 0 is the escape, so symbols[0] stays zero. Any other code stands for its symbol.
struct Tier {
  int bits = 0;
  uint8_t symbols[1 << kMaxTierBits] = {};
};

}  // namespace ckptfast::codec
