// AArch64 only. kernels_vector.h and kernels_masks.h describe the operations.
#if defined(__aarch64__)

#include <arm_neon.h>

#include "codec/kernels_vector.h"

namespace ckptfast::codec {
namespace {

struct Neon {
  uint8x16_t low;
  uint8x16_t high;

  friend Neon operator&(Neon a, Neon b) { return {a.low & b.low, a.high & b.high}; }
  friend Neon operator|(Neon a, Neon b) { return {a.low | b.low, a.high | b.high}; }

  static Neon Splat(int byte) { return {vdupq_n_u8(byte), vdupq_n_u8(byte)}; }
  static Neon Load(const uint8_t* in) { return LoadHalves(in, in + 16); }
  static void Store(uint8_t* out, Neon a) { StoreHalves<1>(out, &a); }
  static Neon LoadHalves(const uint8_t* first, const uint8_t* second) {
    return {vld1q_u8(first), vld1q_u8(second)};
  }
  template <int kCount>
  static void StoreHalves(uint8_t* out, const Neon* a) {
    for (int i = 0; i < kCount; ++i) vst1q_u8(out + 16 * i, a[i].low);
    for (int i = 0; i < kCount; ++i) vst1q_u8(out + 16 * (kCount + i), a[i].high);
  }

  static Neon Equal(Neon a, Neon b) { return {vceqq_u8(a.low, b.low), vceqq_u8(a.high, b.high)}; }
  static Neon Lookup(Neon table, Neon index) {
    return {vqtbl1q_u8(table.low, index.low), vqtbl1q_u8(table.high, index.high)};
  }

  static Neon ShiftLeft(Neon a, int by) {
    const int8x16_t counts = vdupq_n_s8(static_cast<int8_t>(by));
    return {vshlq_u8(a.low, counts), vshlq_u8(a.high, counts)};
  }
  static Neon ShiftRight(Neon a, int by) { return ShiftLeft(a, -by); }
  static Neon ShiftUp(Neon a, int by) { return ShiftLeft(a, by); }
  static Neon ShiftDown(Neon a, int by) { return ShiftLeft(a, -by); }

  static Neon Rotate16(Neon a, int by) {
    const auto rotate = [by](uint8x16_t half) {
      const uint16x8_t pairs = vreinterpretq_u16_u8(half);
      return vreinterpretq_u8_u16(vshlq_u16(pairs, vdupq_n_s16(static_cast<int16_t>(by))) |
                                  vshlq_u16(pairs, vdupq_n_s16(static_cast<int16_t>(by - 16))));
    };
    return {rotate(a.low), rotate(a.high)};
  }

  template <int kSize, bool kZip>
  static void Permute(uint8x16_t& a, uint8x16_t& b) {
    if constexpr (kSize == 1) {
      const uint8x16x2_t both = kZip ? vzipq_u8(a, b) : vuzpq_u8(a, b);
      a = both.val[0];
      b = both.val[1];
    } else if constexpr (kSize == 2) {
      const uint16x8_t x = vreinterpretq_u16_u8(a);
      const uint16x8_t y = vreinterpretq_u16_u8(b);
      const uint16x8x2_t both = kZip ? vzipq_u16(x, y) : vuzpq_u16(x, y);
      a = vreinterpretq_u8_u16(both.val[0]);
      b = vreinterpretq_u8_u16(both.val[1]);
    } else {
      const uint32x4_t x = vreinterpretq_u32_u8(a);
      const uint32x4_t y = vreinterpretq_u32_u8(b);
      const uint32x4x2_t both = kZip ? vzipq_u32(x, y) : vuzpq_u32(x, y);
      a = vreinterpretq_u8_u32(both.val[0]);
      b = vreinterpretq_u8_u32(both.val[1]);
    }
  }
  template <int kSize>
  static void Zip(Neon& a, Neon& b) {
    Permute<kSize, true>(a.low, b.low);
    Permute<kSize, true>(a.high, b.high);
  }
  template <int kSize>
  static void Unzip(Neon& a, Neon& b) {
    Permute<kSize, false>(a.low, b.low);
    Permute<kSize, false>(a.high, b.high);
  }

  static void Compact(Neon a, Neon drop, uint8_t*& out) {
    // Pairwise sums of weighted marks give four 8-bit masks; their bit counts follow them.
    const uint8x16_t weights = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    uint8x16_t sums = vpaddq_u8(vbicq_u8(weights, drop.low), vbicq_u8(weights, drop.high));
    sums = vpaddq_u8(sums, sums);
    sums = vpaddq_u8(sums, sums);
    const uint32_t masks = vgetq_lane_u32(vreinterpretq_u32_u8(sums), 0);
    const uint32_t counts = vgetq_lane_u32(vreinterpretq_u32_u8(vcntq_u8(sums)), 0);
    const auto eight = [&](uint8x16_t half, const CompactionTable& table, int shift) {
      vst1_u8(out, vqtbl1_u8(half, vld1_u8(table.rows[masks >> shift & 0xFF])));
      out += counts >> shift & 0xFF;
    };
    eight(a.low, kCompactLow, 0);
    eight(a.low, kCompactHigh, 8);
    eight(a.high, kCompactLow, 16);
    eight(a.high, kCompactHigh, 24);
  }

