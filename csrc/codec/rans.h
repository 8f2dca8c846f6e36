// The rANS stream: slower than tiers, and within a few bytes of the order-0 entropy.
#pragma once

#include <cstddef>
#include <cstdint>

#include "codec/cursor.h"
#include "codec/histogram.h"

namespace ckptfast::codec {

// Estimates the bytes that EncodeRans writes.
size_t RansSize(const Histogram& histogram);

// Writes what follows the method byte, or fails `out`. `histogram` counts exactly these values.
void EncodeRans(const uint8_t* values, const Histogram& histogram, Writer& out);

// Reads what follows the method byte. Returns false if it is malformed.
bool DecodeRans(Reader& in, size_t count, uint8_t* values);

}  // namespace ckptfast::codec
