// libFuzzer target: docs/codecs.md says how to run it.
#include <cstdlib>
#include <cstring>
#include <vector>

#include "codec/chunk.h"
#include "codec/planes.h"

namespace ckptfast {
namespace {

using Buffer = std::vector<std::byte>;

void Require(bool condition) {
  if (!condition) std::abort();
}

// Checksums are left out: they would only stop the fuzzer at the door.
void DecodersAgree(Bytes stored, size_t raw_size) {
  static codec::PlanesCoder native(codec::NativeKernels());
  static codec::PlanesCoder portable(codec::kPortableKernels);
  Buffer raw(raw_size);
  Hash128 native_hash;
  Hash128 portable_hash;
  const bool valid = native.Decode(stored, raw, native_hash);
  Require(valid == portable.Decode(stored, raw, portable_hash));
  Require(!valid || native_hash == portable_hash);
}

// Then damages the chunk, which reaches deeper into the decoder than bytes made from nothing.
void ComesBack(Bytes pattern, size_t size, Element element, Effort effort, uint32_t damage) {
  static ChunkCoder coder;
  static Buffer spare(kChunkSize + kEncodeSlack);
  Buffer raw(size);
  for (size_t i = 0; i < size; ++i) raw[i] = pattern[i % pattern.size()];
  const MutableBytes out = MutableBytes(spare).last(size + kEncodeSlack);
  ChunkInfo info = coder.Encode(raw, element, effort, out);
  const Bytes used = info.codec == kRawCodec ? Bytes(raw) : out.first(info.stored_size);
  Buffer back(size);
  Require(coder.Decode(info, used, back) == DecodeStatus::kOk && back == raw);

  // Patterns repeat, so the coder above often chooses zstd.
  static codec::PlanesCoder planes(codec::NativeKernels());
  info = planes.Encode(raw, element, effort, out);
  if (info.codec == kRawCodec) return;
  Buffer stored(out.data(), out.data() + info.stored_size);
  Require(coder.Decode(info, stored, back) == DecodeStatus::kOk && back == raw);
  stored[(damage >> 8) % stored.size()] = static_cast<std::byte>(damage);
  DecodersAgree(stored, size);
}

}  // namespace
}  // namespace ckptfast

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace ckptfast;
  struct {
    uint8_t mode;
    uint8_t element;
    uint16_t size;
    uint32_t damage;
  } head;
  if (size <= sizeof(head)) return 0;
  std::memcpy(&head, data, sizeof(head));
  const Bytes body = std::as_bytes(std::span(data, size)).subspan(sizeof(head));
  // Small chunks are quick, so only a few span more than one block.
  const size_t extra = head.mode >= 254 && head.size % 64 == 0 ? codec::kBlockSize : 0;
  if (head.mode % 4 < 2) {
    DecodersAgree(body, 1 + head.size % 1024 + extra);
  } else {
    ComesBack(body, 1 + head.size % 8192 + extra, static_cast<Element>(head.element % 10),
              head.mode % 2 ? Effort::kMax : Effort::kFast, head.damage);
  }
  return 0;
}
