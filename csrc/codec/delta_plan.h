// Chooses the model of a delta from a sample.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "codec/format.h"

namespace ckptfast::codec {

struct DeltaPlan {
  DeltaModel model;
  std::array<bool, kMaxClasses> takes_nudges = {};
  size_t size = 0;  // An estimate of the stored bytes, without the headers. 0 if it is sparse.
};

// Completes a model that has its width and exponent bits, for `count` elements.
DeltaPlan PlanDelta(const uint8_t* raw, const uint8_t* previous, size_t count, DeltaModel model);

}  // namespace ckptfast::codec
