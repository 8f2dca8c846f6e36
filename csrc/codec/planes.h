// The planes codec: blocks of elements, split into byte planes that are coded one by one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "codec/chunk.h"
#include "codec/kernels.h"

namespace ckptfast::codec {

// Not thread-safe. Allocates 260 KiB on first use.
class PlanesCoder {
 public:
  explicit PlanesCoder(const Kernels& kernels);
  ~PlanesCoder();

  // As ChunkCoder::Encode: the result has the planes codec, or the raw one if that is smaller.
  // Values that change during the call spoil the result, but no memory.
  ChunkInfo Encode(Bytes raw, Element element, Effort effort, MutableBytes out);

  // Returns false if `stored` is malformed, and otherwise gives the hash of what it decoded.
  bool Decode(Bytes stored, MutableBytes raw, Hash128& raw_hash);

 private:
  struct Buffers;
  Buffers& buffers();

  const Kernels& kernels_;
  std::unique_ptr<Buffers> buffers_;
};

}  // namespace ckptfast::codec
