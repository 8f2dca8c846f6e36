#include "codec/chunk.h"

#include <algorithm>

#include "codec/delta.h"
#include "codec/format.h"
#include "codec/kernels.h"
#include "codec/planes.h"
#include "codec/survey.h"
#include "codec/zstd_coder.h"

namespace ckptfast {
namespace {

using codec::Kernels;

// Below these sizes, a codec's fixed cost outweighs the time or space that it could save.
constexpr size_t kSmallestFast = 4097;
constexpr size_t kSmallestMax = 1024;

constexpr size_t kProbeSize = 4096;
constexpr int kFastLevel = 1;
constexpr int kMaxLevel = 6;

const uint8_t* Data(Bytes bytes) { return reinterpret_cast<const uint8_t*>(bytes.data()); }

bool IsFloat(Element element) { return element >= Element::kFloat8E4M3; }

ChunkInfo DescribeRaw(const Kernels& kernels, Bytes raw, Element element) {
  if (raw.size() <= codec::kStripSize || !IsFloat(element)) {
    const Hash128 hash = kernels.hash128(Data(raw), raw.size());
    return {hash, hash.low, static_cast<uint32_t>(raw.size()), kRawCodec,
            kernels.scan(Data(raw), raw.size(), element)};
  }
  codec::Survey survey(kernels, element);
  for (size_t at = 0; at < raw.size(); at += codec::kStripSize) {
    survey.Add(Data(raw) + at, std::min(codec::kStripSize, raw.size() - at));
  }
  return survey.Finish(raw.size());
}

}  // namespace

struct ChunkCoder::Scratch {
  ChunkInfo EncodeFast(Bytes raw, Element element, MutableBytes out) {
    const ChunkInfo info = planes.Encode(raw, element, Effort::kFast, out);
    // Planes see no repeated runs. zstd does, but is ten times slower, so it must first do much
    // better on a small piece. It is not even tried on ordinary floats.
    const size_t best = info.stored_size;
    if (best < raw.size() / 256 || (IsFloat(element) && best > raw.size() / 4)) return info;
    const Bytes probe = raw.subspan((raw.size() - kProbeSize) / 2, kProbeSize);
    const size_t goal = best * kProbeSize / raw.size() * 3 / 4;
    if (zstd.Encode(probe, kFastLevel, out.last(kEncodeSlack)) > goal) return info;
    return Recode(raw, element, Effort::kFast, info, out);
  }

  ChunkInfo EncodeMax(Bytes raw, Element element, MutableBytes out) {
    // The slow level runs only where the quick one comes close.
    const size_t quick = zstd.Encode(raw, kFastLevel, out);
    const ChunkInfo info = planes.Encode(raw, element, Effort::kMax, out);
    if (quick >= raw.size() || quick > info.stored_size + info.stored_size / 16) return info;
    return Recode(raw, element, Effort::kMax, info, out);
  }

  // Overwrites `out`, which `info` describes, with a zstd frame. Goes back if that is no smaller.
  ChunkInfo Recode(Bytes raw, Element element, Effort effort, ChunkInfo info, MutableBytes out) {
    const size_t size = zstd.Encode(raw, effort == Effort::kMax ? kMaxLevel : kFastLevel, out);
    if (size >= info.stored_size) return planes.Encode(raw, element, effort, out);
    info.codec = codec::kZstdCodec;
    info.stored_size = static_cast<uint32_t>(size);
    info.stored_sum = kernels.hash64(Data(out), size);
    return info;
  }

  const Kernels& kernels = codec::ActiveKernels();
  codec::PlanesCoder planes{kernels};
  codec::ZstdCoder zstd;
  codec::DeltaCoder delta{kernels};
};

ChunkCoder::ChunkCoder() : scratch_(std::make_unique<Scratch>()) {}

ChunkCoder::~ChunkCoder() = default;

ChunkInfo ChunkCoder::Encode(Bytes raw, Element element, Effort effort, MutableBytes out) {
  if (effort == Effort::kFast && raw.size() >= kSmallestFast) {
    return scratch_->EncodeFast(raw, element, out);
  }
  if (effort == Effort::kMax && raw.size() >= kSmallestMax) {
    return scratch_->EncodeMax(raw, element, out);
  }
  return DescribeRaw(scratch_->kernels, raw, element);
}

ChunkInfo ChunkCoder::Copy(Bytes raw, Element element, MutableBytes out) {
  codec::Survey survey(scratch_->kernels, element);
  for (size_t at = 0; at < raw.size(); at += codec::kStripSize) {
    const Bytes strip = raw.subspan(at, std::min(codec::kStripSize, raw.size() - at));
    std::ranges::copy(strip, out.subspan(at).begin());
    survey.Add(Data(out) + at, strip.size());
  }
  return survey.Finish(raw.size());
}

DecodeStatus ChunkCoder::Decode(const ChunkInfo& info, Bytes stored, MutableBytes raw) {
  const Kernels& kernels = scratch_->kernels;
  Hash128 hash;
  if (info.codec == kRawCodec) {
    hash = kernels.hash128(Data(stored), stored.size());
    if (hash.low != info.stored_sum) return DecodeStatus::kStoredChecksum;
    if (stored.size() != raw.size()) return DecodeStatus::kMalformed;
    if (stored.data() != raw.data()) std::ranges::copy(stored, raw.begin());
  } else if (kernels.hash64(Data(stored), stored.size()) != info.stored_sum) {
    return DecodeStatus::kStoredChecksum;
  } else if (info.codec == codec::kZstdCodec) {
    if (!scratch_->zstd.Decode(stored, raw)) return DecodeStatus::kMalformed;
    hash = kernels.hash128(Data(raw), raw.size());
  } else if (info.codec == codec::kPlanesCodec) {
    if (!scratch_->planes.Decode(stored, raw, hash)) return DecodeStatus::kMalformed;
  } else {
    return DecodeStatus::kUnknownCodec;
  }
  return hash == info.raw_hash ? DecodeStatus::kOk : DecodeStatus::kRawHash;
}

std::optional<ChunkInfo> ChunkCoder::EncodeDelta(Bytes raw, Bytes previous, Element element,
                                                 size_t most, MutableBytes out) {
  return scratch_->delta.Encode(raw, previous, element, most, out);
}

DecodeStatus ChunkCoder::ApplyDelta(const ChunkInfo& info, Bytes stored, MutableBytes raw) {
  if (SumStored(stored) != info.stored_sum) return DecodeStatus::kStoredChecksum;
  if (info.codec != kDeltaCodec) return DecodeStatus::kUnknownCodec;
  return scratch_->delta.Apply(stored, raw) ? DecodeStatus::kOk : DecodeStatus::kMalformed;
}

Hash128 HashRaw(Bytes raw) { return codec::ActiveKernels().hash128(Data(raw), raw.size()); }

uint64_t SumStored(Bytes stored) {
  return codec::ActiveKernels().hash64(Data(stored), stored.size());
}

const char* KernelName() { return codec::ActiveKernels().name; }

}  // namespace ckptfast
