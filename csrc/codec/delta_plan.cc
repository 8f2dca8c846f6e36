#include "codec/delta_plan.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

#include "codec/difference.h"
#include "codec/log2.h"

namespace ckptfast::codec {
namespace {

// The sample is made of short pieces. It ends early once it has seen enough changes.
constexpr size_t kPieceSize = 32;
constexpr size_t kFewestPieces = 64;
constexpr size_t kMostPieces = kLog2Largest / kPieceSize;
constexpr size_t kEnoughChanges = 2048;

// A class must save its header, and a share of the size that pays for the time that it takes.
constexpr uint64_t kClassHeader = 40;
constexpr uint64_t kClassToll = 32;

// 16-bit elements get a sparse delta if less than one in this many changes. It is about a sixth
// larger than one by exponent, and its classes take no pass over the chunk.
constexpr size_t kSparseBelow = 32;

// A nudge is much quicker to decode than a jump, but its code suits only runs of random length that
// are not too long.
constexpr size_t kLongestMeanRun = 512;

constexpr size_t kExponents = 256;

// Costs are bits in the sample, in the units of Log2.
constexpr int kCostToBytes = kLog2FractionBits + 3;

uint64_t Entropy(std::span<const uint32_t> counts) {
  uint32_t total = 0;
  uint64_t known = 0;
  for (const uint32_t count : counts) total += count, known += count * Log2(count);
  return total * Log2(total) - known;
}

// The sampled elements of one old exponent, by the length of their difference: 0 is no change.
struct Row {
  int exponent;
  uint32_t total;
  std::array<uint16_t, kSymbols + 1> lengths;
};

struct Sample {
  std::vector<Row> rows;  // Lowest exponent first, and none is empty.
  size_t elements = 0;
  size_t changes = 0;
  size_t pieces = 0;
  size_t changed_pieces = 0;

