// The zstd codec, with contexts that are made on first use. Not thread-safe.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "codec/chunk.h"

struct ZSTD_CCtx_s;
struct ZSTD_DCtx_s;

namespace ckptfast::codec {

class ZstdCoder {
 public:
  // Returns the size of the frame, or SIZE_MAX if `out` is too small.
  size_t Encode(Bytes raw, int level, MutableBytes out);

  // Returns false unless `stored` is one frame that fills `raw` exactly.
  bool Decode(Bytes stored, MutableBytes raw);

 private:
  struct Free {
    void operator()(ZSTD_CCtx_s* context) const;
    void operator()(ZSTD_DCtx_s* context) const;
  };
  std::unique_ptr<ZSTD_CCtx_s, Free> encoder_;
  std::unique_ptr<ZSTD_DCtx_s, Free> decoder_;
  std::vector<std::byte> input_;
};

}  // namespace ckptfast::codec
