#include <algorithm>
#include <bit>
#include <cstring>

#include "codec/histogram.h"
#include "codec/rans.h"
#include "codec/stream.h"
#include "codec/tier_plan.h"

namespace ckptfast::codec {
namespace {

constexpr size_t kSampleSize = 1024;
constexpr size_t kFieldHeader = 3;

// The narrowest field that holds all of `varying`. It has 8 bits if no bit is constant.
Field NarrowestField(uint8_t varying) {
  Field best{.rotation = 0, .bits = 8};
  for (int rotation = 0; rotation < 8; ++rotation) {
    const int bits = static_cast<int>(std::bit_width(std::rotl(varying, rotation)));
    if (bits < best.bits) best = {rotation, bits};
  }
  return best;
}

// The bits that are set in about half of the values.
uint8_t BalancedBits(const Histogram& histogram) {
  uint8_t balanced = 0;
  for (int bit = 0; bit < 8; ++bit) {
    uint32_t ones = 0;
    for (int value = 0; value < 256; ++value) ones += histogram.counts[value] * (value >> bit & 1);
    if (std::min(ones, histogram.total - ones) * 32 > histogram.total * 15) balanced |= 1 << bit;
  }
  return balanced;
}

size_t FieldSize(size_t count, Field field) { return kFieldHeader + PackedSize(count, field.bits); }

struct Glance {
  uint8_t varying = 0;      // Bits that certainly vary. Others may too.
  bool repetitive = false;  // Equal neighbours are several times as common as in noise.
};

// Looks at up to 16 short runs, spread over the values.
Glance GlanceAt(const uint8_t* values, size_t count) {
  constexpr size_t kRun = 32;
  Glance glance;
  size_t pairs = 0;
  size_t equal = 0;
  for (size_t at = 0; at + kRun < count; at += std::max(kRun, count / 16), pairs += kRun) {
    uint8_t in_run = 0;
    for (size_t i = at; i < at + kRun; ++i) {
      glance.varying |= values[i] ^ values[0];
      in_run += values[i] == values[i + 1];
    }
    equal += in_run;
  }
  glance.repetitive = equal * 24 > pairs;
  return glance;
}

}  // namespace

bool LooksLikeNoise(const uint8_t* values, size_t count) {
  const Glance glance = GlanceAt(values, count);
  return glance.varying == 0xFF && !glance.repetitive;
}

size_t StreamEncoder::Encode(uint8_t* values, size_t count, Field noise, uint8_t* out) {
  Writer writer(out, count + 1);
  Write(values, count, noise, 0, writer);
  if (!writer.failed()) return writer.next() - out;
  // The sample misled us.
  out[0] = static_cast<uint8_t>(Method::kVerbatim);
  std::memcpy(out + 1, values, count);
  return count + 1;
}

void StreamEncoder::Write(uint8_t* values, size_t count, Field noise, int depth, Writer& out) {
  if (out.failed()) return;
  if (count > 1 && kernels_.varying_bits(values, std::min(count, kGroupSize), values[0]) == 0 &&
      kernels_.varying_bits(values, count, values[0]) == 0) {
    out.Write(Method::kConstant);
    out.Write(values[0]);
    return;
  }
  const auto try_coding =
      effort_ == Effort::kMax ? &StreamEncoder::TryRans : &StreamEncoder::TryTiers;
  const bool may_code = depth < kMaxDepth && count >= kGroupSize;
  if (may_code && (this->*try_coding)(values, count, noise, depth, out)) return;
  out.Write(Method::kVerbatim);
  out.Write(values, count);
}

bool StreamEncoder::TryTiers(uint8_t* values, size_t count, Field noise, int depth, Writer& out) {
  if (count < 4 * kGroupSize) return false;
  const Glance glance = GlanceAt(values, count);
  TierPlan plan;
  plan.cost = count - count / 32;  // A smaller gain is not worth the time.
  Field field;
  if (glance.repetitive || noise.bits != 0) {
    // An odd stride does not fall in step with the rows of a matrix.
    const Histogram sample = Histogram::Of(values, count, count / kSampleSize | 1);
    if (glance.repetitive) {
      const TierPlan whole = PlanTiers(sample, count);
      if (whole.cost < plan.cost) plan = whole;
    }
    if (noise.bits != 0) {
      TierPlan rest = PlanTiers(sample.Without(noise), count);
      rest.cost += FieldSize(count, noise);
      if (rest.cost < plan.cost) plan = rest, field = noise;
    }
  }
  if (FieldSize(count, NarrowestField(glance.varying)) < plan.cost) {
    const Field varying = NarrowestField(kernels_.varying_bits(values, count, values[0]));
    if (FieldSize(count, varying) < plan.cost) field = varying, plan.count = 0;
  }
  if (field.bits == 0 && plan.count == 0) return false;

  if (field.bits != 0) {
    WriteField(values, count, field, out);
    values = work_;
    ++depth;
  }
  for (int t = 0; t < plan.count && depth < kMaxDepth && count > kLanes; ++t, ++depth) {
    count = WriteTier(values, count, plan.tiers[t], out);
    values = work_;
  }
  Write(work_, count, {}, depth, out);
  return true;
}

bool StreamEncoder::TryRans(uint8_t* values, size_t count, Field noise, int depth, Writer& out) {
  const Histogram histogram = Histogram::Of(values, count, 1);
  const size_t toll = count / 1024;  // What rANS must save to be worth its time.
  const size_t whole = RansSize(histogram) + toll;
  size_t best = std::min(count, whole);
  Field field;
  if (depth == 0) {
    const Field varying = NarrowestField(kernels_.varying_bits(values, count, values[0]));
    if (FieldSize(count, varying) < best) best = FieldSize(count, varying), field = varying;
    // Without its random bits, a plane needs a far smaller table.
    for (const Field candidate : {noise, NarrowestField(BalancedBits(histogram))}) {
      if (candidate.bits == 0 || candidate.bits == 8) continue;
      const size_t size = FieldSize(count, candidate) + RansSize(histogram.Without(candidate));
      if (size + toll < best) best = size + toll, field = candidate;
    }
  }
  if (field.bits != 0) {
    WriteField(values, count, field, out);
    Write(work_, count, {}, depth + 1, out);
  } else if (whole < count) {
    out.Write(Method::kRans);
    EncodeRans(values, histogram, out);
  }
  return best < count;
}

// Leaves the rest of each value in work_.
void StreamEncoder::WriteField(uint8_t* values, size_t count, Field field, Writer& out) {
  out.Write(Method::kField);
  out.Write<uint8_t>(field.bits);
  out.Write<uint8_t>(field.rotation);
  uint8_t* packed = out.Take(PackedSize(count, field.bits));
  if (packed == nullptr) return;
  const size_t groups = GroupCount(count);
  std::fill(values + count, values + groups * kGroupSize, 0);
  kernels_.encode_field(values, groups, field, packed, work_);
}

// Leaves the escaped values in work_, and returns their number.
size_t StreamEncoder::WriteTier(uint8_t* values, size_t count, const Tier& tier, Writer& out) {
  out.Write(Method::kTier);
  out.Write<uint8_t>(tier.bits);
  uint8_t* count_field = out.Take(sizeof(uint32_t));
  out.Write(tier.symbols + 1, (1 << tier.bits) - 1);
  uint8_t* packed = out.Take(PackedSize(count, tier.bits));
  if (packed == nullptr) return 0;
  const size_t groups = GroupCount(count);
  std::fill(values + count, values + groups * kGroupSize, tier.symbols[1]);
  const size_t escapes = kernels_.encode_tier(values, groups, tier, packed, work_, ahead_);
  Writer(count_field, sizeof(uint32_t)).Write(static_cast<uint32_t>(escapes));
  return escapes;
}

}  // namespace ckptfast::codec
