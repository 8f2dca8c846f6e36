#include "codec/chunk.h"

#include <atomic>
#include <cstring>
#include <thread>

#include "check.h"
#include "codec/format.h"
#include "samples.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace ckptfast::samples {
namespace {

using codec::kBlockSize;

constexpr Effort kEfforts[] = {Effort::kNone, Effort::kFast, Effort::kMax};

Chunk RoundTrip(Bytes raw, Element element, Effort effort, size_t misalignment = 0) {
  const Chunk chunk = Encode(raw, element, effort);
  CHECK(chunk.info.stored_size == chunk.stored.size());
  CHECK(chunk.info.codec == kRawCodec || chunk.stored.size() < raw.size());
  Buffer back(misalignment + raw.size(), std::byte{0xA5});
  CHECK(Decode(chunk, MutableBytes(back).subspan(misalignment)) == DecodeStatus::kOk);
  CHECK(std::memcmp(&back[misalignment], raw.data(), raw.size()) == 0);
  return chunk;
}

// Stored bits for each element.
double Cost(Type type, Shape shape, Effort effort) {
  const Buffer raw = Make(type, shape, 2 * kBlockSize);
  const size_t bits = 8 * RoundTrip(raw, type.element, effort).stored.size();
  return static_cast<double>(bits * type.width) / static_cast<double>(raw.size());
}

void Put(Buffer& raw, Type type, size_t index, uint64_t element) {
  std::memcpy(&raw[index * type.width], &element, type.width);
}

TEST(EveryTypeAndShapeComesBack) {
  for (const Type type : kTypes) {
    for (const Shape shape : kShapes) {
      const Buffer raw = Make(type, shape, kBlockSize + 5000);
      for (const Effort effort : kEfforts) RoundTrip(raw, type.element, effort);
    }
  }
}

TEST(SizesAroundEveryBoundaryComeBack) {
  for (const Type type : {kE4M3, kBFloat16, kFloat32, kInt64}) {
    const Buffer raw = Make(type, Shape::kWeights, kBlockSize + 8);
    for (const size_t edge : {size_t{9}, size_t{240}, size_t{1024}, size_t{4096}, kBlockSize}) {
      for (const int step : {-8, -1, 0, 1, 8}) {
        for (const Effort effort : kEfforts) {
          RoundTrip(Bytes(raw).last(edge + step), type.element, effort);
        }
      }
    }
  }
}

TEST(FullChunksComeBack) {
  for (const Shape shape : {Shape::kPatchy, Shape::kNoise}) {
    const Buffer raw = Make(kFloat32, shape, kChunkSize);
    for (const Effort effort : kEfforts) RoundTrip(raw, Element::kFloat32, effort);
  }
}

TEST(AlignmentChangesNothing) {
  const Buffer raw = Make(kFloat32, Shape::kMoments, 20000);
  const Buffer expected = Encode(raw, Element::kFloat32, Effort::kFast).stored;
  for (size_t offset = 1; offset < 64; ++offset) {
    Buffer moved(offset + raw.size());
    std::memcpy(&moved[offset], raw.data(), raw.size());
    const Bytes source = Bytes(moved).subspan(offset);
    CHECK(RoundTrip(source, Element::kFloat32, Effort::kFast, 64 - offset).stored == expected);
  }
}

TEST(HashesAreThoseOfXxh3) {
  for (const size_t size : {1, 100, 240, 241, 5000, 20000, 300000}) {
    for (const Shape shape : {Shape::kWeights, Shape::kZeros, Shape::kPeriodic}) {
      const Buffer raw = Make(kBFloat16, shape, size);
      const XXH128_hash_t hash = XXH3_128bits(raw.data(), size);
      for (const Effort effort : kEfforts) {
        const auto [info, stored] = Encode(raw, Element::kBFloat16, effort);
        CHECK(info.raw_hash == Hash128{hash.low64, hash.high64});
        CHECK(info.stored_sum ==
              (info.codec == kRawCodec ? hash.low64 : XXH3_64bits(stored.data(), stored.size())));
      }
    }
  }
}

// The exponents of Shape::kWeights hold two bits each.
TEST(WeightsCostLittleMoreThanTheirEntropy) {
  for (const Type type : {kE4M3, kE5M2, kFloat16, kBFloat16, kFloat32, kFloat64}) {
    const double entropy = 1 + 2 + type.mantissa_bits();
    CHECK(Cost(type, Shape::kWeights, Effort::kFast) < entropy + 0.3);
    CHECK(Cost(type, Shape::kWeights, Effort::kMax) < entropy + 0.2);
  }
}

// Those of Shape::kMoments hold 4.03.
TEST(AConstantSignCostsNothing) {
  CHECK(Cost(kFloat32, Shape::kMoments, Effort::kFast) < 23 + 4.35);
  CHECK(Cost(kFloat32, Shape::kMoments, Effort::kMax) < 23 + 4.1);
}

TEST(EmptyMantissaBitsCostNothing) {
  CHECK(Cost(kFloat32, Shape::kCoarse, Effort::kFast) < 1 + 2.3 + 7);
  Buffer from_half = Make(kFloat32, Shape::kWeights, kBlockSize);
  for (size_t at = 0; at < from_half.size(); at += 4) {
    from_half[at] = std::byte{0};
    from_half[at + 1] &= std::byte{0xE0};
  }
  const size_t bits = 8 * RoundTrip(from_half, Element::kFloat32, Effort::kFast).stored.size();
  CHECK(static_cast<double>(bits) < (1 + 2.3 + 10) * kBlockSize / 4);
}

TEST(ZerosAndSmallIntegersShrink) {
  CHECK(Cost(kFloat32, Shape::kZeros, Effort::kFast) < 0.01);
  CHECK(Cost(kFloat32, Shape::kSparse, Effort::kFast) < 8);
  CHECK(Cost(kInt64, Shape::kMoments, Effort::kFast) < 4.5);
}

TEST(RepeatedRunsGoToZstd) {
  const Buffer raw = Make(kInt64, Shape::kPeriodic, kBlockSize);
  CHECK(RoundTrip(raw, Element::kInt64, Effort::kFast).info.codec == codec::kZstdCodec);
  CHECK(RoundTrip(raw, Element::kFloat32, Effort::kMax).info.codec == codec::kZstdCodec);
}

TEST(AMisleadingZstdProbeCostsNoSpace) {
  Buffer raw = Make(kBytes, Shape::kNoise, kChunkSize);
  for (std::byte& value : raw) value &= std::byte{1};
  std::memset(&raw[kChunkSize / 2 - 4096], 0, 8192);
  const Chunk chunk = RoundTrip(raw, Element::kBytes, Effort::kFast);
  CHECK(chunk.info.codec == codec::kPlanesCodec);
  CHECK(chunk.stored.size() < kChunkSize / 8 + 100);
}

TEST(NoiseStaysRaw) {
  for (const Type type : kTypes) {
    const Buffer raw = Make(type, Shape::kNoise, 50000);
    for (const Effort effort : kEfforts) {
      CHECK(Encode(raw, type.element, effort).info.codec == kRawCodec);
    }
  }
}

TEST(ARawChunkDecodesInPlace) {
  Buffer raw = Make(kFloat32, Shape::kWeights, 50000);
  const Chunk chunk = Encode(raw, Element::kFloat32, Effort::kNone);
  CHECK(ChunkCoder().Decode(chunk.info, raw, raw) == DecodeStatus::kOk);
  CHECK(raw == chunk.stored);
}

TEST(FlagsReportNanAndInfinityAnywhere) {
  for (const Type type : {kE5M2, kFloat16, kBFloat16, kFloat32, kFloat64}) {
    const uint64_t sign = uint64_t{1} << (8 * type.width - 1);
    const uint64_t infinity = sign - (uint64_t{1} << type.mantissa_bits());
    for (const size_t count : {3, 9001}) {
      const Buffer finite = Make(type, Shape::kWeights, count * type.width);
      for (const size_t index : {size_t{0}, count - 1}) {
        for (const Effort effort : kEfforts) {
          const auto flags = [&](uint64_t element, uint64_t other = 0) {
            Buffer raw = finite;
            Put(raw, type, index, element);
            Put(raw, type, 1, other);
            return Encode(raw, type.element, effort).info.flags;
          };
          CHECK(flags(infinity - 1, sign | (infinity - 1)) == 0);
          CHECK(flags(infinity) == kHasInfinity);
          CHECK(flags(sign | infinity) == kHasInfinity);
          CHECK(flags(sign | (infinity + 1)) == kHasNan);
          CHECK(flags(sign - 1, infinity) == (kHasNan | kHasInfinity));
        }
      }
    }
  }
}

TEST(E4M3HasTwoNansAndNoInfinity) {
  for (int value = 0; value < 256; ++value) {
    const Buffer raw(100, static_cast<std::byte>(value));
    const uint8_t flags = Encode(raw, Element::kFloat8E4M3, Effort::kNone).info.flags;
    CHECK(flags == (value == 0x7F || value == 0xFF ? kHasNan : 0));
  }
}

TEST(IntegersHaveNoFlags) {
  const Buffer raw(10000, std::byte{0xFF});
  for (const Type type : kTypes) {
    const uint8_t flags = Encode(raw, type.element, Effort::kFast).info.flags;
    CHECK(flags == (type.exponent_bits == 0 ? 0 : kHasNan));
  }
}

#if !defined(__SANITIZE_THREAD__)  // The race is the point.
TEST(ASourceThatChangesMeanwhileStillGivesAWellFormedChunk) {
  const Buffer states[] = {Make(kBFloat16, Shape::kWeights, kBlockSize),
                           Make(kBFloat16, Shape::kZeros, kBlockSize),
                           Make(kBFloat16, Shape::kNoise, kBlockSize)};
  Buffer live = states[0];
  Buffer back(kBlockSize);
  std::atomic<size_t> rewrites = 0;
  const std::jthread writer([&](const std::stop_token& stop) {
    while (!stop.stop_requested())
      std::memcpy(live.data(), states[++rewrites % 3].data(), kBlockSize);
  });
  for (int round = 0; round < 60 || rewrites < 60; ++round) {
    const Chunk chunk = Encode(live, round % 2 ? Element::kBFloat16 : Element::kBytes,
                               round % 3 ? Effort::kFast : Effort::kMax);
    if (chunk.info.codec == kRawCodec) continue;
    const DecodeStatus status = Decode(chunk, back);
    CHECK(status == DecodeStatus::kOk || status == DecodeStatus::kRawHash);
  }
}
#endif

}  // namespace
}  // namespace ckptfast::samples
