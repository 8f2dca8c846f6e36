// The kernels that encode a delta. kernels_masks.h says how they see the elements.
#pragma once

#include "codec/kernels_masks.h"

namespace ckptfast::codec {
namespace {

// Calls store(load(i)) for each i below `count`, with kBatch loads before their stores.
template <typename Load, typename Store>
[[gnu::always_inline]] inline void InBatches(size_t count, Load load, Store store) {
  size_t first = 0;
  for (; first + kBatch <= count; first += kBatch) {
    decltype(load(0)) loaded[kBatch];
#pragma GCC unroll 4
    for (size_t i = 0; i < kBatch; ++i) loaded[i] = load(first + i);
#pragma GCC unroll 4
    for (size_t i = 0; i < kBatch; ++i) store(loaded[i]);
  }
  for (; first < count; ++first) store(load(first));
}

// Continues a bit string whose last byte is clear beyond `size` bits.
struct BitWriter {
  static constexpr size_t kLongest = 56;  // For one Write.

  uint8_t* bytes;
  size_t size;
  uint64_t pending = bytes[size / 8];

  void Write(uint64_t bits, size_t count) {
    pending |= bits << size % 8;
    std::memcpy(bytes + size / 8, &pending, sizeof(pending));
    pending >>= (size % 8 + count) & ~size_t{7};
    size += count;
  }
};

inline void WriteTokens(const FoundChanges& changes, const TokenCode* codes, uint8_t* out) {
  out[0] = 0;
  BitWriter writer{out, 0};
  struct Token {
    uint32_t bits;
    uint32_t length;
  };
  InBatches(
      changes.jump_count,
      [jumps = changes.jumps, codes](size_t i) {
        const TokenCode code = codes[LowBits(jumps[i], FoundChanges::kRunShift)];
        const uint32_t run = jumps[i] >> FoundChanges::kRunShift;
        const uint32_t extra = LengthOf(run | 1);
        return Token{code.bits | static_cast<uint32_t>(LowBits(run, extra)) << code.length,
                     code.length + extra};
      },
      [&](Token token) { writer.Write(token.bits, token.length); });
}

inline NudgeCode PlanNudges(FoundChanges& changes) {
  uint32_t* const nudges = changes.nudges;
  const size_t count = changes.nudge_count;
  const size_t unchanged = nudges[count - 1] / 2 + 1 - count;
  // The best shift is the last that does not take the mean run below about 1.
  const int shift = LengthOf((unchanged + count / 2) * 25 / 24 / count | 1);
  NudgeCode code{shift < kMaxNudgeShift ? shift : kMaxNudgeShift, 0};
  for (size_t i = count - 1; i > 0; --i) nudges[i] -= (nudges[i - 1] | 1) + 1;
  uint32_t bits = count;
  for (size_t i = 0; i < count; ++i) bits += nudges[i] >> (code.shift + 1);
  code.quotients_size = (bits + 7) / 8;
  return code;
}

inline void WriteNudges(const FoundChanges& changes, int shift, uint8_t* quotients,
                        uint8_t* remainders) {
  const uint32_t* const nudges = changes.nudges;
  const size_t count = changes.nudge_count;
  const int width = shift + 1;
  BitWriter writer{quotients, 0, 0};
  for (size_t first = 0; first < count; first += 8, remainders += width) {
    const uint32_t* const some = nudges + first;
    const size_t size = count - first < 8 ? count - first : 8;
    uint64_t codes = 0;
    uint64_t ones = 0;
    size_t length = 0;
    const auto add = [&](size_t i) {
      codes = codes << width | LowBits(some[i], width);
      ones = (2 * ones + 1) << (some[i] >> width) % 64;
      length += (some[i] >> width) + 1;
    };
    if (size == 8) {
#pragma GCC unroll 8
      for (size_t i = 0; i < 8; ++i) add(7 - i);
    } else {
      for (size_t i = size; i-- > 0;) add(i);
    }
    std::memcpy(remainders, &codes, sizeof(codes));
    if (length <= BitWriter::kLongest) {
      writer.Write(ones, length);
      continue;
    }
    for (size_t i = 0; i < size; ++i) {
      size_t zeros = some[i] >> width;
      for (; zeros >= BitWriter::kLongest; zeros -= BitWriter::kLongest) {
        writer.Write(0, BitWriter::kLongest);
      }
      writer.Write(uint64_t{1} << zeros, zeros + 1);
    }
  }
}

template <typename Masks, typename T>
struct Finder {
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr size_t kWordBytes = kWordSize * sizeof(T);

