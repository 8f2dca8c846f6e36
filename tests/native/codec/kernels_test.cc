#include "codec/kernels.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "check.h"
#include "codec/planes.h"
#include "codec/stream.h"
#include "samples.h"

namespace ckptfast::samples {
namespace {

using namespace codec;
using Values = std::vector<uint8_t>;

Values Noise(size_t count, Random& random) {
  Values values(count);
  for (uint8_t& value : values) value = static_cast<uint8_t>(random());
  return values;
}

TEST(TheEnvironmentChoosesTheKernels) {
  const char* wanted = std::getenv("CKPTFAST_KERNELS");
  std::string_view expected = "portable";
  if (wanted == nullptr || expected != wanted) {
#if defined(__aarch64__)
    expected = "neon";
#elif defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) expected = "avx2";
#endif
  }
  CHECK(KernelName() == expected);
}

TEST(EveryLayoutSplitsAsThePortableKernelDoes) {
  constexpr size_t kCount = 100;
  Random random{1};
  for (const size_t width : {1, 2, 4, 8}) {
    for (int rotation = 0; rotation < (width > 1 ? 8 : 1); ++rotation) {
      const Values raw = Noise(kCount * width, random);
      const auto split = [&](const Kernels& kernels) {
        Values all(raw.size());
        uint8_t* planes[kMaxPlanes];
        for (size_t p = 0; p < width; ++p) planes[p] = &all[p * kCount];
        kernels.split(raw.data(), 0, kCount, {width, rotation}, planes);
        Values back(raw.size());
        kernels.join(planes, 0, kCount, {width, rotation}, back.data());
        CHECK(back == raw);
        return all;
      };
      CHECK(split(NativeKernels()) == split(kPortableKernels));
    }
  }
}

TEST(EveryFieldPacksAsThePortableKernelDoes) {
  Random random{2};
  for (int bits = 1; bits < 8; ++bits) {
    for (int rotation = 0; rotation < 8; ++rotation) {
      const Values values = Noise(2 * kGroupSize, random);
      const Values junk = Noise(values.size(), random);
      const auto code = [&](const Kernels& kernels) {
        Values packed(PackedSize(values.size(), bits));
        Values rest(values.size());
        Values back(values.size());
        kernels.encode_field(values.data(), 2, {rotation, bits}, packed.data(), rest.data());
        kernels.decode_field(packed.data(), 2, {rotation, bits}, rest.data(), back.data());
        CHECK(back == values);
        // A rest that is too wide loses its top bits.
        kernels.decode_field(packed.data(), 2, {rotation, bits}, junk.data(), back.data());
        return std::vector{packed, rest, back};
      };
      CHECK(code(NativeKernels()) == code(kPortableKernels));
    }
  }
}

TEST(EveryTierPacksAsThePortableKernelDoes) {
  Random random{3};
  for (int bits = 1; bits <= kMaxTierBits; ++bits) {
    for (const uint64_t percent_listed : {0, 10, 50, 90, 100}) {
      Tier tier{.bits = bits};
      for (int c = 1; c < 1 << bits; ++c) tier.symbols[c] = (random() & 0xF0) | (c * 7 + 9) % 16;
      Values values = Noise(16 * kGroupSize, random);
      for (uint8_t& value : values) {
        if (random() % 100 < percent_listed) value = tier.symbols[1 + random() % ((1 << bits) - 1)];
      }
      const auto code = [&](const Kernels& kernels) {
        Lookahead ahead;
        Values packed(PackedSize(values.size(), bits));
        Values escapes(values.size() + kOverrun);
        Values back(values.size());
        const size_t count =
            kernels.encode_tier(values.data(), 16, tier, packed.data(), escapes.data(), ahead);
        CHECK(kernels.decode_tier(packed.data(), 16, tier, escapes.data(), back.data(), ahead) ==
              count);
        CHECK(back == values);
        escapes.resize(count);
        return std::vector{packed, escapes};
      };
      CHECK(code(NativeKernels()) == code(kPortableKernels));
    }
  }
}

TEST(AStreamThatDefeatsItsSampleGrowsByOneByte) {
  constexpr size_t kCount = 1 << 16;
  Random random{4};
  Values values = Noise(PaddedSize(kCount), random);
  for (size_t i = 0; i < kCount; i += 65) values[i] = 0;                     // The histogram's.
  for (size_t i = 0; i < kCount; i += 4096) std::fill_n(&values[i], 32, 0);  // The glance's.
  Values work(values.size());
  Values out(kCount + 1);
  Lookahead ahead;
  StreamEncoder encoder(NativeKernels(), Effort::kFast, work.data(), ahead);
  CHECK(encoder.Encode(values.data(), kCount, {}, out.data()) == kCount + 1);
  CHECK(out[0] == 0 && std::equal(out.begin() + 1, out.end(), values.begin()));
}

// Tuning the encoder may change these digests. Running on another processor must not.
uint64_t DigestOfAllSamples(const Kernels& kernels, Effort effort) {
  PlanesCoder coder(kernels);
  uint64_t digest = 0;
  for (const Type type : kTypes) {
    for (const Shape shape : kShapes) {
      const Buffer raw = Make(type, shape, 40008);
      Buffer out(raw.size() + kEncodeSlack);
      const ChunkInfo info = coder.Encode(raw, type.element, effort, out);
      digest = Random{digest ^ info.stored_sum}() + info.raw_hash.high + info.flags;
      if (info.codec == kRawCodec) continue;
      Buffer back(raw.size());
      Hash128 hash;
      CHECK(coder.Decode(Bytes(out).first(info.stored_size), back, hash));
      CHECK(hash == info.raw_hash && back == raw);
    }
  }
  std::printf("digest with %s kernels: 0x%016llX\n", kernels.name, 0ULL + digest);
  return digest;
}

TEST(EveryInstructionSetWritesThePinnedBytes) {
  for (const Kernels* kernels : {&NativeKernels(), &kPortableKernels}) {
    CHECK(DigestOfAllSamples(*kernels, Effort::kFast) == 0xF9A1C629A5DD716D);
    CHECK(DigestOfAllSamples(*kernels, Effort::kMax) == 0x95647C234EC8FD6A);
  }
}

}  // namespace
}  // namespace ckptfast::samples
