// Chunks built byte by byte from docs/reference/format/codecs.md.
// Each bad one is a small change to a good one.
#include <algorithm>
#include <initializer_list>

#include "check.h"
#include "codec/delta.h"
#include "codec/format.h"
#include "samples.h"

namespace ckptfast::samples {
namespace {

using codec::kPlanesCodec;
using codec::kZstdCodec;

Buffer Of(std::initializer_list<int> values) {
  Buffer bytes;
  for (const int value : values) bytes.push_back(static_cast<std::byte>(value));
  return bytes;
}

Buffer Repeat(size_t count, int value) { return Buffer(count, static_cast<std::byte>(value)); }

Buffer U32(size_t value) {
  const int v = static_cast<int>(value);
  return Of({v, v >> 8, v >> 16, v >> 24});
}

Buffer operator+(Buffer left, const Buffer& right) {
  for (const std::byte value : right) left.push_back(value);
  return left;
}

DecodeStatus Status(uint8_t codec, const Buffer& stored, const Buffer& raw) {
  Buffer back(raw.size());
  return Decode(Seal(codec, stored, raw), back);
}

Buffer Block(const Buffer& streams) { return U32(streams.size()) + streams; }

bool Accepts(const Buffer& stored, const Buffer& raw) {
  return Status(kPlanesCodec, stored, raw) == DecodeStatus::kOk;
}

bool Rejects(const Buffer& stored, size_t raw_size) {
  return Status(kPlanesCodec, stored, Buffer(raw_size)) == DecodeStatus::kMalformed;
}

Buffer OneStream(const Buffer& stream) { return Of({1, 0}) + Block(stream); }

Buffer Constant(int value) { return Of({1, value}); }

// One group, with every packed byte the same.
Buffer FieldHead(int bits, int rotation, int packed) {
  return Of({2, bits, rotation}) + Repeat(32 * bits, packed);
}

Buffer TierHead(int bits, size_t escapes, int packed) {
  return Of({3, bits}) + U32(escapes) + Repeat((1 << bits) - 1, 7) + Repeat(32 * bits, packed);
}

// Values 0 and 1 at even odds. The state 2^17 gives one 0 and ends at 2^16; 2^17 + 4096 gives a 1.
struct Rans {
  Buffer frequencies = Of({128, 32, 128, 32});
  size_t word_count = 0;
  size_t first_state = (1 << 17) + 4096;
  size_t last_state = 1 << 16;
  Buffer words = {};

