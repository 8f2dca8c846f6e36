// libFuzzer target: docs/internals/testing.md says how to run it.
#include <cstdlib>
#include <cstring>
#include <vector>

#include "codec/chunk.h"
#include "codec/delta.h"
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

void DeltaDecodersAgree(Bytes stored, Buffer raw) {
  static codec::DeltaCoder native(codec::NativeKernels());
  static codec::DeltaCoder portable(codec::kPortableKernels);
  Buffer other = raw;
  Require(native.Apply(stored, raw) == portable.Apply(stored, other) && raw == other);
}

Buffer Noise(size_t size) {
  Buffer bytes(size);
  uint32_t state = 1;
  for (std::byte& byte : bytes)
    byte = static_cast<std::byte>((state = state * 1664525 + 1013904223) >> 24);
  return bytes;
}

// Each pair of bytes in `edits` changes the next byte that a test of its old value picks, so that
// the old value predicts the changes, and the encoder makes classes. Few changes of the lowest bit
// make a sparse delta.
void DeltaComesBack(Bytes edits, size_t size, Element element, uint32_t damage) {
  static codec::DeltaCoder native(codec::NativeKernels());
  static codec::DeltaCoder portable(codec::kPortableKernels);
  static Buffer spare[2] = {Buffer(kChunkSize + kEncodeSlack), Buffer(kChunkSize + kEncodeSlack)};
  const Buffer previous = Noise(size);
  Buffer raw = previous;
  const size_t stride = (1 + damage % 4) * (damage % 8 < 4 ? 1 : 22);
  for (size_t i = 0, edit = 0; i + 1 < size && edit + 1 < edits.size(); i += stride) {
    if ((previous[i | 1] & std::byte{0x7F}) > edits[edit]) continue;
    raw[i] ^= edits[edit + 1] < std::byte{0x80} ? edits[edit + 1] : std::byte{1};
    edit = (edit + 2) % (edits.size() & ~size_t{1});
  }
  const MutableBytes out = MutableBytes(spare[0]).last(size + kEncodeSlack);
  const auto info = native.Encode(raw, previous, element, size, out);
  const auto other = portable.Encode(raw, previous, element, size, spare[1]);
  Require(info.has_value() == other.has_value());
  if (!info || !other) return;
  Require(info->stored_sum == other->stored_sum);
  Buffer stored(out.data(), out.data() + info->stored_size);
  Buffer back = previous;
  Require(native.Apply(stored, back) && back == raw);
  DeltaDecodersAgree(stored, raw);
  stored[(damage >> 8) % stored.size()] = static_cast<std::byte>(damage);
  DeltaDecodersAgree(stored, previous);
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
  if (head.mode % 16 == 4) {
    DeltaDecodersAgree(body, Noise(1 + head.size % 8192));
  } else if (head.mode % 8 == 5 || head.mode % 16 == 12) {
    DeltaComesBack(body, 4 + head.size % 16384, static_cast<Element>(head.element % 10),
                   head.damage);
  } else if (head.mode % 4 < 2) {
    DecodersAgree(body, 1 + head.size % 1024 + extra);
  } else {
    ComesBack(body, 1 + head.size % 8192 + extra, static_cast<Element>(head.element % 10),
              head.mode % 2 ? Effort::kMax : Effort::kFast, head.damage);
  }
  return 0;
}
