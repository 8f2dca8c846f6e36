#include "codec/chunk.h"

#include <vector>

#include "check.h"

using namespace ckptfast;

TEST(RepeatedBytesShrinkAndComeBack) {
  const std::vector<std::byte> raw(kChunkSize, std::byte{7});
  std::vector<std::byte> out(raw.size() + kEncodeSlack);
  std::vector<std::byte> back(raw.size());
  ChunkCoder coder;
  const ChunkInfo info = coder.Encode(raw, Element::kBytes, Effort::kFast, out);
  CHECK(info.stored_size < raw.size());
  CHECK(coder.Decode(info, Bytes(out).first(info.stored_size), back) == DecodeStatus::kOk);
  CHECK(back == raw);
}
