// The delta codec: which elements differ from their previous values, and by how much.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "codec/chunk.h"
#include "codec/kernels.h"

namespace ckptfast::codec {

// Not thread-safe. Reserves 36 MiB of addresses on first use, and touches 4 bytes of them for each
// change in a chunk, besides the size of the delta.
class DeltaCoder {
 public:
  explicit DeltaCoder(const Kernels& kernels);
  ~DeltaCoder();

  // As ChunkCoder::EncodeDelta. Values that change during the call spoil the result, but no memory.
  std::optional<ChunkInfo> Encode(Bytes raw, Bytes previous, Element element, size_t most,
                                  MutableBytes out);

  // Returns false if `stored` is malformed, or does not fit the values in `raw`.
  bool Apply(Bytes stored, MutableBytes raw);

 private:
  struct Buffers;
  Buffers& buffers();

  const Kernels& kernels_;
  std::unique_ptr<Buffers> buffers_;
};

}  // namespace ckptfast::codec
