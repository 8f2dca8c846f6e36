// The kernels that decode a delta. kernels_masks.h says how they see the elements.
#pragma once

#include "codec/kernels_masks.h"

namespace ckptfast::codec {
namespace {

// For each byte, and each of its set bits in turn: the bit's position, less `kLess` for each set
// bit below it.
template <typename T, int kLess>
struct SetBitTable {
  constexpr SetBitTable() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int i = 0; i < __builtin_popcount(byte); ++i) {
        rows[byte][i] = kCompactLow.rows[byte][i] - kLess * i;
      }
    }
  }
  alignas(64) T rows[256][8] = {};
};

inline constexpr SetBitTable<uint16_t, 0> kSetBits;
inline constexpr SetBitTable<uint32_t, 1> kClearBitsBelow;

using Places = uint16_t __attribute__((vector_size(16)));
using Sums = uint32_t __attribute__((vector_size(32)));

inline bool ReadTokens(const uint8_t* in, size_t size, const TokenSlot* slots, size_t count,
                       uint32_t* entries) {
  size_t used = 0;
  int64_t rank = -1;
  uint64_t bits = LoadAt<uint64_t>(in);
  for (size_t i = 0; i < count; ++i) {
    if (used > 8 * size) return false;
    // The next code comes from what is left of this load, and so need not wait for its own.
    const TokenSlot& slot = slots[LowBits(bits, kMaxCodeBits)];
    const uint64_t fresh = LoadAt<uint64_t>(in + used / 8) >> used % 8;
    bits = fresh >> slot.length;
    used += slot.length;
    rank += static_cast<int64_t>(LowBits(fresh, slot.length) >> slot.code_length) + slot.step;
    entries[i] = (rank << kSymbolBits) + slot.symbol;
  }
  return (used + 7) / 8 == size && rank < int64_t{kChunkSize};
}

template <typename Masks>
bool ReadNudges(const uint8_t* quotients, size_t size, const uint8_t* remainders, int shift,
                size_t count, uint32_t* entries) {
  if (size == 0 || quotients[size - 1] == 0) return false;
  size_t ones = 0;
  for (size_t i = 0; i < size; ++i) {
    if (ones > count) return false;
    const uint8_t byte = quotients[i];
    Sums sums;
    std::memcpy(&sums, kClearBitsBelow.rows[byte], sizeof(sums));
    sums += static_cast<uint32_t>(8 * i - ones);
    std::memcpy(entries + ones, &sums, sizeof(sums));
    ones += __builtin_popcount(byte);
  }
  if (ones != count || entries[count - 1] > kChunkSize >> shift) return false;
  Masks::AddRemainders(remainders, shift, count, entries);
  return true;
}

// ExpectedExtra by the sign and exponent of an old value.
struct Extras {
  int shift;
  uint8_t table[512];

  explicit Extras(const DeltaModel& model)
      : shift(static_cast<int>(8 * model.width) - 1 - model.exponent_bits) {
    const int exponents = 1 << model.exponent_bits;
    for (int i = 0; i < 2 * exponents; ++i)
      table[i] = ExpectedExtra(i & (exponents - 1), model.pivot);
  }
};

// Makes the changes of one class, a range of ranks at a time.
template <typename T>
class Changer {
 public:
  Changer() = default;
  explicit Changer(const ListedChanges& listed) : next_(listed) {}

  // Goes through the next `members` members. place(i) is the index in `elements` of the ith.
  template <typename Place>
  void Advance(uint32_t members, Place place, const Extras& extras, uint8_t* elements) {
    Nudge(members, place, elements);
    Jump(members, place, extras, elements);
    passed_ += members;
  }

  // Whether every change was made, and every byte of the differences used.
  [[nodiscard]] bool finished() const {
    return *next_.nudges == ListedChanges::kEnd && *next_.jumps == ListedChanges::kEnd &&
           (used_ + 7) / 8 == next_.difference_size;
  }

 private:
  static constexpr int kBits = 8 * sizeof(T);

  // Calls change(entry, its element) for the entries of the next `members` members, while
  // `go_on()`. Returns the first that is left.
  template <int kShift, typename Place, typename GoOn, typename Change>
  [[gnu::always_inline]] const uint32_t* ForEach(const uint32_t* entry, uint32_t members,
                                                 Place place, uint8_t* elements, GoOn go_on,
                                                 Change change) const {
    const uint32_t passed = passed_;
    const uint32_t end = (passed + members) << kShift;
    for (; entry[kBatch - 1] < end && go_on(); entry += kBatch) {
      size_t places[kBatch];
      if constexpr (requires { Place::kStride; }) {
#pragma GCC unroll 4
        for (size_t i = kListOverrun - kBatch; i < kListOverrun; ++i) {
          PrefetchAhead(elements, size_t{(entry[i] >> kShift) - passed} * Place::kStride);
        }
      }
#pragma GCC unroll 4
      for (size_t i = 0; i < kBatch; ++i) places[i] = place((entry[i] >> kShift) - passed);
#pragma GCC unroll 4
      for (size_t i = 0; i < kBatch; ++i) change(entry[i], elements + places[i] * sizeof(T));
    }
    for (; *entry < end && go_on(); ++entry) {
      change(*entry, elements + place((*entry >> kShift) - passed) * sizeof(T));
    }
    return entry;
  }

