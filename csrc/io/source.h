// Where a load's bytes come from.
#pragma once

#include <cstdint>
#include <optional>

#include "codec/chunk.h"

namespace ckptfast {

class Source {
 public:
  virtual ~Source() = default;

  // Reads `size` bytes at `offset` into some part of `buffer`, and returns that part. It is shorter
  // only if the file ends early. Thread-safe. `buffer` is aligned to kBlockSize, and is two blocks
  // longer than `size`.
  virtual Bytes Read(uint64_t offset, size_t size, MutableBytes buffer) = 0;

  // Like Read, but only if that takes no waiting for storage.
  virtual std::optional<Bytes> ReadCached(uint64_t /*offset*/, size_t /*size*/,
                                          MutableBytes /*buffer*/) {
    return std::nullopt;
  }
};

}  // namespace ckptfast
