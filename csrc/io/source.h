// Where a load's bytes come from.
#pragma once

#include <cstdint>

#include "codec/chunk.h"

namespace ckptfast {

class Source {
 public:
  virtual ~Source() = default;

  // Reads `size` bytes at `offset` into some part of `buffer`, and returns that part. It is shorter
  // only if the file ends early. Thread-safe. `buffer` is aligned to kBlockSize, and is two blocks
  // longer than `size`.
  virtual Bytes Read(uint64_t offset, size_t size, MutableBytes buffer) = 0;

  // Whether these bytes seem to need no waiting for storage. Only then may ReadCached be used.
  virtual bool IsCached(uint64_t /*offset*/, size_t /*size*/) { return false; }

  // Fills any memory with the bytes at `offset`, and returns the part that the file had.
  virtual Bytes ReadCached(uint64_t /*offset*/, MutableBytes /*out*/) { return {}; }
};

}  // namespace ckptfast