  Buffer Stored() const {
    Buffer stream = Of({4, 3}) + Repeat(31, 0) + frequencies + U32(word_count) + U32(first_state);
    for (int state = 1; state < 7; ++state) stream = stream + U32(1 << 16);
    return OneStream(stream + U32(last_state) + words);
  }
};

TEST(ChunksBuiltFromTheSpecificationDecode) {
  CHECK(Accepts(OneStream(Of({0, 5, 6})), Of({5, 6})));
  CHECK(Accepts(OneStream(Constant(9)), Repeat(300, 9)));
  CHECK(Accepts(Of({2, 1}) + Block(Constant(0x01) + Constant(0x7F)), Of({0x80, 0xBF})));
  CHECK(Accepts(OneStream(FieldHead(1, 1, 0x01) + Constant(2)), Repeat(32, 0x82) + Of({0x02})));
  CHECK(Accepts(OneStream(TierHead(1, 32, 0xFD) + Constant(4)), Repeat(32, 7) + Repeat(32, 4)));
  CHECK(Accepts(Rans().Stored(), Of({1})));
}

TEST(AChangedStoredByteFailsTheChecksum) {
  const Buffer raw = Make(kInt64, Shape::kPeriodic, 9000);
  Buffer back(raw.size());
  for (Chunk chunk :
       {Encode(raw, Element::kInt64, Effort::kNone), Encode(raw, Element::kInt64, Effort::kFast),
        Seal(kPlanesCodec, OneStream(Constant(0)), back)}) {
    chunk.stored.back() ^= std::byte{1};
    CHECK(Decode(chunk, back) == DecodeStatus::kStoredChecksum);
  }
}

TEST(OtherRawBytesFailTheRawHash) {
  const Buffer raw = Make(kInt64, Shape::kPeriodic, 9000);
  Buffer back(raw.size());
  for (Chunk chunk :
       {Encode(raw, Element::kInt64, Effort::kNone), Encode(raw, Element::kInt64, Effort::kFast),
        Seal(kPlanesCodec, OneStream(Constant(0)), back)}) {
    chunk.info.raw_hash.high ^= 1;
    CHECK(Decode(chunk, back) == DecodeStatus::kRawHash);
  }
}

TEST(AnUnknownCodecIsNamedAsSuch) {
  CHECK(Status(3, Of({1}), Of({1})) == DecodeStatus::kUnknownCodec);
  CHECK(Status(255, Of({1}), Of({1})) == DecodeStatus::kUnknownCodec);
}

TEST(ARawChunkOfAnotherSizeIsRejected) {
  Buffer back(4);
  CHECK(Decode(Encode(Repeat(5, 1), Element::kBytes, Effort::kNone), back) ==
        DecodeStatus::kMalformed);
}

TEST(ZstdMustBeOneFrameOfTheRawSize) {
  const Buffer raw = Make(kInt64, Shape::kPeriodic, 9000);
  const Buffer frame = Encode(raw, Element::kInt64, Effort::kMax).stored;
  const Buffer skippable = U32(0x184D2A50) + U32(0);
  CHECK(Status(kZstdCodec, frame, raw) == DecodeStatus::kOk);
  CHECK(Status(kZstdCodec, frame, Buffer(8999)) == DecodeStatus::kMalformed);
  CHECK(Status(kZstdCodec, frame, Buffer(9001)) == DecodeStatus::kMalformed);
  CHECK(Status(kZstdCodec, frame + frame, raw + raw) == DecodeStatus::kMalformed);
  CHECK(Status(kZstdCodec, skippable + frame, raw) == DecodeStatus::kMalformed);
  CHECK(Status(kZstdCodec, frame + skippable, raw) == DecodeStatus::kMalformed);
  CHECK(Status(kZstdCodec, {}, raw) == DecodeStatus::kMalformed);
}

TEST(AnUnlistedWidthIsRejected) {
  for (const int width : {0, 3, 16}) {
    Buffer streams;
    for (int plane = 0; plane < width; ++plane) streams = streams + Constant(0);
    CHECK(Rejects(Of({width, 0}) + Block(streams), 48));
  }
}

TEST(AWidthThatDoesNotDivideTheSizeIsRejected) {
  CHECK(Rejects(Of({2, 0}) + Block(Constant(0) + Constant(0)), 3));
}

TEST(ARotationOutOfRangeIsRejected) {
  CHECK(Rejects(Of({2, 8}) + Block(Constant(0) + Constant(0)), 2));
  CHECK(Rejects(Of({1, 1}) + Block(Constant(0)), 2));
}

TEST(AMissingBlockIsRejected) { CHECK(Rejects(OneStream(Constant(0)), codec::kBlockSize + 1)); }

TEST(BytesAfterTheLastBlockAreRejected) { CHECK(Rejects(OneStream(Constant(0)) + Of({0}), 1)); }

TEST(ABlockThatOverrunsTheChunkIsRejected) {
  CHECK(Rejects(Of({1, 0}) + U32(3) + Constant(0), 1));
  CHECK(Rejects(Of({1, 0}) + U32(0xFFFFFFFF) + Constant(0), 1));
}

TEST(BytesAfterTheLastStreamAreRejected) { CHECK(Rejects(OneStream(Constant(0) + Of({0})), 1)); }

TEST(AStreamCutShortAnywhereIsRejected) {
  const Buffer rans = Rans().Stored();
  for (const Buffer& stream :
       {Of({0, 5}), Constant(0), FieldHead(3, 0, 0) + Constant(0), TierHead(2, 0, 0xFF) + Of({0}),
        Buffer(rans.begin() + 6, rans.end())}) {
    CHECK(!Rejects(OneStream(stream), 1));
    for (auto end = stream.begin(); end != stream.end(); ++end) {
      CHECK(Rejects(OneStream(Buffer(stream.begin(), end)), 1));
    }
  }
}

TEST(AnUnknownMethodIsRejected) { CHECK(Rejects(OneStream(Of({5, 0})), 1)); }

TEST(AFieldOfNoBitsOrAllBitsIsRejected) {
  CHECK(Rejects(OneStream(FieldHead(0, 0, 0) + Constant(0)), 1));
  CHECK(Rejects(OneStream(FieldHead(8, 0, 0) + Constant(0)), 1));
}

TEST(AFieldRotationOutOfRangeIsRejected) {
  CHECK(Rejects(OneStream(FieldHead(1, 8, 0) + Constant(0)), 1));
}

TEST(ATierOfNoBitsOrTooManyIsRejected) {
  CHECK(Rejects(OneStream(TierHead(0, 0, 0xFF) + Of({0})), 1));
  CHECK(Rejects(OneStream(TierHead(5, 0, 0xFF) + Of({0})), 1));
}

TEST(MoreEscapesThanValuesAreRejected) {
  CHECK(Accepts(OneStream(TierHead(1, 256, 0) + Constant(0)), Buffer(256)));
  CHECK(Rejects(OneStream(TierHead(1, 256, 0) + Constant(0)), 255));
  CHECK(Rejects(OneStream(TierHead(1, 0xFFFFFFFF, 0) + Constant(0)), 256));
}

TEST(AWrongEscapeCountIsRejected) {
  CHECK(Rejects(OneStream(TierHead(1, 31, 0xFD) + Constant(4)), 64));
  CHECK(Rejects(OneStream(TierHead(1, 33, 0xFD) + Constant(4)), 64));
}

TEST(StreamsNestedNineDeepAreRejected) {
  for (const Buffer& head : {FieldHead(1, 0, 0), TierHead(1, 256, 0)}) {
    Buffer stream = Constant(0);
    for (int depth = 0; depth < 8; ++depth) stream = head + stream;
    CHECK(Accepts(OneStream(stream), Buffer(256)));
    CHECK(Rejects(OneStream(head + stream), 256));
  }
}

TEST(AZeroFrequencyIsRejected) {
  CHECK(Rejects(Rans{.frequencies = Of({0, 128, 64}), .first_state = 1 << 16}.Stored(), 1));
}

TEST(FrequenciesWithAnotherSumAreRejected) {
  CHECK(Rejects(Rans{.frequencies = Of({128, 32, 129, 32})}.Stored(), 1));
  CHECK(Rejects(Rans{.frequencies = Of({128, 32, 255, 31})}.Stored(), 1));
  CHECK(Rejects(Rans{.frequencies = Of({255, 255, 255, 255})}.Stored(), 1));
}

TEST(AStateThatStartsTooLowIsRejected) {
  CHECK(Rejects(Rans{.word_count = 1, .first_state = 1, .words = Of({0, 0})}.Stored(), 1));
}

TEST(AStateThatEndsElsewhereIsRejected) {
  CHECK(Rejects(Rans{.last_state = (1 << 16) + 1}.Stored(), 1));
}

TEST(TooFewWordsAreRejected) { CHECK(Rejects(Rans().Stored(), 100)); }

TEST(UnusedWordsAreRejected) {
  CHECK(Rejects(Rans{.word_count = 1, .words = Of({0, 0})}.Stored(), 1));
}

TEST(MutantsWithFreshChecksumsNeverDecodeToOtherBytes) {
  Random random{5};
  int outcomes[5] = {};
  for (const Type type : {kBytes, kFloat16, kBFloat16, kFloat32}) {
    for (const Shape shape : {Shape::kMoments, Shape::kCoarse, Shape::kSparse, Shape::kPeriodic}) {
      const Buffer raw = Make(type, shape, 9000);
      for (const Effort effort : {Effort::kFast, Effort::kMax}) {
        const Chunk good = Encode(raw, type.element, effort);
        if (good.info.codec == kRawCodec) continue;
        for (int round = 0; round < 400; ++round) {
          Buffer stored = good.stored;
          for (uint64_t edits = 1 + random() % 3; edits > 0; --edits) {
            // Headers gather at both ends.
            const size_t reach = std::min(stored.size(), size_t{16} << random() % 10);
            const size_t at =
                random() % 2 ? random() % reach : stored.size() - 1 - random() % reach;
            stored[at] = static_cast<std::byte>(random() % 2 ? random() % 9 : random());
          }
          if (random() % 8 == 0) stored.resize(random() % (stored.size() + 32));
          Buffer back(random() % 8 == 0 ? 1 + random() % 20000 : raw.size());
          const DecodeStatus status = Decode(Seal(good.info.codec, stored, raw), back);
          CHECK(status != DecodeStatus::kOk || back == raw);
          ++outcomes[static_cast<int>(status)];
        }
      }
    }
  }
  CHECK(outcomes[static_cast<int>(DecodeStatus::kStoredChecksum)] == 0);
  CHECK(outcomes[static_cast<int>(DecodeStatus::kMalformed)] > 1000);
  CHECK(outcomes[static_cast<int>(DecodeStatus::kRawHash)] > 1000);
}

// Nothing if it is malformed.
std::optional<Buffer> ApplyBoth(const Buffer& stored, Buffer raw) {
  Buffer portable = raw;
  const bool valid = codec::DeltaCoder(codec::NativeKernels()).Apply(stored, raw);
  CHECK(valid == codec::DeltaCoder(codec::kPortableKernels).Apply(stored, portable));
  CHECK(raw == portable);
  return valid ? std::optional(raw) : std::nullopt;
}

Buffer Nudges(size_t count, int shift, const Buffer& quotients, const Buffer& remainders) {
  return U32(count) + Of({shift}) + U32(quotients.size()) + quotients + remainders;
}

// The example of a delta in docs/reference/format/codecs.md, in its parts.
struct DeltaExample {
  Buffer previous = Of({0x80, 0x3F, 0x00, 0x38, 0x80, 0xBF, 0x00, 0xB8});
  Buffer model = Of({2, 8, 113, 2, 120});
  Buffer counts = U32(2) + U32(1) + U32(1);
  Buffer code = U32(3) + Of({0xF1, 0xF1});
  Buffer tokens = Of({0x02});
  Buffer differences = Of({0x1A});
  Buffer last_class = Nudges(1, 0, Of({0x02}), Of({0x01})) + U32(0);