  // Whether the changes keep to some parts, as they do to the rows of an embedding.
  [[nodiscard]] bool clustered() const {
    return changes > 4 * changed_pieces && 8 * changed_pieces < 7 * pieces;
  }
};

// With kOnlyChanges, the rows leave out the other elements, which is much quicker.
template <typename T, bool kOnlyChanges>
Sample TakeSample(const uint8_t* raw, const uint8_t* previous, size_t count, int exponent_bits) {
  const size_t pieces = (count + kPieceSize - 1) / kPieceSize;
  // Steps of the golden ratio spread evenly, however few are taken.
  size_t stride = pieces * 618 / 1000 + 1;
  while (std::gcd(stride, pieces) != 1) ++stride;
  const auto next = [&](size_t piece) {
    return piece + stride - (piece + stride < pieces ? 0 : pieces);
  };
  Sample sample;
  std::array<decltype(Row::lengths), kExponents> lengths = {};
  const auto tally = [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      const T old = LoadAt<T>(previous, i);
      const int length = LengthOf(Zigzag(LoadAt<T>(raw, i), old));
      lengths[ExponentOf(old, exponent_bits)][length] += !kOnlyChanges || length != 0;
      sample.changes += length != 0;
    }
  };
  const size_t enough = kOnlyChanges ? kEnoughChanges / 8 : kEnoughChanges;
  size_t ahead = 8 * stride % pieces;
  for (size_t piece = 0; sample.pieces < std::min(pieces, kMostPieces); piece = next(piece)) {
    if (sample.pieces >= kFewestPieces && sample.changes >= enough) break;
    __builtin_prefetch(raw + ahead * kPieceSize * sizeof(T));
    __builtin_prefetch(previous + ahead * kPieceSize * sizeof(T));
    ahead = next(ahead);
    const size_t changes = sample.changes;
    size_t at = piece * kPieceSize;
    const size_t end = std::min(count, at + kPieceSize);
    sample.elements += end - at;
    for (constexpr size_t kWord = 8 / sizeof(T); kOnlyChanges && at + kWord <= end; at += kWord) {
      if (std::memcmp(raw + at * sizeof(T), previous + at * sizeof(T), 8) != 0)
        tally(at, at + kWord);
    }
    tally(at, end);
    ++sample.pieces;
    sample.changed_pieces += sample.changes != changes;
  }
  for (size_t exponent = 0; exponent < kExponents; ++exponent) {
    const uint32_t total = std::reduce(lengths[exponent].begin(), lengths[exponent].end(), 0U);
    if (total != 0) sample.rows.push_back({static_cast<int>(exponent), total, lengths[exponent]});
  }
  return sample;
}

// How often each symbol occurs, and last how often an element is unchanged.
using Outcomes = std::array<uint32_t, kSymbols + 1>;

void AddOutcomes(const Row& row, const DeltaModel& model, Outcomes& outcomes) {
  const size_t bits = 8 * model.width;
  const size_t extra = ExpectedExtra(row.exponent, model.pivot);
  for (size_t length = 1; length <= bits; ++length) {
    outcomes[(length - 1 - extra) & (bits - 1)] += row.lengths[length];
  }
  outcomes.back() += row.lengths[0];
}

// Groups the rows into a few bands, which keeps the searches below short. A band ends once it has
// a fair share of the changes or of the elements.
std::vector<size_t> BandStarts(const Sample& sample) {
  constexpr size_t kShare = 24;
  std::vector<size_t> starts;
  size_t elements = 0;
  size_t changes = 0;
  for (size_t i = 0; i < sample.rows.size(); ++i) {
    if (i == 0 || changes * kShare > sample.changes || elements * kShare > sample.elements) {
      starts.push_back(i);
      elements = changes = 0;
    }
    elements += sample.rows[i].total;
    changes += sample.rows[i].total - sample.rows[i].lengths[0];
  }
  starts.push_back(sample.rows.size());
  return starts;
}

int ChoosePivot(const Sample& sample, std::span<const size_t> starts, DeltaModel model) {
  const auto cost = [&](int pivot) {
    model.pivot = pivot;
    Outcomes outcomes = {};
    for (const Row& row : sample.rows) AddOutcomes(row, model, outcomes);
    return std::pair(Entropy(outcomes), pivot);
  };
  auto best = cost(0);
  for (const size_t end : starts.subspan(1))
    best = std::min(best, cost(sample.rows[end - 1].exponent));
  return best.second;
}

struct Division {
  uint64_t cost = UINT64_MAX;
  std::array<uint8_t, kMaxClasses> lowest = {};  // The exponent that starts each class.
};

// The cheapest way to divide the rows into one class, into two, and so on.
std::array<Division, kMaxClasses> Divide(const Sample& sample, std::span<const size_t> starts,
                                         const DeltaModel& model) {
  std::vector<std::array<Division, kMaxClasses>> best(starts.size());  // Of the first n bands.
  for (size_t first = 0; first + 1 < starts.size(); ++first) {
    Outcomes outcomes = {};
    for (size_t end = first + 1; end < starts.size(); ++end) {
      for (size_t row = starts[end - 1]; row < starts[end]; ++row) {
        AddOutcomes(sample.rows[row], model, outcomes);
      }
      const uint64_t cost = Entropy(outcomes);
      if (first == 0) best[end][0].cost = cost;
      for (int c = 1; c < kMaxClasses; ++c) {
        Division longer = best[first][c - 1];
        if (longer.cost == UINT64_MAX) continue;
        longer.cost += cost;
        longer.lowest[c] = sample.rows[starts[first]].exponent;
        if (longer.cost < best[end][c].cost) best[end][c] = longer;
      }
    }
  }
  return best.back();
}

// Nudges must be most of the changes of their class, and not most of its members.
std::array<bool, kMaxClasses> ChooseNudges(const Sample& sample, const DeltaModel& model) {
  std::array<size_t, kMaxClasses> members = {};
  std::array<size_t, kMaxClasses> changes = {};
  std::array<size_t, kMaxClasses> nudges = {};
  int c = 0;
  for (const Row& row : sample.rows) {
    while (c + 1 < model.classes && row.exponent >= model.limits[c]) ++c;
    members[c] += row.total;
    changes[c] += row.total - row.lengths[0];
    nudges[c] += row.lengths[1];
  }
  std::array<bool, kMaxClasses> chosen = {};
  for (c = 0; c < model.classes && !sample.clustered(); ++c) {
    chosen[c] = 2 * nudges[c] > changes[c] && 5 * nudges[c] < 3 * members[c] &&
                kLongestMeanRun * nudges[c] > members[c];
  }
  return chosen;
}

std::optional<DeltaPlan> PlanSparse(const Sample& sample, DeltaModel model) {
  size_t nudges = 0;
  for (const Row& row : sample.rows) nudges += row.lengths[1];
  if (kSparseBelow * sample.changes >= sample.elements || 2 * nudges <= sample.changes ||
      sample.clustered()) {
    return std::nullopt;
  }
  model.sparse = true;
  model.classes = 2;
  model.pivot = ChoosePivot(sample, BandStarts(sample), model);
  return DeltaPlan{model, {true, kLongestMeanRun * nudges > sample.elements}};
}

}  // namespace

DeltaPlan PlanDelta(const uint8_t* raw, const uint8_t* previous, size_t count, DeltaModel model) {
  if (model.width == 2) {
    const Sample changes = TakeSample<uint16_t, true>(raw, previous, count, model.exponent_bits);
    if (const auto plan = PlanSparse(changes, model)) return *plan;
  }
  const auto take = model.width == 1   ? TakeSample<uint8_t, false>
                    : model.width == 2 ? TakeSample<uint16_t, false>
                                       : TakeSample<uint32_t, false>;
  const Sample sample = take(raw, previous, count, model.exponent_bits);
  const std::vector<size_t> starts = BandStarts(sample);
  model.pivot = ChoosePivot(sample, starts, model);
  const auto divisions = Divide(sample, starts, model);

  uint64_t differences = 0;
  for (const Row& row : sample.rows) {
    for (size_t length = 1; length <= kSymbols; ++length)
      differences += length * row.lengths[length];
  }
  differences <<= kLog2FractionBits;
  DeltaPlan plan;
  uint64_t least = UINT64_MAX;
  for (int c = 0; c < kMaxClasses && divisions[c].cost != UINT64_MAX; ++c) {
    const uint64_t size =
        (divisions[c].cost + differences) * count / sample.elements >> kCostToBytes;
    const uint64_t price = size + c * (kClassHeader + size / kClassToll);
    if (price >= least) continue;
    least = price;
    model.classes = c + 1;
    std::copy_n(divisions[c].lowest.begin() + 1, c, model.limits);
    plan = {model, ChooseNudges(sample, model), size};
  }
  return plan;
}

}  // namespace ckptfast::codec
