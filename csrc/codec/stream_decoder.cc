#include <cstring>

#include "codec/rans.h"
#include "codec/stream.h"

namespace ckptfast::codec {
namespace {

// Each method fills `values`, may spoil `work`, and returns false if the stream is malformed.
struct StreamDecoder {
  const Kernels& kernels;
  Reader& in;
  Lookahead& ahead;

  bool Read(Method method, size_t count, int depth, uint8_t* values, uint8_t* work) {
    switch (method) {
      case Method::kVerbatim:
        if (const uint8_t* bytes = in.Take(count)) std::memcpy(values, bytes, count);
        return !in.failed();
      case Method::kConstant:
        std::memset(values, in.Read<uint8_t>(), count);
        return !in.failed();
      case Method::kField:
        return depth < kMaxDepth && ReadField(count, depth, values, work);
      case Method::kTier:
        return depth < kMaxDepth && ReadTier(count, depth, values, work);
      case Method::kRans:
        return DecodeRans(in, count, values);
    }
    return false;
  }

  bool ReadField(size_t count, int depth, uint8_t* values, uint8_t* work) {
    Field field;
    field.bits = in.Read<uint8_t>();
    field.rotation = in.Read<uint8_t>();
    if (field.bits < 1 || field.bits > 7 || field.rotation > 7) return false;
    const uint8_t* packed = in.Take(PackedSize(count, field.bits));
    if (!Read(in.Read<Method>(), count, depth + 1, values, work)) return false;
    kernels.decode_field(packed, GroupCount(count), field, values, values);
    return true;
  }

  bool ReadTier(size_t count, int depth, uint8_t* values, uint8_t* escapes) {
    Tier tier;
    tier.bits = in.Read<uint8_t>();
    const size_t escape_count = in.Read<uint32_t>();
    if (tier.bits < 1 || tier.bits > kMaxTierBits || escape_count > count) return false;
    for (int code = 1; code < 1 << tier.bits; ++code) tier.symbols[code] = in.Read<uint8_t>();
    const uint8_t* packed = in.Take(PackedSize(count, tier.bits));
    if (!Read(in.Read<Method>(), escape_count, depth + 1, escapes, values)) return false;
    // Too many escapes read stale scratch memory, never beyond it.
    return kernels.decode_tier(packed, GroupCount(count), tier, escapes, values, ahead) ==
           escape_count;
  }
};

}  // namespace

const uint8_t* DecodeStream(const Kernels& kernels, Reader& in, size_t count, uint8_t* values,
                            uint8_t* work, Lookahead& ahead) {
  const auto method = in.Read<Method>();
  if (method == Method::kVerbatim) return in.Take(count);
  return StreamDecoder{kernels, in, ahead}.Read(method, count, 0, values, work) ? values : nullptr;
}

}  // namespace ckptfast::codec
