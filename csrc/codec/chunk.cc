#include "codec/chunk.h"

#include <zstd.h>

#include <cstring>
#include <new>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace ckptfast {
namespace {

constexpr uint8_t kZstdCodec = 1;

Hash128 HashOf(Bytes bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

template <typename T>
uint8_t Scan(Bytes raw, T infinity, bool has_infinity = true) {
  bool nan = false;
  bool inf = false;
  for (size_t i = 0; i + sizeof(T) <= raw.size(); i += sizeof(T)) {
    T value;
    std::memcpy(&value, raw.data() + i, sizeof(T));
    value &= static_cast<T>(~T{0}) >> 1;
    nan |= value > infinity;
    inf |= value == infinity;
  }
  return (nan ? kHasNan : 0) | (inf && has_infinity ? kHasInfinity : 0);
}

uint8_t Flags(Bytes raw, Element element) {
  switch (element) {
    case Element::kFloat8E4M3:
      return Scan<uint8_t>(raw, 0x7E, false);
    case Element::kFloat8E5M2:
      return Scan<uint8_t>(raw, 0x7C);
    case Element::kFloat16:
      return Scan<uint16_t>(raw, 0x7C00);
    case Element::kBFloat16:
      return Scan<uint16_t>(raw, 0x7F80);
    case Element::kFloat32:
      return Scan<uint32_t>(raw, 0x7F800000);
    case Element::kFloat64:
      return Scan<uint64_t>(raw, 0x7FF0000000000000);
    default:
      return 0;
  }
}

}  // namespace

struct ChunkCoder::Scratch {
  std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> encoder{ZSTD_createCCtx(), ZSTD_freeCCtx};
  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> decoder{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

ChunkCoder::ChunkCoder() : scratch_(std::make_unique<Scratch>()) {
  if (!scratch_->encoder || !scratch_->decoder) throw std::bad_alloc();
}

ChunkCoder::~ChunkCoder() = default;

ChunkInfo ChunkCoder::Encode(Bytes raw, Element element, Effort effort, MutableBytes out) {
  ChunkInfo info;
  info.raw_hash = HashOf(raw);
  info.stored_sum = info.raw_hash.low;
  info.stored_size = static_cast<uint32_t>(raw.size());
  info.flags = Flags(raw, element);
  if (effort == Effort::kNone || raw.size() <= 4096) return info;
  const size_t size = ZSTD_compressCCtx(scratch_->encoder.get(), out.data(), raw.size() - 1,
                                        raw.data(), raw.size(), 1);
  if (ZSTD_isError(size)) return info;
  info.codec = kZstdCodec;
  info.stored_size = static_cast<uint32_t>(size);
  info.stored_sum = XXH3_64bits(out.data(), size);
  return info;
}

DecodeStatus ChunkCoder::Decode(const ChunkInfo& info, Bytes stored, MutableBytes raw) {
  if (info.codec == kRawCodec) {
    if (stored.size() != raw.size()) return DecodeStatus::kMalformed;
    const Hash128 hash = HashOf(stored);
    if (hash.low != info.stored_sum) return DecodeStatus::kStoredChecksum;
    if (stored.data() != raw.data()) std::memcpy(raw.data(), stored.data(), raw.size());
    return hash == info.raw_hash ? DecodeStatus::kOk : DecodeStatus::kRawHash;
  }
  if (XXH3_64bits(stored.data(), stored.size()) != info.stored_sum) {
    return DecodeStatus::kStoredChecksum;
  }
  if (info.codec != kZstdCodec) return DecodeStatus::kUnknownCodec;
  if (ZSTD_decompressDCtx(scratch_->decoder.get(), raw.data(), raw.size(), stored.data(),
                          stored.size()) != raw.size()) {
    return DecodeStatus::kMalformed;
  }
  return HashOf(raw) == info.raw_hash ? DecodeStatus::kOk : DecodeStatus::kRawHash;
}

const char* KernelName() { return "portable"; }

}  // namespace ckptfast
