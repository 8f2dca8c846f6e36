// What every encoder learns from a chunk's raw bytes: their hash, and whether they are finite.
#pragma once

#include <cstddef>
#include <cstdint>

#include "codec/chunk.h"
#include "codec/kernels.h"

namespace ckptfast::codec {

// Several passes over this many bytes fetch them from memory only once.
inline constexpr size_t kStripSize = 8192;

class Survey {
 public:
  Survey(const Kernels& kernels, Element element) : kernels_(kernels), element_(element) {
    kernels_.hash_start(hash_);
  }

  // Takes the next strip. Only the last may end within an element.
  void Add(const uint8_t* strip, size_t size) {
    kernels_.hash_add(hash_, strip, size);
    flags_ |= kernels_.scan(strip, size, element_);
  }

  // Describes the bytes as stored under the raw codec.
  ChunkInfo Finish(size_t size) const {
    const Hash128 hash = kernels_.hash_end128(hash_);
    return {hash, hash.low, static_cast<uint32_t>(size), kRawCodec, flags_};
  }

 private:
  HashState hash_;
  const Kernels& kernels_;
  Element element_;
  uint8_t flags_ = 0;
};

}  // namespace ckptfast::codec
