// Counts of byte values. Planning uses integers only, so that every host writes the same bytes.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "codec/format.h"

namespace ckptfast::codec {

struct Histogram {
  std::array<uint32_t, 256> counts = {};
  uint32_t total = 0;

  // Counts every `stride`th of `count` values.
  static Histogram Of(const uint8_t* values, size_t count, size_t stride) {
    // Separate tables keep equal neighbours from waiting on one counter.
    uint32_t tables[4][256] = {};
    size_t i = 0;
    for (; i + 3 * stride < count; i += 4 * stride) {
      for (size_t t = 0; t < 4; ++t) ++tables[t][values[i + t * stride]];
    }
    for (; i < count; i += stride) ++tables[0][values[i]];
    Histogram result;
    for (int v = 0; v < 256; ++v) {
      result.counts[v] = tables[0][v] + tables[1][v] + tables[2][v] + tables[3][v];
    }
    result.total = static_cast<uint32_t>((count + stride - 1) / stride);
    return result;
  }

  // The counts of what is left of each value once `field` is taken out.
  Histogram Without(Field field) const {
    Histogram result;
    for (int v = 0; v < 256; ++v) {
      result.counts[std::rotl(static_cast<uint8_t>(v), field.rotation) >> field.bits] += counts[v];
    }
    result.total = total;
    return result;
  }
};

}  // namespace ckptfast::codec