  template <typename Place>
  [[gnu::noinline]] void Nudge(uint32_t members, Place place, uint8_t* elements) {
    const auto change = [](uint32_t nudge, uint8_t* element) {
      const T value = LoadAt<T>(element) + 2 * (nudge & 1) - 1;
      std::memcpy(element, &value, sizeof(T));
    };
    next_.nudges = ForEach<1>(next_.nudges, members, place, elements, [] { return true; }, change);
  }

  template <typename Place>
  [[gnu::noinline]] void Jump(uint32_t members, Place place, const Extras& extras,
                              uint8_t* elements) {
    const uint8_t* const differences = next_.differences;
    const size_t most = 8 * next_.difference_size;
    const int shift = extras.shift;
    size_t used = used_;
    const auto change = [&](uint32_t jump, uint8_t* element) {
      const T old = LoadAt<T>(element);
      const size_t length = ((jump + extras.table[uint32_t{old} >> shift]) & (kBits - 1)) + 1;
      const uint64_t bits = LoadAt<uint64_t>(differences + used / 8) >> used % 8;
      used += length;
      const T value = Unzigzag(LowBits(bits, length) | uint64_t{1} << length, old);
      std::memcpy(element, &value, sizeof(T));
    };
    const auto go_on = [&] { return used <= most; };
    next_.jumps = ForEach<kSymbolBits>(next_.jumps, members, place, elements, go_on, change);
    used_ = used;
  }

  ListedChanges next_;
  uint32_t passed_ = 0;
  size_t used_ = 0;  // Bits of the differences.
};

template <typename Masks, typename T>
struct Applier {
  // Listing the members of a class is quicker than searching for each, if it has more changes than
  // one in this many elements.
  static constexpr size_t kWorthListing = 24;

  // These members are known to lie kStride bytes apart, or nearly, so they can be prefetched.
  struct InGroup {
    static constexpr size_t kStride = kSparseGroup * sizeof(T);
    const uint8_t* elements;

    size_t operator()(size_t group) const {
      return group * kSparseGroup + Masks::Smallest(elements + group * kStride);
    }
  };

  struct Itself {
    static constexpr size_t kStride = sizeof(T);

    size_t operator()(size_t index) const { return index; }
  };

  static bool ApplySparse(const ListedChanges* classes, const DeltaModel& model, size_t count,
                          uint8_t* raw) {
    const Extras extras(model);
    Changer<T> smallest(classes[0]);
    Changer<T> all(classes[1]);
    // A part at a time, so that the four lists find it in the cache.
    constexpr size_t kPart = 1 << 16;
    for (size_t done = 0; done < count; done += kPart) {
      uint8_t* elements = raw + done * sizeof(T);
      const size_t size = count - done < kPart ? count - done : kPart;
      smallest.Advance(size / kSparseGroup, InGroup{elements}, extras, elements);
      all.Advance(size, Itself(), extras, elements);
    }
    return smallest.finished() && all.finished();
  }

  template <int kClasses>
  static bool ApplyByExponent(const ListedChanges* classes, const DeltaModel& model, size_t count,
                              uint8_t* raw) {
    const Extras extras(model);
    Changer<T> changers[kClasses];
    for (int c = 0; c < kClasses; ++c) changers[c] = Changer<T>(classes[c]);
    if constexpr (kClasses == 1) {
      changers[0].Advance(count, Itself(), extras, raw);
    } else {
      Padded<T> pad;
      Strip<Masks, T, kClasses> strip;
      for (size_t done = 0; done < count; done += kDeltaStrip) {
        uint8_t* elements = raw + done * sizeof(T);
        const size_t size = StripSize(count - done);
        strip.Classify(pad(elements, size), size, model);
        for (int c = 0; c < kClasses; ++c) {
          const auto advance = classes[c].count * kWorthListing > count ? ByList : BySearch;
          advance(strip.members[c], strip.before[c], extras, elements, changers[c]);
        }
      }
    }
    for (const Changer<T>& changer : changers) {
      if (!changer.finished()) return false;
    }
    return true;
  }

  static void BySearch(const uint64_t* members, const uint16_t* before, const Extras& extras,
                       uint8_t* elements, Changer<T>& changer) {
    const auto place = [members, before](uint32_t rank) {
      const size_t word = Masks::CountUpTo(before + 1, rank);
      return word * kWordSize + Masks::Select(members[word], rank - before[word]);
    };
    changer.Advance(before[kStripWords], place, extras, elements);
  }

  static void ByList(const uint64_t* members, const uint16_t* before, const Extras& extras,
                     uint8_t* elements, Changer<T>& changer) {
    uint16_t places[kDeltaStrip + 8];
    uint16_t* next = places;
    Places first = {};
#pragma GCC unroll 8
    for (size_t i = 0; i < kDeltaStrip / 8; ++i, first += 8) {
      const uint64_t byte = reinterpret_cast<const uint8_t*>(members)[i];
      Places eight;
      std::memcpy(&eight, kSetBits.rows[byte], sizeof(eight));
      eight += first;
      std::memcpy(next, &eight, sizeof(eight));
      next += __builtin_popcountll(byte);
    }
    const auto place = [&places](size_t rank) { return size_t{places[rank]}; };
    changer.Advance(before[kStripWords], place, extras, elements);
  }
};

}  // namespace
}  // namespace ckptfast::codec