  [[nodiscard]] std::optional<Buffer> Apply() const {
    const Buffer stored = model + U32(0) + counts + code + tokens + differences + last_class;
    return ApplyBoth(stored, previous);
  }
};

bool RejectsDelta(Buffer DeltaExample::* part, const Buffer& bytes) {
  DeltaExample example;
  example.*part = bytes;
  return !example.Apply();
}

TEST(TheExampleOfADeltaApplies) {
  CHECK(DeltaExample().Apply() == Of({0x80, 0x3F, 0xFD, 0x37, 0x81, 0xBF, 0xF9, 0xB7}));
}

TEST(ADeltaNeedsAValidModel) {
  for (const Buffer& model :
       {Of({0, 8, 113, 2, 120}), Of({3, 8, 113, 2, 120}), Of({8, 8, 113, 2, 120}),
        Of({2, 9, 113, 2, 120}), Of({1, 8, 113, 2, 120}), Of({2, 8, 113, 0}), Of({2, 8, 113, 2, 0}),
        Of({2, 8, 113, 5, 120, 121, 122, 123})}) {
    CHECK(RejectsDelta(&DeltaExample::model, model));
  }
  CHECK(RejectsDelta(&DeltaExample::previous, DeltaExample().previous + Of({0})));
  DeltaExample three;
  three.last_class = three.last_class + U32(0) + U32(0);
  three.model = Of({2, 8, 113, 3, 120, 200});
  CHECK(three.Apply() == DeltaExample().Apply());
  three.model.back() = std::byte{120};
  three.last_class = U32(0) + U32(0) + DeltaExample().last_class;
  CHECK(!three.Apply());
}

TEST(ADeltaNeedsACompleteCode) {
  for (const Buffer& code :
       {U32(0), U32(3) + Of({0xF1, 0xF2}), U32(7) + Of({0xF1, 0xF1, 0xF1}),
        U32(7) + Of({0xF1, 0xF1, 0xFB}), U32(7) + Of({0xF1, 0xF1}) + Repeat(11, 0) + Of({0x0F})}) {
    CHECK(RejectsDelta(&DeltaExample::code, code));
  }
  CHECK(!RejectsDelta(&DeltaExample::code, U32(7) + Of({0xF1, 0xF1}) + Repeat(10, 0) + Of({0xF0})));
}

TEST(ADeltaMustUseExactlyItsBytes) {
  CHECK(RejectsDelta(&DeltaExample::last_class, DeltaExample().last_class + Of({0})));
  CHECK(RejectsDelta(&DeltaExample::last_class, {}));
  for (const size_t size : {0, 2}) {
    DeltaExample tokens;
    tokens.counts = U32(2) + U32(size) + U32(1);
    tokens.tokens.resize(size);
    CHECK(!tokens.Apply());
    DeltaExample differences;
    differences.counts = U32(2) + U32(1) + U32(size);
    differences.differences.resize(size);
    CHECK(!differences.Apply());
  }
}

TEST(ADeltaCannotChangeMoreThanAClassHolds) {
  for (const size_t changes : {size_t{3}, size_t{5}, size_t{0xFFFFFFFF}}) {
    CHECK(RejectsDelta(&DeltaExample::counts, U32(changes) + U32(1) + U32(1)));
  }
  // Neither do the zeros that pad the last strip count as members.
  CHECK(RejectsDelta(&DeltaExample::previous, Of({0x80, 0x3F, 0x00, 0x38, 0x80, 0xBF})));
  const Buffer one_class = Of({2, 8, 113, 1}) + DeltaExample().last_class;
  CHECK(ApplyBoth(one_class, Of({0x80, 0x3F, 0x80, 0x3F})) == Of({0x80, 0x3F, 0x81, 0x3F}));
  CHECK(!ApplyBoth(one_class, Of({0x80, 0x3F})));
}

// Applies nudges to bytes that are all in one class.
std::optional<Buffer> Nudge(const Buffer& nudges, size_t size) {
  return ApplyBoth(Of({1, 0, 0, 1}) + nudges + U32(0), Buffer(size));
}

TEST(TheRunOfANudgeIsItsQuotientAndItsRemainder) {
  // Runs of 1 * 4 + 2 and 0 * 4 + 3, down and then up.
  const Buffer nudges = Nudges(2, 2, Of({0b110}), Of({0b111'100}));
  CHECK(Nudge(nudges, 11) == Repeat(6, 0) + Of({0xFF, 0, 0, 0, 1}));
  CHECK(!Nudge(nudges, 10));
  CHECK(Nudge(Nudges(1, 7, Of({0b10}), Of({0xFF})), 256) == Repeat(255, 0) + Of({1}));
}

TEST(NudgesNeedAValidShiftAndExactlyTheirQuotients) {
  CHECK(Nudge(Nudges(2, 0, Of({0b11}), Of({0})), 300).has_value());
  for (const Buffer& nudges :
       {Nudges(2, 8, Of({0b11}), Of({0, 0, 0})), Nudges(2, 0, {}, Of({0})),
        Nudges(2, 0, Of({0b1}), Of({0})), Nudges(2, 0, Of({0b111}), Of({0})),
        Nudges(2, 0, Of({0b11, 0}), Of({0})), Nudges(2, 0, Repeat(4000, 0xFF), Of({0})),
        Nudges(2, 0, Of({0b11}), {}), Nudges(0xFFFFFFFF, 0, Of({0b11}), Of({0}))}) {
    CHECK(!Nudge(nudges, 300));
  }
}

TEST(ARunOfNudgesCannotWrapAround) {
  for (const size_t zeros : {size_t{1} << 13, size_t{1} << 21, size_t{1} << 22}) {
    CHECK(!Nudge(Nudges(1, 7, Repeat(zeros, 0) + Of({1}), Of({0})), kChunkSize));
  }
}

TEST(ASparseDeltaNamesTheSmallestOfEachWholeGroup) {
  const auto sparse = [](int width, const Buffer& smallest, const Buffer& all) {
    return Of({width, 5, 0, 0}) + smallest + U32(0) + all + U32(0);
  };
  Buffer previous = Repeat(2 * 70, 0x40);
  // The sign and the low five bits do not count, so the first of these is the smaller.
  std::ranges::copy(Of({0x1F, 0x90, 0x00, 0x10}), previous.begin() + 2 * 49);
  Buffer raw = previous;
  raw[2 * 49] = std::byte{0x20};
  raw[2 * 69] = std::byte{0x3F};
  const Buffer second = Nudges(1, 0, Of({0b10}), Of({1}));
  const Buffer last = Nudges(1, 7, Of({1}), Of({2 * 69}));
  CHECK(ApplyBoth(sparse(2, second, last), previous) == raw);
  CHECK(!ApplyBoth(sparse(2, Nudges(1, 0, Of({0b100}), Of({1})), last), previous));
  for (const int width : {1, 4}) CHECK(!ApplyBoth(sparse(width, U32(0), U32(0)), previous));
}

TEST(ADeltaCannotHaveMoreChangesThanElements) {
  const auto twice = [](size_t size) {
    const Buffer first = Nudges(1, 0, Of({1}), Of({1}));
    const Buffer jump = U32(1) + U32(1) + U32(1) + U32(1) + Of({0x11, 0x0F, 0x00, 0x01});
    return ApplyBoth(Of({1, 0, 0, 1}) + first + jump, Buffer(size));
  };
  CHECK(twice(2) == Of({2, 0}));
  CHECK(!twice(1));
}

}  // namespace
}  // namespace ckptfast::samples
