#include "codec/delta.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <set>

#include "check.h"
#include "samples.h"

namespace ckptfast::samples {
namespace {

constexpr Type kDeltaTypes[] = {kE4M3, kE5M2, kFloat16, kBFloat16, kFloat32};

ChunkCoder& Coder() {
  static ChunkCoder coder;
  return coder;
}

codec::DeltaCoder& Portable() {
  static codec::DeltaCoder coder(codec::kPortableKernels);
  return coder;
}

// Codes a delta with both sets of kernels, which must agree, and applies it with both. The result
// has no stored bytes if the encoder turned it down.
Chunk RoundTrip(const Buffer& raw, const Buffer& previous, Type type, size_t most = SIZE_MAX) {
  Buffer out(raw.size() + kEncodeSlack);
  const auto other = Portable().Encode(raw, previous, type.element, most, out);
  const auto info = Coder().EncodeDelta(raw, previous, type.element, most, out);
  CHECK(info.has_value() == other.has_value());
  if (!info) return {};
  const Chunk chunk{*info, Buffer(out.data(), out.data() + info->stored_size)};
  const ChunkInfo plain = Encode(raw, type.element, Effort::kNone).info;
  CHECK(info->codec == kDeltaCodec && info->stored_size < std::min(most, raw.size()));
  CHECK(info->stored_sum == other->stored_sum && info->stored_sum == SumStored(chunk.stored));
  CHECK(info->raw_hash == plain.raw_hash && info->raw_hash == HashRaw(raw));
  CHECK(info->flags == plain.flags);

  Buffer back = previous;
  CHECK(Portable().Apply(chunk.stored, back) && back == raw);
  back.assign(1, std::byte{0});
  back.insert(back.end(), previous.begin(), previous.end());
  const MutableBytes misaligned = MutableBytes(back).subspan(1);
  CHECK(Coder().ApplyDelta(*info, chunk.stored, misaligned) == DecodeStatus::kOk);
  CHECK(std::ranges::equal(misaligned, raw));
  return chunk;
}

size_t Size(const Buffer& raw, const Buffer& previous, Type type, size_t most = SIZE_MAX) {
  return RoundTrip(raw, previous, type, most).stored.size();
}

void Put(Buffer& raw, Type type, size_t index, uint64_t element) {
  std::memcpy(&raw[index * type.width], &element, type.width);
}

// Tuning the encoder may change this digest. Running on another processor must not.
TEST(DeltasOfEveryTypeAndShapeComeBackWithThePinnedBytes) {
  uint64_t digest = 0;
  std::set<std::byte> class_counts;
  for (const Type type : kDeltaTypes) {
    for (const Shape shape : kShapes) {
      const Buffer previous = Make(type, shape, 40008);
      for (const int strength : {-3, 0, 5, 12}) {
        const Chunk chunk = RoundTrip(Step(type, previous, strength), previous, type);
        CHECK(!chunk.stored.empty() || shape != Shape::kWeights || strength == 12);
        if (!chunk.stored.empty()) class_counts.insert(chunk.stored[3]);
        digest = Random{digest ^ chunk.info.stored_sum}();
      }
    }
  }
  std::printf("digest of deltas: 0x%016llX\n", 0ULL + digest);
  CHECK(class_counts.size() == codec::kMaxClasses + 1);
  CHECK(digest == 0x908D6E681FC3D972);
}

// Adds 1 to about one element in `period`, and 300 to a few.
Buffer Nudged(const Buffer& previous, size_t period) {
  Random random{period};
  Buffer raw = previous;
  for (size_t i = 0; i < raw.size() / 2; ++i) {
    if (random() % period != 0) continue;
    uint16_t old;
    std::memcpy(&old, &previous[2 * i], sizeof(old));
    Put(raw, kBFloat16, i, old + (random() % 16 == 0 ? 300 : random() % 2 * 2 - 1));
  }
  return raw;
}

bool IsSparse(const Chunk& chunk) {
  return !chunk.stored.empty() && chunk.stored[3] == std::byte{0};
}

TEST(FewSmallChangesMakeASparseDeltaAtAnySize) {
  for (const Shape shape : kShapes) {
    for (const size_t count : {4096 - 1, 4096 + 31, 4096 + 32, 65536 + 33}) {
      const Buffer previous = Make(kBFloat16, shape, 2 * count);
      Buffer raw = Nudged(previous, 50);
      for (size_t i = count - 34; i < count; i += 3) raw[2 * i] ^= std::byte{1};
      CHECK(IsSparse(RoundTrip(raw, previous, kBFloat16)));
    }
  }
}

TEST(NudgesOfEveryDensityComeBack) {
  const Buffer previous = Make(kBFloat16, Shape::kWeights, kChunkSize);
  for (const size_t period : {2, 3, 6, 12, 24, 48, 100, 200, 400, 2000}) {
    Buffer raw = Nudged(previous, period);
    std::copy_n(&previous[300000], 60000, &raw[300000]);  // A quotient of many words.
    CHECK(IsSparse(RoundTrip(raw, previous, kBFloat16)) == (period > 32));
  }
}

TEST(ChangesThatKeepToSomeRowsCostLittleForTheirPlaces) {
  const Buffer previous = Make(kBFloat16, Shape::kNoise, kChunkSize);
  Buffer raw = previous;
  size_t changes = 0;
  for (size_t i = 0; i < raw.size() / 2; ++i) {
    if (i / 512 % 64 != 0) continue;
    raw[2 * i] ^= std::byte{1};
    ++changes;
  }
  const size_t size = Size(raw, previous, kBFloat16);
  CHECK(size > 0 && 8 * size < 3 * changes);
}

TEST(DeltasOfSizesAroundEveryBoundaryComeBack) {
  for (const Type type : {kE4M3, kBFloat16, kFloat32}) {
    for (const size_t edge : {1024, 2048, 2048 + 64, 4096, 8192, 16384}) {
      for (const int step : {-4, -2, -1, 0, 1, 2, 4}) {
        const Buffer previous = Make(type, Shape::kWeights, edge * type.width + step);
        Buffer raw = Step(type, previous, 3);
        raw.back() ^= std::byte{0x80};
        CHECK(Size(raw, previous, type) > 0);
      }
    }
    for (size_t size = 1; size < 80; ++size) {
      const Buffer previous = Make(type, Shape::kWeights, size);
      CHECK(Size(previous, previous, type) == (size > 12 ? 12 : 0));
      RoundTrip(Step(type, previous, 4), previous, type);
    }
  }
}

TEST(DeltasOfFullChunksComeBack) {
  for (const Type type : {kE5M2, kBFloat16, kFloat32}) {
    const Buffer previous = Make(type, Shape::kWeights, kChunkSize);
    Buffer raw = previous;
    raw.back() ^= std::byte{0x80};  // The longest run, then the longest difference.
    const size_t size = Size(raw, previous, type);
    CHECK(size > 0 && size < 56);
    for (size_t at = 0; at < raw.size(); at += type.width) raw[at] ^= std::byte{1};
    CHECK(Size(raw, previous, type) > 0);
  }
}

TEST(EveryPairOfSpecialValuesComesBack) {
  for (const Type type : kDeltaTypes) {
    const uint64_t sign = uint64_t{1} << (8 * type.width - 1);
    const uint64_t infinity = sign - (uint64_t{1} << type.mantissa_bits());
    std::vector<uint64_t> specials = {0, 1, infinity - 1, infinity, infinity + 1, sign - 1};
    for (size_t i = 0; i < 6; ++i) specials.push_back(specials[i] | sign);
    Buffer previous = Make(type, Shape::kWeights, 32768);
    Buffer raw = Step(type, previous, 3);
    size_t index = 0;
    for (const uint64_t from : specials) {
      for (const uint64_t to : specials) {
        Put(previous, type, index += 7, from);
        Put(raw, type, index, to);
      }
    }
    CHECK((RoundTrip(raw, previous, type).info.flags & kHasNan) != 0);
  }
}

TEST(EverySixteenBitDifferenceComesBack) {
  for (const Type type : {kFloat16, kBFloat16}) {
    const Buffer previous = Make(type, Shape::kNoise, 4 * 65536);
    Buffer raw = previous;
    for (size_t step = 0; step < 65536; ++step) {
      uint16_t old;
      std::memcpy(&old, &previous[4 * step], sizeof(old));
      Put(raw, type, 2 * step, old + step);
    }
    CHECK(Size(raw, previous, type) > 0);
  }
}

TEST(TheOldExponentMakesADeltaSmaller) {
  const Buffer previous = Make(kBFloat16, Shape::kWeights, 1 << 18);
  const Buffer raw = Step(kBFloat16, previous, 1);
  // The same differences, on values that say nothing about them.
  const Buffer zeros(previous.size());
  Buffer differences(previous.size());
  for (size_t i = 0; i < previous.size() / 2; ++i) {
    uint16_t pair[2];
    std::memcpy(&pair[0], &previous[2 * i], 2);
    std::memcpy(&pair[1], &raw[2 * i], 2);
    Put(differences, kBFloat16, i, pair[1] - pair[0]);
  }
  const size_t size = Size(raw, previous, kBFloat16);
  CHECK(size > 0 && size * 10 < Size(differences, zeros, kBFloat16) * 8);
}

TEST(ADeltaIsSmallerThanItsLimitOrIsTurnedDown) {
  const Buffer previous = Make(kBFloat16, Shape::kWeights, 8192);
  const Buffer raw = Step(kBFloat16, previous, 4);
  const size_t size = Size(raw, previous, kBFloat16);
  CHECK(size > 0 && Size(raw, previous, kBFloat16, size + 1) == size);
  for (const size_t most : {size_t{0}, size_t{1}, size / 2, size}) {
    CHECK(Size(raw, previous, kBFloat16, most) == 0);
  }
  CHECK(Size(Make(kBFloat16, Shape::kNoise, 8192), previous, kBFloat16) == 0);
  for (const Type type : {kBytes, kInt64, kFloat64}) CHECK(Size(previous, previous, type) == 0);
}

TEST(OnlyAnIntactDeltaIsApplied) {
  const Buffer previous = Make(kBFloat16, Shape::kWeights, 8192);
  Chunk chunk = RoundTrip(Step(kBFloat16, previous, 4), previous, kBFloat16);
  Buffer back = previous;
  CHECK(Decode(chunk, back) == DecodeStatus::kUnknownCodec);
  const Chunk planes = Encode(previous, Element::kBFloat16, Effort::kMax);
  CHECK(Coder().ApplyDelta(planes.info, planes.stored, back) == DecodeStatus::kUnknownCodec);
  chunk.stored.back() ^= std::byte{1};
  CHECK(Coder().ApplyDelta(chunk.info, chunk.stored, back) == DecodeStatus::kStoredChecksum);
  CHECK(back == previous);
}

TEST(DamagedDeltasAndWrongBasesHarmNoMemory) {
  Random random{5};
  for (const auto& [type, sparse] :
       {std::pair(kE4M3, false), {kBFloat16, false}, {kBFloat16, true}, {kFloat32, false}}) {
    const Buffer previous = Make(type, Shape::kWeights, 9000);
    const Buffer changed = sparse ? Nudged(previous, 50) : Step(type, previous, 4);
    const Buffer stored = RoundTrip(changed, previous, type).stored;
    const auto apply = [](const Buffer& bytes, Buffer raw) {
      Buffer other = raw;
      const DecodeStatus status =
          Coder().ApplyDelta(Seal(kDeltaCodec, bytes, raw).info, bytes, raw);
      CHECK((status == DecodeStatus::kOk) == Portable().Apply(bytes, other) && raw == other);
      return status;
    };
    for (size_t at = 0; at < stored.size(); at += 1 + at / 64) {
      CHECK(apply(Buffer(stored.data(), stored.data() + at), previous) == DecodeStatus::kMalformed);
      Buffer damaged = stored;
      damaged[at] = static_cast<std::byte>(random());
      apply(damaged, previous);
    }
    for (const Shape shape : kShapes) apply(stored, Make(type, shape, random() % 3000 * 4));
  }
}

}  // namespace
}  // namespace ckptfast::samples
