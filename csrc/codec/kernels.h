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

// Delta kernels classify this many elements at a time.
inline constexpr size_t kDeltaStrip = 2048;

// Kernels may read or write this far beyond the last byte of a bit string.
inline constexpr size_t kBitsOverrun = 32;

// And this many entries beyond the last of a list of changes.
inline constexpr size_t kListOverrun = 24;

// The changes that the encoder has found in one class.
struct FoundChanges {
  static constexpr int kRunShift = 10;
  static_assert(kTokens <= 1 << kRunShift);

  bool takes_nudges = false;   // Otherwise every change is a jump.
  uint32_t* nudges = nullptr;  // As in ListedChanges, with room for one more.
  size_t nudge_count = 0;
  uint32_t* jumps = nullptr;  // Each is run << kRunShift | token.
  size_t jump_count = 0;
  uint8_t* differences = nullptr;  // A bit string, whose first byte must start as zero.
  size_t difference_bits = 0;
  uint32_t passed = 0;     // Members so far.
  uint32_t run_start = 0;  // The rank after that of the last jump.
  uint32_t token_counts[kTokens] = {};
};

struct NudgeCode {
  int shift;
  size_t quotients_size;
};

// The changes that the decoder is to make in one class. A member's rank is how many come before it.
// In each list the ranks rise, and kListOverrun times kEnd follow the last.
struct ListedChanges {
  static constexpr uint32_t kEnd = UINT32_MAX;

  const uint32_t* nudges = nullptr;  // Each is 2 * rank, plus 1 if it goes up.
  const uint32_t* jumps = nullptr;   // Each is rank << kSymbolBits | symbol.
  size_t count = 0;                  // Of both.
  const uint8_t* differences = nullptr;
  size_t difference_size = 0;
};

// A token's code, first bit lowest.
struct TokenCode {
  uint16_t bits = 0;
  uint8_t length = 0;
};

// The token whose code begins some kMaxCodeBits bits.
struct TokenSlot {
  uint8_t length;  // Of the code and the run's low bits together.
  uint8_t code_length;
  uint8_t symbol;
  uint32_t step;  // The shortest run of its bucket, plus one.
};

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

  // Adds the changes in the next `count` elements to those of their classes.
  void (*find_changes)(const uint8_t* raw, const uint8_t* previous, size_t count, const DeltaModel&,
                       FoundChanges* classes);
  // For at least one nudge. Turns the rank of each into its run, which write_nudges needs.
  NudgeCode (*plan_nudges)(FoundChanges&);
  void (*write_nudges)(const FoundChanges&, int shift, uint8_t* quotients, uint8_t* remainders);
  void (*write_tokens)(const FoundChanges&, const TokenCode* codes, uint8_t* out);

  // Lists `count` nudges, at least one. Returns false unless their quotients take exactly `size`
  // bytes and stay within a chunk.
  bool (*read_nudges)(const uint8_t* quotients, size_t size, const uint8_t* remainders, int shift,
                      size_t count, uint32_t* entries);
  // Lists `count` jumps. Returns false unless the tokens take exactly `size` bytes and stay within
  // a chunk.
  bool (*read_tokens)(const uint8_t* in, size_t size, const TokenSlot* slots, size_t count,
                      uint32_t* entries);
  // Returns false unless every entry and every byte of the differences is used.
  bool (*apply_changes)(const ListedChanges* classes, const DeltaModel&, size_t count,
                        uint8_t* raw);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;  // Defined on x86-64 only.
extern const Kernels kNeonKernels;  // Defined on AArch64 only.

// The fastest set that this processor can run.
const Kernels& NativeKernels();

// The native set, unless the environment asks for the portable one.
const Kernels& ActiveKernels();

}  // namespace ckptfast::codec
