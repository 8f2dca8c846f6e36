// The kernels in plain C++: the fallback, and the reference for the vector sets.
#include "codec/kernels_common.h"

namespace ckptfast::codec {
namespace {

template <int kBits>
void PackGroup(const uint8_t* codes, uint8_t* packed) {
  uint8_t rows[kBits + 1][kLanes] = {};
#pragma GCC unroll 8
  for (int slot = 0; slot < 8; ++slot) {
    const int row = slot * kBits / 8;
    const int shift = slot * kBits % 8;
    for (size_t lane = 0; lane < kLanes; ++lane) {
      const uint8_t code = codes[slot * kLanes + lane];
      rows[row][lane] |= code << shift;
      if (shift + kBits > 8) rows[row + 1][lane] |= code >> (8 - shift);
    }
  }
  std::memcpy(packed, rows, kBits * kLanes);
}

template <int kBits>
void UnpackGroup(const uint8_t* packed, uint8_t* codes) {
#pragma GCC unroll 8
  for (int slot = 0; slot < 8; ++slot) {
    const uint8_t* row = packed + slot * kBits / 8 * kLanes;
    const int shift = slot * kBits % 8;
    for (size_t lane = 0; lane < kLanes; ++lane) {
      uint8_t code = row[lane] >> shift;
      if (shift + kBits > 8) code |= row[kLanes + lane] << (8 - shift);
      codes[slot * kLanes + lane] = code & ((1 << kBits) - 1);
    }
  }
}

struct Portable {
  template <int kWidth>
  static void Split(const uint8_t* raw, size_t begin, size_t end, int rotation,
                    uint8_t* const* planes) {
    for (int p = 0; p < kWidth; ++p) {
      uint8_t* plane = planes[p];
      if (kWidth > 1 && p >= kWidth - 2) {
        for (size_t i = begin; i < end; ++i) {
          plane[i] = raw[i * kWidth + p] << rotation | raw[i * kWidth + (p ^ 1)] >> (8 - rotation);
        }
      } else {
        for (size_t i = begin; i < end; ++i) plane[i] = raw[i * kWidth + p];
      }
    }
  }

  template <int kWidth>
  static void Join(const uint8_t* const* planes, size_t begin, size_t end, int rotation,
                   uint8_t* __restrict raw) {
    const uint8_t* from[kWidth];
    std::memcpy(from, planes, sizeof(from));
    for (size_t i = begin; i < end; ++i) {
      for (int p = 0; p < kWidth; ++p) {
        uint8_t value = from[p][i];
        if (kWidth > 1 && p >= kWidth - 2) {
          value = value >> rotation | from[p ^ 1][i] << (8 - rotation);
        }
        raw[i * kWidth + p] = value;
      }
    }
  }

  template <int kBits>
  static void EncodeField(const uint8_t* values, size_t groups, int rotation, uint8_t* packed,
                          uint8_t* rest) {
    for (size_t group = 0; group < groups; ++group) {
      uint8_t codes[kGroupSize];
      for (uint8_t& code : codes) {
        const uint8_t value = *values << rotation | *values >> (8 - rotation);
        ++values;
        code = value & ((1 << kBits) - 1);
        *rest++ = value >> kBits;
      }
      PackGroup<kBits>(codes, packed + group * kBits * kLanes);
    }
  }

  template <int kBits>
  static void DecodeField(const uint8_t* packed, size_t groups, int rotation, const uint8_t* rest,
                          uint8_t* values) {
    for (size_t group = 0; group < groups; ++group) {
      uint8_t codes[kGroupSize];
      UnpackGroup<kBits>(packed + group * kBits * kLanes, codes);
      for (const uint8_t code : codes) {
        const uint8_t value = *rest++ << kBits | code;
        *values++ = value >> rotation | value << (8 - rotation);
      }
    }
  }

  template <int kBits>
  static size_t EncodeTier(const uint8_t* values, size_t groups, const uint8_t* symbols,
                           uint8_t* packed, uint8_t* escapes, Lookahead&) {
    uint8_t code_of[256] = {};
    for (int code = (1 << kBits) - 1; code > 0; --code) code_of[symbols[code]] = code;
    size_t escaped = 0;
    for (size_t group = 0; group < groups; ++group) {
      uint8_t codes[kGroupSize];
      for (uint8_t& code : codes) {
        const uint8_t value = *values++;
        code = code_of[value];
        escapes[escaped] = value;
        escaped += code == 0;
      }
      PackGroup<kBits>(codes, packed + group * kBits * kLanes);
    }
    return escaped;
  }

  template <int kBits>
  static size_t DecodeTier(const uint8_t* packed, size_t groups, const uint8_t* symbols,
                           const uint8_t* escapes, uint8_t* values, Lookahead&) {
    size_t escaped = 0;
    for (size_t group = 0; group < groups; ++group) {
      uint8_t codes[kGroupSize];
      UnpackGroup<kBits>(packed + group * kBits * kLanes, codes);
      for (const uint8_t code : codes) {
        const int escape = code == 0;  // Too unpredictable for a branch.
        *values++ = symbols[code] | (escapes[escaped] & -escape);
        escaped += escape;
      }
    }
    return escaped;
  }
};

}  // namespace

constinit const Kernels kPortableKernels = MakeKernels<Portable>("portable");

}  // namespace ckptfast::codec
