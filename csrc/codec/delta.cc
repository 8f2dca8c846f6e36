#include "codec/delta.h"

#include <algorithm>
#include <array>
#include <vector>

#include "codec/cursor.h"
#include "codec/delta_plan.h"
#include "codec/survey.h"
#include "codec/token_code.h"

namespace ckptfast::codec {
namespace {

static_assert(kChunkSize <= size_t{1} << (kBuckets - 1));
static_assert(kBitsOverrun <= kEncodeSlack);

std::optional<DeltaModel> ModelFor(Element element) {
  switch (element) {
    case Element::kFloat8E4M3:
      return DeltaModel{.width = 1, .exponent_bits = 4};
    case Element::kFloat8E5M2:
      return DeltaModel{.width = 1, .exponent_bits = 5};
    case Element::kFloat16:
      return DeltaModel{.width = 2, .exponent_bits = 5};
    case Element::kBFloat16:
      return DeltaModel{.width = 2, .exponent_bits = 8};
    case Element::kFloat32:
      return DeltaModel{.width = 4, .exponent_bits = 8};
    default:
      return std::nullopt;
  }
}

void WriteModel(const DeltaModel& model, Writer& out) {
  out.Write<uint8_t>(model.width);
  out.Write<uint8_t>(model.exponent_bits);
  out.Write<uint8_t>(model.pivot);
  out.Write<uint8_t>(model.sparse ? 0 : model.classes);
  if (!model.sparse) out.Write(model.limits, model.classes - 1);
}

bool ReadModel(Reader& in, DeltaModel& model) {
  model.width = in.Read<uint8_t>();
  model.exponent_bits = in.Read<uint8_t>();
  model.pivot = in.Read<uint8_t>();
  model.classes = in.Read<uint8_t>();
  if (model.width != 1 && model.width != 2 && model.width != 4) return false;
  if (model.exponent_bits > (model.width == 1 ? 7 : 8)) return false;
  if (model.classes > kMaxClasses) return false;
  if (model.classes == 0) {
    model.sparse = true;
    model.classes = 2;
    return model.width == 2;
  }
  const size_t count = model.classes - 1;
  const uint8_t* limits = in.Take(count);
  if (in.failed()) return false;
  for (size_t i = 0; i < count; ++i) {
    if (limits[i] <= (i == 0 ? 0 : limits[i - 1])) return false;
  }
  std::copy_n(limits, count, model.limits);
  return true;
}

size_t RemaindersSize(size_t count, int shift) { return (count * (shift + 1) + 7) / 8; }

// `spare` takes the quotients, since the kernel would write beyond them into the remainders.
void WriteNudges(const Kernels& kernels, FoundChanges& found, uint8_t* spare, Writer& out) {
  out.Write<uint32_t>(found.nudge_count);
  if (found.nudge_count == 0) return;
  const auto [shift, size] = kernels.plan_nudges(found);
  out.Write<uint8_t>(shift);
  out.Write<uint32_t>(size);
  uint8_t* quotients = out.Take(size);
  uint8_t* remainders = out.Take(RemaindersSize(found.nudge_count, shift));
  if (out.failed()) return;
  kernels.write_nudges(found, shift, spare, remainders);
  std::copy_n(spare, size, quotients);
}

void WriteJumps(const Kernels& kernels, const FoundChanges& found, Writer& out) {
  out.Write<uint32_t>(found.jump_count);
  if (found.jump_count == 0) return;
  const TokenCodes codes = ChooseCodes(found.token_counts);
  const size_t tokens_size = TokensSize(codes, found.token_counts);
  const size_t differences_size = (found.difference_bits + 7) / 8;
  out.Write<uint32_t>(tokens_size);
  out.Write<uint32_t>(differences_size);
  WriteCodes(codes, out);
  if (uint8_t* tokens = out.Take(tokens_size)) kernels.write_tokens(found, codes.data(), tokens);
  out.Write(found.differences, differences_size);
}

bool ReadNudges(const Kernels& kernels, Reader& in, size_t count, uint32_t* entries) {
  const int shift = in.Read<uint8_t>();
  const size_t size = in.Read<uint32_t>();
  const uint8_t* quotients = in.Take(size);
  const uint8_t* remainders = in.Take(RemaindersSize(count, shift));
  return !in.failed() && shift <= kMaxNudgeShift && size <= kChunkSize &&
         kernels.read_nudges(quotients, size, remainders, shift, count, entries);
}

bool ReadJumps(const Kernels& kernels, Reader& in, size_t count, TokenSlots& slots,
               uint32_t* entries, ListedChanges& listed) {
  const size_t tokens_size = in.Read<uint32_t>();
  listed.difference_size = in.Read<uint32_t>();
  if (!ReadCodes(in, slots)) return false;
  const uint8_t* tokens = in.Take(tokens_size);
  listed.differences = in.Take(listed.difference_size);
  return !in.failed() && kernels.read_tokens(tokens, tokens_size, slots.data(), count, entries);
}

}  // namespace

// Any class may turn out to hold every element. The large arrays are never cleared, so that only
// the pages in use take memory.
struct DeltaCoder::Buffers {
  uint32_t nudges[kMaxClasses][kChunkSize + kListOverrun];
  uint32_t jumps[kMaxClasses][kChunkSize + kListOverrun];
  uint8_t quotients[kChunkSize / 8 + kBitsOverrun];
  uint8_t differences[kMaxClasses][kChunkSize + kBitsOverrun];
  TokenSlots slots = {};
  std::vector<uint8_t> stored;  // A copy, with room for kernels to read beyond its end.
};

DeltaCoder::DeltaCoder(const Kernels& kernels) : kernels_(kernels) {}

DeltaCoder::~DeltaCoder() = default;

DeltaCoder::Buffers& DeltaCoder::buffers() {
  if (!buffers_) buffers_ = std::make_unique_for_overwrite<Buffers>();
  return *buffers_;
}

std::optional<ChunkInfo> DeltaCoder::Encode(Bytes raw, Bytes previous, Element element, size_t most,
                                            MutableBytes out) {
  std::optional<DeltaModel> type = ModelFor(element);
  most = std::min(most, raw.size());
  if (!type || most == 0 || previous.size() != raw.size()) return std::nullopt;
  if (raw.size() % type->width != 0) type = DeltaModel{};
  const auto* values = reinterpret_cast<const uint8_t*>(raw.data());
  const auto* olds = reinterpret_cast<const uint8_t*>(previous.data());
  const auto [model, takes_nudges, estimate] =
      PlanDelta(values, olds, raw.size() / type->width, *type);
  if (estimate >= most) return std::nullopt;

  Buffers& scratch = buffers();
  std::array<FoundChanges, kMaxClasses> classes;
  for (int c = 0; c < model.classes; ++c) {
    classes[c].takes_nudges = takes_nudges[c];
    classes[c].nudges = scratch.nudges[c];
    classes[c].jumps = scratch.jumps[c];
    classes[c].differences = scratch.differences[c];
    classes[c].differences[0] = 0;
  }
  Survey survey(kernels_, element);
  for (size_t at = 0; at < raw.size(); at += kStripSize) {
    const size_t size = std::min(kStripSize, raw.size() - at);
    kernels_.find_changes(values + at, olds + at, size / model.width, model, classes.data());
    survey.Add(values + at, size);
  }

  auto* const stored = reinterpret_cast<uint8_t*>(out.data());
  Writer writer(stored, most - 1);
  WriteModel(model, writer);
  for (int c = 0; c < model.classes; ++c) {
    WriteNudges(kernels_, classes[c], scratch.quotients, writer);
    WriteJumps(kernels_, classes[c], writer);
  }
  if (writer.failed()) return std::nullopt;
  ChunkInfo info = survey.Finish(raw.size());
  info.codec = kDeltaCodec;
  info.stored_size = static_cast<uint32_t>(writer.next() - stored);
  info.stored_sum = kernels_.hash64(stored, info.stored_size);
  return info;
}

bool DeltaCoder::Apply(Bytes stored, MutableBytes raw) {
  Buffers& scratch = buffers();
  const auto* bytes = reinterpret_cast<const uint8_t*>(stored.data());
  scratch.stored.resize(std::max(scratch.stored.size(), stored.size() + kBitsOverrun));
  std::fill_n(std::copy_n(bytes, stored.size(), scratch.stored.data()), kBitsOverrun, 0);
  Reader in(scratch.stored.data(), stored.size());
  DeltaModel model;
  if (!ReadModel(in, model) || raw.size() % model.width != 0 || raw.size() > kChunkSize)
    return false;
  const size_t count = raw.size() / model.width;

  std::array<ListedChanges, kMaxClasses> classes;
  size_t unlisted = count;
  for (int c = 0; c < model.classes; ++c) {
    const size_t nudges = in.Read<uint32_t>();
    if (nudges > unlisted) return false;
    if (nudges > 0 && !ReadNudges(kernels_, in, nudges, scratch.nudges[c])) return false;
    const size_t jumps = in.Read<uint32_t>();
    if (jumps > unlisted - nudges) return false;
    if (jumps > 0 && !ReadJumps(kernels_, in, jumps, scratch.slots, scratch.jumps[c], classes[c])) {
      return false;
    }
    std::fill_n(scratch.nudges[c] + nudges, kListOverrun, ListedChanges::kEnd);
    std::fill_n(scratch.jumps[c] + jumps, kListOverrun, ListedChanges::kEnd);
    classes[c].nudges = scratch.nudges[c];
    classes[c].jumps = scratch.jumps[c];
    classes[c].count = nudges + jumps;
    unlisted -= nudges + jumps;
  }
  return in.finished() && kernels_.apply_changes(classes.data(), model, count,
                                                 reinterpret_cast<uint8_t*>(raw.data()));
}

}  // namespace ckptfast::codec
