// Encodes and decodes one stream: the bytes of one plane of one block.
#pragma once

#include <cstddef>
#include <cstdint>

#include "codec/chunk.h"
#include "codec/cursor.h"
#include "codec/format.h"
#include "codec/kernels.h"

namespace ckptfast::codec {

// The size of a scratch buffer for `count` values, which kernels take in whole groups.
constexpr size_t PaddedSize(size_t count) { return GroupCount(count) * kGroupSize + 2 * kOverrun; }

// Whether a glance finds neither constant bits nor repeats, so that tiers cannot help.
bool LooksLikeNoise(const uint8_t* values, size_t count);

class StreamEncoder {
 public:
  // `work` holds PaddedSize() of the longest stream.
  StreamEncoder(const Kernels& kernels, Effort effort, uint8_t* work, Lookahead& ahead)
      : kernels_(kernels), effort_(effort), work_(work), ahead_(ahead) {}

  // Writes at most count + 1 bytes to `out`, and returns how many. `values` holds PaddedSize(count)
  // and its padding is overwritten. `noise` names bits, if any, that are likely to be random.
  size_t Encode(uint8_t* values, size_t count, Field noise, uint8_t* out);

 private:
  void Write(uint8_t* values, size_t count, Field noise, int depth, Writer& out);
  bool TryTiers(uint8_t* values, size_t count, Field noise, int depth, Writer& out);
  bool TryRans(uint8_t* values, size_t count, Field noise, int depth, Writer& out);
  void WriteField(uint8_t* values, size_t count, Field field, Writer& out);
  size_t WriteTier(uint8_t* values, size_t count, const Tier& tier, Writer& out);

  const Kernels& kernels_;
  Effort effort_;
  uint8_t* work_;
  Lookahead& ahead_;
};

// Returns `count` values, which are in `values` or still in the input, or null if the stream is
// malformed. `values` and `work` each hold PaddedSize(count).
const uint8_t* DecodeStream(const Kernels& kernels, Reader& in, size_t count, uint8_t* values,
                            uint8_t* work, Lookahead& ahead);

}  // namespace ckptfast::codec
