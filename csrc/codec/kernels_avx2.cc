// Compiled with -mavx2 -mpopcnt -mbmi -mbmi2. kernels_vector.h and kernels_masks.h describe the
// operations.
#include <immintrin.h>

#include "codec/kernels_vector.h"

namespace ckptfast::codec {
namespace {

__m128i Load16(const uint8_t* in) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(in)); }

struct Avx2 {
  __m256i v;

  friend Avx2 operator&(Avx2 a, Avx2 b) { return {_mm256_and_si256(a.v, b.v)}; }
  friend Avx2 operator|(Avx2 a, Avx2 b) { return {_mm256_or_si256(a.v, b.v)}; }

  static Avx2 Splat(int byte) { return {_mm256_set1_epi8(static_cast<char>(byte))}; }
  static Avx2 Load(const uint8_t* in) {
    return {_mm256_loadu_si256(reinterpret_cast<const __m256i*>(in))};
  }
  static void Store(uint8_t* out, Avx2 a) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), a.v);
  }
  static Avx2 LoadHalves(const uint8_t* low, const uint8_t* high) {
    return {_mm256_inserti128_si256(_mm256_castsi128_si256(Load16(low)), Load16(high), 1)};
  }
  template <int kCount>
  static void StoreHalves(uint8_t* out, const Avx2* a) {
    if constexpr (kCount == 1) Store(out, a[0]);
    for (size_t i = 0; i + 1 < kCount; i += 2) {
      Store(out + 16 * i, {_mm256_inserti128_si256(a[i].v, _mm256_castsi256_si128(a[i + 1].v), 1)});
    }
    for (size_t i = 0; i + 1 < kCount; i += 2) {
      Store(out + 16 * (kCount + i), {_mm256_permute2x128_si256(a[i].v, a[i + 1].v, 0x31)});
    }
  }

  static Avx2 Equal(Avx2 a, Avx2 b) { return {_mm256_cmpeq_epi8(a.v, b.v)}; }
  static Avx2 Lookup(Avx2 table, Avx2 index) { return {_mm256_shuffle_epi8(table.v, index.v)}; }

  static Avx2 ShiftUp(Avx2 a, int by) { return {_mm256_slli_epi16(a.v, by)}; }
  static Avx2 ShiftDown(Avx2 a, int by) { return {_mm256_srli_epi16(a.v, by)}; }
  static Avx2 ShiftLeft(Avx2 a, int by) { return ShiftUp(a, by) & Splat(0xFF << by); }
  static Avx2 ShiftRight(Avx2 a, int by) { return ShiftDown(a, by) & Splat(0xFF >> by); }
  static Avx2 Rotate16(Avx2 a, int by) { return ShiftUp(a, by) | ShiftDown(a, 16 - by); }

  template <int kSize>
  static void Zip(Avx2& a, Avx2& b) {
    const __m256i x = a.v;
    const __m256i y = b.v;
    if constexpr (kSize == 1) a.v = _mm256_unpacklo_epi8(x, y), b.v = _mm256_unpackhi_epi8(x, y);
    if constexpr (kSize == 2) a.v = _mm256_unpacklo_epi16(x, y), b.v = _mm256_unpackhi_epi16(x, y);
    if constexpr (kSize == 4) a.v = _mm256_unpacklo_epi32(x, y), b.v = _mm256_unpackhi_epi32(x, y);
  }

  template <int kSize>
  static void Unzip(Avx2& a, Avx2& b) {
    static constexpr uint8_t kEvenFirst[3][16] = {
        {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15},
        {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15},
        {0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15}};
    const __m256i order = _mm256_broadcastsi128_si256(Load16(kEvenFirst[kSize / 2]));
    const __m256i x = _mm256_shuffle_epi8(a.v, order);
    const __m256i y = _mm256_shuffle_epi8(b.v, order);
    a.v = _mm256_unpacklo_epi64(x, y);
    b.v = _mm256_unpackhi_epi64(x, y);
  }

  static void Compact(Avx2 a, Avx2 drop, uint8_t*& out) {
    const uint32_t keep = ~static_cast<uint32_t>(_mm256_movemask_epi8(drop.v));
    const auto eight = [&out](__m128i half, const CompactionTable& table, uint32_t mask) {
      const __m128i kept = _mm_shuffle_epi8(half, Load16(table.rows[mask]));
      _mm_storel_epi64(reinterpret_cast<__m128i*>(out), kept);
      out += _mm_popcnt_u32(mask);
    };
    const __m128i low = _mm256_castsi256_si128(a.v);
    const __m128i high = _mm256_extracti128_si256(a.v, 1);
    eight(low, kCompactLow, keep & 0xFF);
    eight(low, kCompactHigh, keep >> 8 & 0xFF);
    eight(high, kCompactLow, keep >> 16 & 0xFF);
    eight(high, kCompactHigh, keep >> 24);
  }

  static Avx2 Expand(Avx2 want, const uint8_t*& in) {
    const auto mask = static_cast<uint32_t>(_mm256_movemask_epi8(want.v));
    const Avx2 source = LoadHalves(in, in + _mm_popcnt_u32(mask & 0xFFFF));
    in += _mm_popcnt_u32(mask);
    // A running sum of the -1 marks. Its complement counts from zero, and 0xFF selects nothing.
    __m256i sum = _mm256_add_epi8(want.v, _mm256_slli_si256(want.v, 1));
    sum = _mm256_add_epi8(sum, _mm256_slli_si256(sum, 2));
    sum = _mm256_add_epi8(sum, _mm256_slli_si256(sum, 4));
    sum = _mm256_add_epi8(sum, _mm256_slli_si256(sum, 8));
    return Lookup(source, {_mm256_xor_si256(_mm256_and_si256(sum, want.v), Splat(0xFF).v)});
  }
};

