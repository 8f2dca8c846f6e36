#include "codec/zstd_coder.h"

#include <zstd.h>

#include <cstdint>
#include <new>

#include "codec/cursor.h"

namespace ckptfast::codec {

void ZstdCoder::Free::operator()(ZSTD_CCtx* context) const { ZSTD_freeCCtx(context); }

void ZstdCoder::Free::operator()(ZSTD_DCtx* context) const { ZSTD_freeDCtx(context); }

size_t ZstdCoder::Encode(Bytes raw, int level, MutableBytes out) {
  if (!encoder_) encoder_.reset(ZSTD_createCCtx());
  if (!encoder_) throw std::bad_alloc();
  // zstd reads its input more than once, and is not safe if another thread changes it meanwhile.
  input_.assign(raw.begin(), raw.end());
  const size_t size = ZSTD_compressCCtx(encoder_.get(), out.data(), out.size(), input_.data(),
                                        input_.size(), level);
  return ZSTD_isError(size) ? SIZE_MAX : size;
}

bool ZstdCoder::Decode(Bytes stored, MutableBytes raw) {
  // zstd itself would accept several frames, skippable ones and older formats.
  Reader in(reinterpret_cast<const uint8_t*>(stored.data()), stored.size());
  if (in.Read<uint32_t>() != ZSTD_MAGICNUMBER) return false;
  if (ZSTD_findFrameCompressedSize(stored.data(), stored.size()) != stored.size()) return false;
  if (!decoder_) decoder_.reset(ZSTD_createDCtx());
  if (!decoder_) throw std::bad_alloc();
  return ZSTD_decompressDCtx(decoder_.get(), raw.data(), raw.size(), stored.data(),
                             stored.size()) == raw.size();
}

}  // namespace ckptfast::codec
