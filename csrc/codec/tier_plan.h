// Chooses the chain of tiers that suits a sample of values.
#pragma once

#include <array>
#include <cstddef>

#include "codec/format.h"
#include "codec/histogram.h"

namespace ckptfast::codec {

struct TierPlan {
  std::array<Tier, kMaxDepth> tiers;
  int count = 0;    // Zero if the values are best left as they are.
  size_t cost = 0;  // Expected bytes, plus a little for the time that each tier takes.
};

// Plans for `count` values, of which `sample` counts some.
TierPlan PlanTiers(const Histogram& sample, size_t count);

}  // namespace ckptfast::codec
