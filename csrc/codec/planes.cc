#include "codec/planes.h"

#include <algorithm>
#include <array>
#include <bit>

#include "codec/cursor.h"
#include "codec/stream.h"
#include "codec/survey.h"

namespace ckptfast::codec {
namespace {

constexpr size_t kChunkHeader = 2;
constexpr size_t kBlockHeader = sizeof(uint32_t);
static_assert(kChunkHeader + kChunkSize / kBlockSize * (kBlockHeader + kMaxPlanes) <= kEncodeSlack);

struct Recipe {
  Layout layout;
  Field noise;  // The sign and mantissa bits that share the top plane with the exponent.
};

// Whether nearly all bfloat16 or float32 elements agree in the top two bits of their exponent.
bool ExponentsAreClose(Bytes raw, size_t width) {
  std::array<size_t, 4> counts = {};
  size_t total = 0;
  for (size_t at = width - 1; at < raw.size(); at += 61 * width, ++total) {
    ++counts[static_cast<uint8_t>(raw[at]) >> 5 & 3];
  }
  return std::ranges::max(counts) >= total - total / 256;
}

Recipe RecipeFor(Bytes raw, Element element, Effort effort) {
  constexpr Recipe kForBytes = {{1, 0}, {.rotation = 0, .bits = 4}};
  // A rotation of 1 puts an 8-bit exponent in the top plane. With 3, the plane trades two constant
  // bits for the top of the mantissa, which rANS then codes jointly with the exponent.
  const auto wide_exponent = [&](size_t width) -> Recipe {
    return {{width, effort == Effort::kMax && ExponentsAreClose(raw, width) ? 3 : 1}, {}};
  };
  const Recipe recipe = [&]() -> Recipe {
    switch (element) {
      case Element::kInt16:
        return {{2, 0}, {}};
      case Element::kInt32:
        return {{4, 0}, {}};
      case Element::kInt64:
        return {{8, 0}, {}};
      case Element::kFloat8E4M3:
        return {{1, 0}, {.rotation = 1, .bits = 4}};
      case Element::kFloat8E5M2:
        return {{1, 0}, {.rotation = 1, .bits = 3}};
      case Element::kFloat16:
        return {{2, 0}, {.rotation = 1, .bits = 3}};
      case Element::kBFloat16:
        return wide_exponent(2);
      case Element::kFloat32:
        return wide_exponent(4);
      case Element::kFloat64:
        return {{8, effort == Effort::kMax ? 6 : 4}, {}};
      default:
        return kForBytes;
    }
  }();
  return raw.size() % recipe.layout.width == 0 ? recipe : kForBytes;
}

// Counts the planes, from the lowest up to below the top one, that are not worth coding.
size_t CountNoisyPlanes(const Kernels& kernels, const uint8_t* raw, size_t count, Layout layout) {
  constexpr size_t kRuns = 8;
  constexpr size_t kRun = 64;
  if (count < kRuns * kRun) return 0;
  uint8_t sample[kMaxPlanes][kRuns * kRun];
  for (size_t run = 0; run < kRuns; ++run) {
    std::array<uint8_t*, kMaxPlanes> planes;
    for (size_t p = 0; p < kMaxPlanes; ++p) planes[p] = sample[p] + run * kRun;
    kernels.split(raw + count / kRuns * run * layout.width, 0, kRun, layout, planes.data());
  }
  size_t noisy = 0;
  while (noisy + 1 < layout.width && LooksLikeNoise(sample[noisy], kRuns * kRun)) ++noisy;
  return noisy;
}

}  // namespace

struct PlanesCoder::Buffers {
  // Plane `index` of a block of `count` elements.
  uint8_t* Plane(size_t index, size_t count) { return planes + index * PaddedSize(count); }