struct Avx2Masks {
  static __m256i Load(const void* in) { return Avx2::Load(static_cast<const uint8_t*>(in)).v; }

  // Packing works within halves, so it leaves the quarters out of order.
  static __m256i Narrow(__m256i a, __m256i b) {
    return _mm256_permute4x64_epi64(_mm256_packs_epi16(a, b), 0xD8);
  }

  static uint64_t Mask(__m256i low, __m256i high) {
    return static_cast<uint32_t>(_mm256_movemask_epi8(low)) |
           uint64_t{static_cast<uint32_t>(_mm256_movemask_epi8(high))} << 32;
  }

  template <typename T>
  static uint64_t Differing(const uint8_t* a, const uint8_t* b) {
    const auto equal = [&](size_t i) {
      const __m256i x = Load(a + 32 * i);
      const __m256i y = Load(b + 32 * i);
      if constexpr (sizeof(T) == 1) return _mm256_cmpeq_epi8(x, y);
      if constexpr (sizeof(T) == 2) return _mm256_cmpeq_epi16(x, y);
      if constexpr (sizeof(T) == 4) return _mm256_cmpeq_epi32(x, y);
    };
    if constexpr (sizeof(T) == 1) return ~Mask(equal(0), equal(1));
    if constexpr (sizeof(T) == 2)
      return ~Mask(Narrow(equal(0), equal(1)), Narrow(equal(2), equal(3)));
    uint64_t mask = 0;
    for (size_t i = 0; i < 8; ++i) {
      mask |= static_cast<uint64_t>(_mm256_movemask_ps(_mm256_castsi256_ps(equal(i)))) << 8 * i;
    }
    return ~mask;
  }

  template <typename T, int kLimits>
  static void Below(const uint8_t* elements, const DeltaModel& model, uint64_t* masks) {
    if constexpr (sizeof(T) == 2) {
      // Doubling drops the sign, and the top half of the product is then the exponent.
      const int range = 1 << model.exponent_bits;
      const auto exponents = [&](size_t i) {
        const __m256i x = Load(elements + 32 * i);
        return _mm256_mulhi_epu16(_mm256_add_epi16(x, x),
                                  _mm256_set1_epi16(static_cast<int16_t>(range)));
      };
      const auto bytes = [&](size_t i) {
        const __m256i packed = _mm256_packus_epi16(exponents(i), exponents(i + 1));
        return _mm256_permute4x64_epi64(packed, 0xD8);
      };
      const __m256i low = bytes(0);
      const __m256i high = bytes(2);
      for (int i = 0; i < kLimits; ++i) {
        // The average has its top bit set where exponent + (255 - limit) + 1 reaches 256.
        const __m256i rest = Avx2::Splat(255 - model.limits[i]).v;
        masks[i] = ~Mask(_mm256_avg_epu8(low, rest), _mm256_avg_epu8(high, rest));
      }
    } else {
      PortableMasks::Below<T, kLimits>(elements, model, masks);
    }
  }

