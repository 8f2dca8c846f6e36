// What the delta kernels share. Like kernels_common.h, each kernels_*.cc compiles its own copy.
//
// They see a strip of elements as one bit mask for each class, in words of 64 elements. Only the
// masks take a pass over every element, and a sparse delta is applied without them.
#pragma once

#include "codec/difference.h"
#include "codec/kernels.h"

namespace ckptfast::codec {
namespace {

inline constexpr size_t kWordSize = 64;
inline constexpr size_t kStripWords = kDeltaStrip / kWordSize;

// A load may have to wait for the addresses of all stores before it. So loops work out this many
// addresses before they store to any.
inline constexpr size_t kBatch = 4;

inline uint64_t LowBits(uint64_t bits, size_t count) { return bits & ((uint64_t{1} << count) - 1); }

// For each 8-bit mask, the positions of its set bits plus `offset`, lowest first.
struct CompactionTable {
  constexpr explicit CompactionTable(int offset) {
    for (int mask = 0; mask < 256; ++mask) {
      int kept = 0;
      for (int bit = 0; bit < 8; ++bit) {
        if (mask >> bit & 1) rows[mask][kept++] = bit + offset;
      }
    }
  }
  alignas(64) uint8_t rows[257][8] = {};  // One spare row allows 16-byte loads.
};

inline constexpr CompactionTable kCompactLow(0);

// The operations that an instruction set may do better.
struct PortableMasks {
  template <typename Test>
  static uint64_t MaskWhere(Test test) {
    uint8_t flags[kWordSize];
    for (size_t i = 0; i < kWordSize; ++i) flags[i] = test(i);
    uint64_t mask = 0;
    for (size_t i = 0; i < 8; ++i)
      mask |= LoadAt<uint64_t>(flags, i) * 0x0102040810204080 >> 56 << 8 * i;
    return mask;
  }

  // Which of 64 elements differ.
  template <typename T>
  static uint64_t Differing(const uint8_t* a, const uint8_t* b) {
    return MaskWhere([&](size_t i) { return LoadAt<T>(a, i) != LoadAt<T>(b, i); });
  }

  // Which of 64 elements have an exponent below each of the model's limits.
  template <typename T, int kLimits>
  static void Below(const uint8_t* elements, const DeltaModel& model, uint64_t* masks) {
    uint8_t exponents[kWordSize];
    for (size_t i = 0; i < kWordSize; ++i) {
      exponents[i] = ExponentOf(LoadAt<T>(elements, i), model.exponent_bits);
    }
    for (int limit = 0; limit < kLimits; ++limit) {
      masks[limit] = MaskWhere([&](size_t i) { return exponents[i] < model.limits[limit]; });
    }
  }

  // How many of kStripWords `ends` are at most `rank`.
  static size_t CountUpTo(const uint16_t* ends, uint32_t rank) {
    uint16_t count = 0;
#pragma GCC unroll 1
    for (size_t i = 0; i < kStripWords; ++i) count += ends[i] <= static_cast<uint16_t>(rank);
    return count;
  }

  // The position of the set bit that has `rank` others below it.
  static size_t Select(uint64_t mask, uint32_t rank) {
    constexpr uint64_t kOnes = 0x0101010101010101;
    uint64_t sums = mask - (mask >> 1 & kOnes * 0x55);
    sums = (sums & kOnes * 0x33) + (sums >> 2 & kOnes * 0x33);
    sums = ((sums + (sums >> 4)) & kOnes * 0x0F) * kOnes;  // Set bits up to the end of each byte.
    const uint64_t passed = ((rank | 0x80) * kOnes - sums) >> 7 & kOnes;
    const size_t shift = 8 * (passed * kOnes >> 56);
    return shift + kCompactLow.rows[mask >> shift & 0xFF][rank - (sums << 8 >> shift & 0xFF)];
  }

  // The position of the smallest of kSparseGroup 16-bit elements.
  static size_t Smallest(const uint8_t* group) {
    int16_t least = INT16_MAX;
#pragma GCC unroll 1
    for (uint16_t i = 0; i < kSparseGroup; ++i) {
      const auto key = static_cast<int16_t>((LoadAt<uint16_t>(group, i) & kSizeBits) | i);
      least = key < least ? key : least;
    }
    return least % kSparseGroup;
  }

  // Turns entries that hold sums of quotients into those of ListedChanges::nudges. May go on to the
  // next multiple of 8.
  static void AddRemainders(const uint8_t* remainders, int shift, size_t count, uint32_t* entries) {
    uint32_t sum = -1;
    for (size_t i = 0; i < count; i += 8, remainders += shift + 1) {
      uint64_t bits = LoadAt<uint64_t>(remainders);
      for (size_t j = i; j < i + 8; ++j, bits >>= shift + 1) {
        sum += LowBits(bits >> 1, shift) + 1;
        entries[j] = 2 * ((entries[j] << shift) + sum) + static_cast<uint32_t>(bits & 1);
      }
    }
  }
};

// The address may be beyond the chunk, which a prefetch ignores.
inline void PrefetchAhead(const uint8_t* at, size_t by = 4096) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(at) + by), 0, 3);
}

inline size_t StripSize(size_t left) { return left < kDeltaStrip ? left : kDeltaStrip; }

// Which elements of a strip are in each class, and how many come before each word.
template <typename Masks, typename T, int kClasses>
struct Strip {
  static constexpr size_t kWordBytes = kWordSize * sizeof(T);

  uint64_t members[kClasses][kStripWords];
  uint16_t before[kClasses][kStripWords + 1];

  // `elements` is a whole strip, of which the first `count` belong to the chunk.
  void Classify(const uint8_t* elements, size_t count, const DeltaModel model) {
    uint32_t totals[kClasses] = {};
    for (size_t word = 0; word < kStripWords; ++word) {
      for (size_t line = 0; line < kWordBytes; line += 64) {
        PrefetchAhead(elements + word * kWordBytes + line);
      }
      uint64_t below[kClasses];
      if constexpr (kClasses > 1) {
        Masks::template Below<T, kClasses - 1>(elements + word * kWordBytes, model, below);
      }
      below[kClasses - 1] = ~uint64_t{0};
      for (int c = 0; c < kClasses; ++c) {
        members[c][word] = c == 0 ? below[c] : below[c] ^ below[c - 1];
        before[c][word] = totals[c];
        totals[c] += __builtin_popcountll(members[c][word]);
      }
    }
    for (int c = 0; c < kClasses; ++c) {
      before[c][kStripWords] = totals[c];
      if (count == kDeltaStrip) continue;
      // The padding is in no class.
      const size_t last = count / kWordSize;
      const int kept = __builtin_popcountll(LowBits(members[c][last], count % kWordSize));
      for (size_t word = last; word < kStripWords; ++word)
        before[c][word + 1] = before[c][last] + kept;
    }
  }
};

// Gives a whole strip to read, padded with zeros if the chunk ends first.
template <typename T>
struct Padded {
  uint8_t copy[kDeltaStrip * sizeof(T)];

  const uint8_t* operator()(const uint8_t* elements, size_t count) {
    if (count == kDeltaStrip) return elements;
    std::memset(copy, 0, sizeof(copy));
    std::memcpy(copy, elements, count * sizeof(T));
    return copy;
  }
};

}  // namespace
}  // namespace ckptfast::codec