  alignas(64) uint8_t planes[kMaxPlanes * PaddedSize(kBlockSize / kMaxPlanes)];
  alignas(64) uint8_t work[PaddedSize(kBlockSize)];
};

PlanesCoder::PlanesCoder(const Kernels& kernels) : kernels_(kernels) {}

PlanesCoder::~PlanesCoder() = default;

PlanesCoder::Buffers& PlanesCoder::buffers() {
  if (!buffers_) buffers_ = std::make_unique<Buffers>();
  return *buffers_;
}

ChunkInfo PlanesCoder::Encode(Bytes raw, Element element, Effort effort, MutableBytes out) {
  const auto* source = reinterpret_cast<const uint8_t*>(raw.data());
  auto* const stored = reinterpret_cast<uint8_t*>(out.data());
  const auto [layout, noise] = RecipeFor(raw, element, effort);
  Buffers& scratch = buffers();
  Survey survey(kernels_, element);
  HashState stored_hash;
  kernels_.hash_start(stored_hash);
  size_t hashed = 0;

  stored[0] = static_cast<uint8_t>(layout.width);
  stored[1] = static_cast<uint8_t>(layout.rotation);
  size_t size = kChunkHeader;
  for (size_t done = 0; done < raw.size();) {
    const uint8_t* block = source + done;
    const size_t count = std::min(kBlockSize, raw.size() - done) / layout.width;
    done += count * layout.width;
    const size_t header = size;
    size += kBlockHeader;

    // Noise goes straight to its place in the output.
    const size_t noisy =
        effort == Effort::kMax ? 0 : CountNoisyPlanes(kernels_, block, count, layout);
    std::array<uint8_t*, kMaxPlanes> planes = {};
    for (size_t p = 0; p < noisy; ++p, size += 1 + count) {
      stored[size] = static_cast<uint8_t>(Method::kVerbatim);
      planes[p] = stored + size + 1;
    }
    for (size_t p = noisy; p < layout.width; ++p) planes[p] = scratch.Plane(p, count);
    for (size_t begin = 0, end = 0; begin < count; begin = end) {
      end = std::min(count, begin + kStripSize / layout.width);
      survey.Add(block + begin * layout.width, (end - begin) * layout.width);
      kernels_.split(block, begin, end, layout, planes.data());
    }

    Lookahead ahead{source + done, source + std::min(done + kBlockSize, raw.size())};
    StreamEncoder encoder(kernels_, effort, scratch.work, ahead);
    for (size_t p = noisy; p < layout.width; ++p) {
      const bool top = p + 1 == layout.width;
      size += encoder.Encode(planes[p], count, top ? noise : Field{}, stored + size);
    }
    Writer(stored + header, kBlockHeader).Write<uint32_t>(size - header - kBlockHeader);

    // Hash the block while it is in the cache, unless the chunk seems bound to stay raw.
    if (size < done) {
      kernels_.hash_add(stored_hash, stored + hashed, size - hashed);
      hashed = size;
    }
  }

  ChunkInfo info = survey.Finish(raw.size());
  if (size < raw.size()) {
    info.codec = kPlanesCodec;
    info.stored_size = static_cast<uint32_t>(size);
    info.stored_sum = kernels_.hash_end64(stored_hash);
  }
  return info;
}

bool PlanesCoder::Decode(Bytes stored, MutableBytes raw, Hash128& raw_hash) {
  auto* const target = reinterpret_cast<uint8_t*>(raw.data());
  Reader in(reinterpret_cast<const uint8_t*>(stored.data()), stored.size());
  const size_t width = in.Read<uint8_t>();
  const int rotation = in.Read<uint8_t>();
  if (!std::has_single_bit(width) || width > kMaxPlanes || raw.size() % width != 0) return false;
  if (rotation > (width > 1 ? 7 : 0)) return false;
  const Layout layout{width, rotation};
  Buffers& scratch = buffers();
  HashState hash;
  kernels_.hash_start(hash);

  for (size_t done = 0; done < raw.size();) {
    uint8_t* block = target + done;
    const size_t count = std::min(kBlockSize, raw.size() - done) / width;
    done += count * width;
    const size_t size = in.Read<uint32_t>();
    Reader streams(in.Take(size), size);
    if (in.failed()) return false;

    Lookahead ahead{block, target + done};
    std::array<const uint8_t*, kMaxPlanes> planes = {};
    for (size_t p = 0; p < width; ++p) {
      planes[p] =
          DecodeStream(kernels_, streams, count, scratch.Plane(p, count), scratch.work, ahead);
      if (planes[p] == nullptr) return false;
    }
    if (!streams.finished()) return false;
    for (size_t begin = 0, end = 0; begin < count; begin = end) {
      end = std::min(count, begin + kStripSize / width);
      kernels_.join(planes.data(), begin, end, layout, block);
      kernels_.hash_add(hash, block + begin * width, (end - begin) * width);
    }
  }
  raw_hash = kernels_.hash_end128(hash);
  return in.finished();
}

}  // namespace ckptfast::codec
