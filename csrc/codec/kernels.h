// The inner loops, once for each instruction set. Every set gives the same results.
#pragma once

#include <cstddef>
#include <cstdint>

#include "codec/chunk.h"
#include "codec/format.h"

namespace ckptfast::codec {

// Room for an XXH3 streaming state.
struct HashState {
  alignas(64) unsigned char opaque[640];
};

// How a chunk's bytes divide into planes.
struct Layout {
  size_t width;  // 1, 2, 4 or 8.
  int rotation;  // The top 16 bits of each element are rotated left by this, 0 to 7.
};

// Memory that is needed next. Kernels that are bound by arithmetic prefetch it as they go.
struct Lookahead {
  const uint8_t* next = nullptr;
  const uint8_t* end = nullptr;
};

// Kernels that work in groups may read or write this far beyond the last group of `escapes`.
inline constexpr size_t kOverrun = 32;

struct Kernels {
  const char* name;

  Hash128 (*hash128)(const uint8_t* bytes, size_t size);
  uint64_t (*hash64)(const uint8_t* bytes, size_t size);
  void (*hash_start)(HashState& state);
  void (*hash_add)(HashState& state, const uint8_t* bytes, size_t size);
  Hash128 (*hash_end128)(const HashState& state);
  uint64_t (*hash_end64)(const HashState& state);

  // Returns kHasNan | kHasInfinity for the whole elements in `bytes`.
  uint8_t (*scan)(const uint8_t* bytes, size_t size, Element element);

  // Returns the bits in which any of `count` values differs from `first`.
  uint8_t (*varying_bits)(const uint8_t* values, size_t count, uint8_t first);

  // Move elements `begin` to `end` between `raw` and the planes, and touch nothing else.
  void (*split)(const uint8_t* raw, size_t begin, size_t end, Layout, uint8_t* const* planes);
  void (*join)(const uint8_t* const* planes, size_t begin, size_t end, Layout, uint8_t* raw);

  // `rest` may be `values`.
  void (*encode_field)(const uint8_t* values, size_t groups, Field, uint8_t* packed, uint8_t* rest);
  void (*decode_field)(const uint8_t* packed, size_t groups, Field, const uint8_t* rest,
                       uint8_t* values);

  // Both return the number of escapes. To encode, different symbols must differ in their low four
  // bits, and `escapes` may be `values`. Either way `escapes` has room for every value.
  size_t (*encode_tier)(const uint8_t* values, size_t groups, const Tier&, uint8_t* packed,
                        uint8_t* escapes, Lookahead&);
  size_t (*decode_tier)(const uint8_t* packed, size_t groups, const Tier&, const uint8_t* escapes,
                        uint8_t* values, Lookahead&);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;  // Defined on x86-64 only.
extern const Kernels kNeonKernels;  // Defined on AArch64 only.

// The fastest set that this processor can run.
const Kernels& NativeKernels();

// The native set, unless the environment asks for the portable one.
const Kernels& ActiveKernels();

}  // namespace ckptfast::codec