  // A change that waits to be coded is its rank << kPlaceBits | its place in the strip.
  static constexpr int kPlaceBits = 11;
  static_assert(kDeltaStrip == 1 << kPlaceBits);

  // The new and the old elements of a strip, and which of them differ.
  struct Pair {
    const uint8_t* values;
    const uint8_t* olds;
    uint64_t changed[kStripWords];
  };

  // Calls visit(pair, size) for each strip.
  template <typename Visit>
  static void ForEachStrip(const uint8_t* raw, const uint8_t* previous, size_t count, Visit visit) {
    Padded<T> pad[2];
    Pair pair;
    for (size_t done = 0; done < count; done += kDeltaStrip) {
      const size_t size = StripSize(count - done);
      const uint8_t* values = pair.values = pad[0](raw + done * sizeof(T), size);
      const uint8_t* olds = pair.olds = pad[1](previous + done * sizeof(T), size);
      for (size_t word = 0; word < kStripWords; ++word) {
        const size_t at = word * kWordBytes;
        pair.changed[word] = Masks::template Differing<T>(values + at, olds + at);
        for (size_t line = at; line < at + kWordBytes; line += 64) {
          PrefetchAhead(values + line);
          PrefetchAhead(olds + line);
        }
      }
      visit(pair, size);
    }
  }

  template <int kClasses>
  static void FindByExponent(const uint8_t* raw, const uint8_t* previous, size_t count,
                             const DeltaModel& model, FoundChanges* classes) {
    Strip<Masks, T, kClasses> strip;
    uint32_t waiting[kDeltaStrip + 1];
    ForEachStrip(raw, previous, count, [&](const Pair& pair, size_t size) {
      strip.Classify(pair.olds, size, model);
      for (int c = 0; c < kClasses; ++c) {
        const uint64_t* members = strip.members[c];
        uint32_t words = 0;  // Skipping the empty ones by a branch would often be mispredicted.
        for (size_t word = kStripWords; word-- > 0;) {
          words = 2 * words + ((pair.changed[word] & members[word]) != 0);
        }
        uint32_t* next = waiting;
        for (; words != 0; words &= words - 1) {
          const size_t word = __builtin_ctz(words);
          const uint32_t first = classes[c].passed + strip.before[c][word];
          for (uint64_t left = pair.changed[word] & members[word]; left != 0; left &= left - 1) {
            const size_t bit = __builtin_ctzll(left);
            const uint32_t rank =
                first + (kClasses == 1 ? bit : __builtin_popcountll(LowBits(members[word], bit)));
            *next++ = rank << kPlaceBits | (word * kWordSize + bit);
          }
        }
        Add(pair, waiting, next, model, classes[c]);
        classes[c].passed += strip.before[c][kStripWords];
      }
    });
  }

  static void FindSparse(const uint8_t* raw, const uint8_t* previous, size_t count,
                         const DeltaModel& model, FoundChanges* classes) {
    uint16_t places[kDeltaStrip + 4];
    uint32_t waiting[2][kDeltaStrip + 1];
    ForEachStrip(raw, previous, count, [&](const Pair& pair, size_t size) {
      const size_t changes = ListSetBits(pair.changed, places);
      const uint32_t passed[2] = {classes[0].passed, classes[1].passed};
      const size_t groups = size / kSparseGroup;
      uint32_t* next[2] = {waiting[0], waiting[1]};
      InBatches(
          changes,
          [&](size_t i) {
            const size_t group = places[i] / kSparseGroup;
            const size_t least = Masks::Smallest(pair.olds + group * kSparseGroup * sizeof(T));
            return size_t{2} * places[i] +
                   (size_t{least == places[i] % kSparseGroup} & size_t{group < groups});
          },
          [&](size_t marked) {
            const size_t place = marked / 2;
            *next[0] = (passed[0] + place / kSparseGroup) << kPlaceBits | place;
            *next[1] = (passed[1] + place) << kPlaceBits | place;
            next[0] += marked & 1;
            next[1] += ~marked & 1;
          });
      for (int c = 0; c < 2; ++c) Add(pair, waiting[c], next[c], model, classes[c]);
      classes[0].passed += groups;
      classes[1].passed += size;
    });
  }

