#include "codec/tier_plan.h"

#include <algorithm>
#include <functional>

namespace ckptfast::codec {
namespace {

constexpr int kMaxSymbols = 40;

// Costs are in 64ths of a bit.
constexpr size_t kBit = 64;
constexpr size_t kByte = 8 * kBit;

// What a pass over a value must save to be worth its time.
constexpr size_t kPassCost = kBit / 8;

// A symbol in the low byte and its count above, so that sorting orders by count.
using Entry = uint32_t;

// Moves the commonest entries whose low four bits differ (as the kernels need) into a tier.
Tier TakeTier(int bits, Entry* entries, int& count) {
  Tier tier{.bits = bits};
  std::fill_n(tier.symbols + 1, (1 << bits) - 1, static_cast<uint8_t>(entries[0]));
  uint32_t nibbles = 0;
  int code = 1;
  int kept = 0;
  for (int i = 0; i < count; ++i) {
    const uint32_t nibble = 1U << (entries[i] & 15);
    if (code < 1 << bits && (nibbles & nibble) == 0) {
      nibbles |= nibble;
      tier.symbols[code++] = static_cast<uint8_t>(entries[i]);
    } else {
      entries[kept++] = entries[i];
    }
  }
  count = kept;
  return tier;
}

}  // namespace

TierPlan PlanTiers(const Histogram& sample, size_t count) {
  Entry entries[257];
  int symbols = 0;
  const uint32_t too_rare = sample.total / 1024;
  for (uint32_t value = 0; value < 256; ++value) {
    entries[symbols] = sample.counts[value] << 8 | value;
    symbols += sample.counts[value] > too_rare;
  }
  std::sort(entries, entries + symbols, std::greater());
  symbols = std::min(symbols, kMaxSymbols);

  // With the first i symbols coded, left[i] values remain. They cost cost[i], and the best next
  // tier has bits[i] bits.
  size_t left[kMaxSymbols + 1];
  size_t cost[kMaxSymbols + 1];
  int bits[kMaxSymbols + 1] = {};
  uint32_t uncoded = sample.total;
  for (int i = 0; i <= symbols; ++i) {
    left[i] = uncoded * count / sample.total;
    if (i < symbols) uncoded -= entries[i] >> 8;
  }
  for (int i = symbols; i >= 0; --i) {
    cost[i] = left[i] * kByte;
    // One symbol alone is likely to make a constant stream.
    if (i > 0 && i == symbols - 1 && uncoded == 0 && left[i] > count / 16) cost[i] = 0;
    for (int b = 1; b <= kMaxTierBits && i < symbols; ++b) {
      const size_t overhead = 5 + (1 << b) + kLanes * b / 2;  // Header and mean padding.
      const size_t total = left[i] * (b * kBit + kPassCost) + overhead * kByte +
                           cost[std::min(i + (1 << b) - 1, symbols)];
      if (total < cost[i]) cost[i] = total, bits[i] = b;
    }
  }

  TierPlan plan;
  plan.cost = cost[0] / kByte;
  int waiting = symbols;
  while (plan.count < kMaxDepth && bits[symbols - waiting] != 0) {
    plan.tiers[plan.count++] = TakeTier(bits[symbols - waiting], entries, waiting);
  }
  return plan;
}

}  // namespace ckptfast::codec