  static uint8x16_t ExpandHalf(uint8x16_t want, const uint8_t*& in) {
    // A running sum of the -1 marks. Its complement counts from zero, and 0xFF selects nothing.
    const uint8x16_t zero = vdupq_n_u8(0);
    uint8x16_t sum = vaddq_u8(want, vextq_u8(zero, want, 15));
    sum = vaddq_u8(sum, vextq_u8(zero, sum, 14));
    sum = vaddq_u8(sum, vextq_u8(zero, sum, 12));
    sum = vaddq_u8(sum, vextq_u8(zero, sum, 8));
    const uint8x16_t source = vld1q_u8(in);
    in -= vgetq_lane_s8(vreinterpretq_s8_u8(sum), 15);
    return vqtbl1q_u8(source, vmvnq_u8(sum & want));
  }
  static Neon Expand(Neon want, const uint8_t*& in) {
    const uint8x16_t first = ExpandHalf(want.low, in);
    return {first, ExpandHalf(want.high, in)};
  }
};

struct NeonMasks : PortableMasks {
  // Takes 64 marks, 16 at a time.
  template <typename Marks>
  static uint64_t Mask(Marks marks) {
    const uint8x16_t weights = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    const uint8x16_t sums = vpaddq_u8(vpaddq_u8(marks(0) & weights, marks(1) & weights),
                                      vpaddq_u8(marks(2) & weights, marks(3) & weights));
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
  }

  template <typename T>
  static uint64_t Differing(const uint8_t* a, const uint8_t* b) {
    return Mask([&](size_t i) {
      uint8x16_t parts[sizeof(T)];
      for (size_t p = 0; p < sizeof(T); ++p) {
        const size_t at = 16 * (i * sizeof(T) + p);
        parts[p] = vld1q_u8(a + at) ^ vld1q_u8(b + at);
      }
      for (size_t left = sizeof(T) / 2; left > 0; left /= 2) {
        for (size_t p = 0; p < left; ++p) parts[p] = vpmaxq_u8(parts[2 * p], parts[2 * p + 1]);
      }
      return vtstq_u8(parts[0], parts[0]);
    });
  }

  template <typename T, int kLimits>
  static void Below(const uint8_t* elements, const DeltaModel& model, uint64_t* masks) {
    if constexpr (sizeof(T) == 2) {
      const int8x16_t down = vdupq_n_s8(static_cast<int8_t>(model.exponent_bits - 8));
      uint8x16_t exponents[4];
      for (size_t i = 0; i < 4; ++i) {
        const uint8x16x2_t bytes = vld2q_u8(elements + 32 * i);
        exponents[i] = vshlq_u8(vsriq_n_u8(vshlq_n_u8(bytes.val[1], 1), bytes.val[0], 7), down);
      }
      for (int i = 0; i < kLimits; ++i) {
        const uint8x16_t limit = vdupq_n_u8(model.limits[i]);
        masks[i] = Mask([&](size_t part) { return vcltq_u8(exponents[part], limit); });
      }
    } else {
      PortableMasks::Below<T, kLimits>(elements, model, masks);
    }
  }

  static size_t CountUpTo(const uint16_t* ends, uint32_t rank) {
    uint16x8_t count = vdupq_n_u16(0);
    for (size_t i = 0; i < kStripWords; i += 8) {
      count -= vcleq_u16(vld1q_u16(ends + i), vdupq_n_u16(rank));
    }
    return vaddvq_u16(count);
  }

  static size_t Smallest(const uint8_t* group) {
    const auto keys = [group](uint16_t first) {
      const uint16x8_t places = {0, 1, 2, 3, 4, 5, 6, 7};
      const uint16x8_t elements = vreinterpretq_u16_u8(vld1q_u8(group + 2 * first));
      return (elements & vdupq_n_u16(kSizeBits)) | (places | vdupq_n_u16(first));
    };
    const uint16x8_t least = vminq_u16(vminq_u16(keys(0), keys(8)), vminq_u16(keys(16), keys(24)));
    return vminvq_u16(least) % kSparseGroup;
  }
};

}  // namespace

constinit const Kernels kNeonKernels = MakeKernels<VectorKernels<Neon>, NeonMasks>("neon");

}  // namespace ckptfast::codec

#endif  // defined(__aarch64__)