  // Takes four bits at a time, since a branch for each would often be mispredicted.
  static size_t ListSetBits(const uint64_t* words, uint16_t* places) {
    size_t count = 0;
    for (size_t word = 0; word < kStripWords; ++word) {
      uint64_t left = words[word];
      uint16_t* next = places + count;
      count += __builtin_popcountll(left);
      do {
        for (int i = 0; i < 4; ++i, left &= left - 1) {
          *next++ = word * kWordSize + __builtin_ctzll(left | uint64_t{1} << 63);
        }
      } while (left != 0);
    }
    return count;
  }

  static void Add(const Pair& pair, uint32_t* begin, const uint32_t* end, const DeltaModel& model,
                  FoundChanges& found) {
    if (found.takes_nudges) end = TakeNudges(pair.values, pair.olds, begin, end, found);
    AddJumps(pair.values, pair.olds, begin, end, model, found);
  }

  // Leaves the other changes at `begin`, and returns their end.
  [[gnu::noinline]] static uint32_t* TakeNudges(const uint8_t* values, const uint8_t* olds,
                                                uint32_t* begin, const uint32_t* end,
                                                FoundChanges& found) {
    struct Step {
      uint32_t change;
      T above;  // The difference plus 1, which is 0 or 2 for a nudge.
    };
    uint32_t* nudge = found.nudges + found.nudge_count;
    uint32_t* left = begin;
    InBatches(
        end - begin,
        [=](size_t i) {
          const size_t place = begin[i] % kDeltaStrip;
          return Step{begin[i],
                      static_cast<T>(LoadAt<T>(values, place) - LoadAt<T>(olds, place) + 1)};
        },
        [&](Step step) {
          const size_t is_nudge = (step.above & ~T{2}) == 0;
          *nudge = 2 * (step.change >> kPlaceBits) + step.above / 2;
          *left = step.change;
          nudge += is_nudge;
          left += 1 - is_nudge;
        });
    found.nudge_count = nudge - found.nudges;
    return left;
  }

  [[gnu::noinline]] static void AddJumps(const uint8_t* values, const uint8_t* olds,
                                         const uint32_t* begin, const uint32_t* end,
                                         const DeltaModel model, FoundChanges& found) {
    const size_t count = end - begin;
    uint32_t* const jumps = found.jumps + found.jump_count;
    uint64_t zigzags[kDeltaStrip];
    uint32_t run_start = found.run_start;
    for (size_t i = 0; i < count; ++i) {
      const size_t place = begin[i] % kDeltaStrip;
      const uint32_t run = (begin[i] >> kPlaceBits) - run_start;
      run_start += run + 1;
      const T old = LoadAt<T>(olds, place);
      zigzags[i] = Zigzag(LoadAt<T>(values, place), old);
      const int extra = ExpectedExtra(ExponentOf(old, model.exponent_bits), model.pivot);
      const uint32_t symbol = (LengthOf(zigzags[i]) - 1 - extra) & (kBits - 1);
      jumps[i] = run << FoundChanges::kRunShift | (LengthOf(2 * run + 1) * kSymbols + symbol);
    }
    BitWriter differences{found.differences, found.difference_bits};
    InBatches(
        count, [&](size_t i) { return zigzags[i]; },
        [&](uint64_t z) { differences.Write(LowBits(z, LengthOf(z)), LengthOf(z)); });
    InBatches(
        count, [&](size_t i) { return LowBits(jumps[i], FoundChanges::kRunShift); },
        [&](size_t token) { ++found.token_counts[token]; });
    found.jump_count += count;
    found.difference_bits = differences.size;
    found.run_start = run_start;
  }
};

}  // namespace
}  // namespace ckptfast::codec