  static size_t CountUpTo(const uint16_t* ends, uint32_t rank) {
    const __m256i ranks = _mm256_set1_epi16(static_cast<int16_t>(rank));
    const __m256i above = _mm256_packs_epi16(_mm256_cmpgt_epi16(Load(ends), ranks),
                                             _mm256_cmpgt_epi16(Load(ends + 16), ranks));
    return kStripWords - _mm_popcnt_u32(_mm256_movemask_epi8(above));
  }

  static size_t Select(uint64_t mask, uint32_t rank) {
    return _tzcnt_u64(_pdep_u64(uint64_t{1} << rank, mask));
  }

  static size_t Smallest(const uint8_t* group) {
    const __m256i places = _mm256_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const auto keys = [&](int16_t first) {
      return (Load(group + ptrdiff_t{2} * first) & _mm256_set1_epi16(kSizeBits)) |
             (places | _mm256_set1_epi16(first));
    };
    const __m256i least = _mm256_min_epu16(keys(0), keys(16));
    const __m128i half =
        _mm_min_epu16(_mm256_castsi256_si128(least), _mm256_extracti128_si256(least, 1));
    return static_cast<uint32_t>(_mm_cvtsi128_si32(_mm_minpos_epu16(half))) % kSparseGroup;
  }

  static void AddRemainders(const uint8_t* remainders, int shift, size_t count, uint32_t* entries) {
    // Each lane takes the two bytes that hold its code.
    const __m256i starts =
        _mm256_mullo_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_epi32(shift + 1));
    const __m256i pairs = _mm256_add_epi32(
        _mm256_mullo_epi32(_mm256_srli_epi32(starts, 3), _mm256_set1_epi32(0x0101)),
        _mm256_set1_epi32(0x0100));
    const __m256i skips = starts & _mm256_set1_epi32(7);
    const __m256i one = _mm256_set1_epi32(1);
    const __m256i code_bits = _mm256_set1_epi32((2 << shift) - 1);
    __m256i before = _mm256_set1_epi32(-2);
    for (size_t i = 0; i < count; i += 8, remainders += shift + 1) {
      const __m256i bytes = _mm256_set1_epi64x(LoadAt<int64_t>(remainders));
      const __m256i codes = _mm256_srlv_epi32(_mm256_shuffle_epi8(bytes, pairs), skips) & code_bits;
      // A running sum of 2 * (remainder + 1).
      __m256i sums = _mm256_add_epi32(codes | one, one);
      sums = _mm256_add_epi32(sums, _mm256_slli_si256(sums, 4));
      sums = _mm256_add_epi32(sums, _mm256_slli_si256(sums, 8));
      const __m256i halves = _mm256_shuffle_epi32(sums, 0xFF);
      sums = _mm256_add_epi32(sums, _mm256_permute2x128_si256(halves, halves, 0x08));
      sums = _mm256_add_epi32(sums, before);
      before = _mm256_permutevar8x32_epi32(sums, _mm256_set1_epi32(7));
      const __m256i wholes = _mm256_sllv_epi32(Load(entries + i), _mm256_set1_epi32(shift + 1));
      Avx2::Store(reinterpret_cast<uint8_t*>(entries + i),
                  {_mm256_add_epi32(wholes, sums) | (codes & one)});
    }
  }
};

}  // namespace

constinit const Kernels kAvx2Kernels = MakeKernels<VectorKernels<Avx2>, Avx2Masks>("avx2");

}  // namespace ckptfast::codec
