// Encodes, checksums and decodes one chunk. docs/reference/format/codecs.md specifies the bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

namespace ckptfast {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

// Raw bytes in every chunk of a tensor but its last.
inline constexpr size_t kChunkSize = size_t{1} << 20;

// Writable bytes that an encoder needs beyond the raw size of its chunk.
inline constexpr size_t kEncodeSlack = size_t{1} << 17;

// What the bytes hold. A hint to the encoder only: a stored chunk decodes without it.
enum class Element : uint8_t {
  kBytes = 0,  // Anything one byte wide that is not listed below.
  kInt16,
  kInt32,
  kInt64,
  kFloat8E4M3,  // float8_e4m3fn: NaN is S.1111.111, and there is no infinity.
  kFloat8E5M2,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

enum class Effort : uint8_t { kNone, kFast, kMax };

// Codec 0 stores the raw bytes. docs/reference/format/codecs.md lists the others.
inline constexpr uint8_t kRawCodec = 0;
inline constexpr uint8_t kDeltaCodec = 3;

inline constexpr uint8_t kHasNan = 1;
inline constexpr uint8_t kHasInfinity = 2;

struct Hash128 {
  uint64_t low = 0;
  uint64_t high = 0;
  friend bool operator==(const Hash128&, const Hash128&) = default;
};

struct ChunkInfo {
  Hash128 raw_hash;         // XXH3-128 of the raw bytes.
  uint64_t stored_sum = 0;  // XXH3-64 of the stored bytes; raw_hash.low under the raw codec.
  uint32_t stored_size = 0;
  uint8_t codec = kRawCodec;
  uint8_t flags = 0;  // kHasNan | kHasInfinity, at every effort.
};

enum class DecodeStatus : uint8_t { kOk, kStoredChecksum, kUnknownCodec, kMalformed, kRawHash };

// Holds the scratch memory of one thread. Not thread-safe. No span needs any alignment.
class ChunkCoder {
 public:
  ChunkCoder();
  ~ChunkCoder();
  ChunkCoder(const ChunkCoder&) = delete;
  ChunkCoder& operator=(const ChunkCoder&) = delete;

  // `raw` holds 1 to kChunkSize bytes. `out` holds raw.size() + kEncodeSlack, or anything under
  // Effort::kNone. If the result has the raw codec, the stored bytes are `raw` itself and `out` is
  // garbage; otherwise they begin `out` and are fewer than raw.size().
  ChunkInfo Encode(Bytes raw, Element element, Effort effort, MutableBytes out);

  // Copies `raw` to `out`, of the same size, and describes the copy under the raw codec. Each byte
  // of `raw` is read once, so it may change meanwhile.
  ChunkInfo Copy(Bytes raw, Element element, MutableBytes out);

  // Checks the stored checksum, decodes into exactly `raw`, and checks the raw hash. Touches
  // nothing outside the two spans, whatever they hold. Under the raw codec they may be the same
  // memory. A delta gives kUnknownCodec.
  DecodeStatus Decode(const ChunkInfo& info, Bytes stored, MutableBytes raw);

  // Codes `raw` as its difference from `previous`, of the same size. Nothing if a sample or the
  // result shows that it would not take fewer than `most` bytes, or if the element type has no
  // delta. `out` as for Encode. The result has raw_hash, flags, stored_sum, stored_size, and
  // kDeltaCodec.
  std::optional<ChunkInfo> EncodeDelta(Bytes raw, Bytes previous, Element element, size_t most,
                                       MutableBytes out);

  // Checks the stored checksum, and turns the previous value in `raw` into the new one, in place.
  // Checks no raw hash, so that a chain of deltas is hashed once, at its end. Touches nothing
  // outside the two spans, whatever they hold. After kMalformed, `raw` may be partly changed.
  DecodeStatus ApplyDelta(const ChunkInfo& info, Bytes stored, MutableBytes raw);

 private:
  struct Scratch;
  std::unique_ptr<Scratch> scratch_;
};

Hash128 HashRaw(Bytes raw);        // XXH3-128, by the active kernels.
uint64_t SumStored(Bytes stored);  // XXH3-64.

// What a chunk of this codec must have as its stored_sum.
inline uint64_t SumChunk(uint8_t codec, Bytes stored) {
  return codec == kRawCodec ? HashRaw(stored).low : SumStored(stored);
}

// "avx2", "neon" or "portable". CKPTFAST_KERNELS=portable in the environment forces the last.
const char* KernelName();

}  // namespace ckptfast
