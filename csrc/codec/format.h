// The constants of docs/reference/format/codecs.md. Changing one breaks every stored checkpoint.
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

inline constexpr int kMaxClasses = 4;

// What a delta says of its elements. All of it is about their old values.
struct DeltaModel {
  size_t width = 1;       // 1, 2 or 4.
  int exponent_bits = 0;  // At most 8, just below the sign.
  int pivot = 0;          // A difference should be a bit longer for each exponent below this.
  bool sparse = false;    // Then `width` and `classes` are 2, and there are no limits.
  int classes = 1;
  uint8_t limits[kMaxClasses - 1] = {};  // The lowest exponent of every class but the first.
};

// Class 0 of a sparse delta has the smallest element of each group, judged by kSizeBits alone.
inline constexpr size_t kSparseGroup = 32;
inline constexpr uint16_t kSizeBits = 0x7FE0;

// A nudge's remainder has at most this many bits, besides its direction.
inline constexpr int kMaxNudgeShift = 7;

// A token is `kSymbols * bucket + symbol`. The bucket is the bit length of the run of members
// before a jump, and the symbol gives the length of its difference.
inline constexpr int kSymbolBits = 5;
inline constexpr size_t kSymbols = size_t{1} << kSymbolBits;
inline constexpr size_t kBuckets = 21;
inline constexpr size_t kTokens = kBuckets * kSymbols;
inline constexpr int kMaxCodeBits = 10;
inline constexpr int kEndOfSymbol = 15;  // In a list of code lengths.

}  // namespace ckptfast::codec
