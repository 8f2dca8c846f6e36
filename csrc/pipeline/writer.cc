#include "pipeline/writer.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "pipeline/strided.h"

namespace ckptfast {
namespace {

bool IsFloat(Element element) { return element >= Element::kFloat8E4M3; }

// The memory that holds the previous value is checked like any other: a failed save leaves another
// value there, and a delta from the wrong one could never be restored.
std::optional<ChunkInfo> TryDelta(ChunkCoder& coder, Bytes bytes, Element element,
                                  const Prior& prior, MutableBytes out) {
  if (prior.previous == 0 || prior.most == 0) return std::nullopt;
  const Bytes previous = HostMemory(prior.previous, bytes.size());
  const auto delta = coder.EncodeDelta(bytes, previous, element, prior.most, out);
  return delta && HashRaw(previous) == prior.raw_hash ? delta : std::nullopt;
}

// Returns a chunk's bytes on the host. `slot` is its place in the worker's buffer, where it already
// is if it comes from a GPU.
Bytes OnHost(const Region& chunk, MutableBytes slot) {
  if (chunk.strided != nullptr) {
    Gather(*chunk.strided, chunk.address, slot);
    return slot;
  }
  return chunk.device == kHost ? HostMemory(chunk.address, chunk.size) : slot;
}

}  // namespace

Writer::Writer(std::unique_ptr<Sink> sink, Compression compression, Budget budget)
    : sink_(std::move(sink)),
      compression_(compression),
      budget_(budget),
      auto_compression_(budget.cores, sink_->cache_size()),
      cores_(budget.cores),
      raw_(WorkerBuffers::kRaw, budget.workers, budget.job_size),
      stored_(WorkerBuffers::kStored, budget.workers, budget.job_size + kEncodeSlack) {}

void Writer::Submit(std::span<const Region> regions, const CallerStreams& callers,
                    std::span<const Prior> priors) {
  pool_.RequireIdle();
  priors_.assign(priors.begin(), priors.end());
  chunks_.clear();
  jobs_.clear();
  for (const Region& region : regions) {
    for (uint64_t done = 0; done < region.size; done += kChunkSize) {
      Region chunk = region;
      chunk.address += done;
      chunk.size = std::min<uint64_t>(kChunkSize, region.size - done);
      if (jobs_.empty() || jobs_.back().size + chunk.size > budget_.job_size ||
          chunks_.back().store != chunk.store) {
        jobs_.push_back({chunks_.size(), chunks_.size(), 0, 0});
      }
      Job& job = jobs_.back();
      job.has_deltas |= chunks_.size() < priors.size() && priors[chunks_.size()].most > 0;
      chunks_.push_back(chunk);
      ++job.end;
      job.size += chunk.size;
      if (IsFloat(chunk.element)) job.float_size += chunk.size;
    }
  }
  if (!priors.empty() && priors.size() != chunks_.size()) {
    throw std::invalid_argument("there is not one prior for each chunk");
  }
  rows_.assign(chunks_.size(), ChunkRow{});
  if (!callers.empty()) raw_.buffer().Pin(callers.begin()->first);
  copy_streams_.WaitForCallers(callers);
  pool_.Start(jobs_.size(), budget_.workers, [this](size_t worker) { Work(worker); });
}

void Writer::SubmitLast(Bytes bytes) {
  pool_.RequireIdle();
  literal_.insert(literal_.end(), bytes.begin(), bytes.end());
  pool_.Start(1, 1, [this](size_t) {
    WriteLiteral();
    sink_->Close();
  });
}

void Writer::SetCores(size_t cores) {
  pool_.RequireIdle();
  cores_.Reset(cores);
  auto_compression_.SetCores(cores);
}

void Writer::WriteLiteral() {
  const std::scoped_lock lock(literal_mutex_);
  if (literal_.empty()) return;
  sink_->AppendExactly(literal_);
  literal_.clear();
}

void Writer::Work(size_t worker) {
  ChunkCoder coder;
  cuda::Copier copier(copy_streams_);
  const MutableBytes raw = raw_[worker];
  while (const auto number = pool_.Claim()) {
    const Job& job = jobs_[*number];
    const bool store = chunks_[job.begin].store;
    const bool floats = 2 * job.float_size >= job.size;
    if (store) WriteLiteral();
    Fetch(job, raw, copier);

    std::unique_lock core(cores_);
    if (pool_.cancelled()) return;
    const Effort effort = store ? ChooseEffort(floats) : Effort::kNone;
    if (store && effort == Effort::kNone && priors_.empty() && CopyToSink(job, coder, raw)) {
      pool_.Advance(job.size);
      continue;
    }
    const MutableBytes stored = effort == Effort::kNone && !job.has_deltas ? raw : stored_[worker];
    const double began = CpuSeconds();
    const size_t size = Encode(job, effort, coder, raw, stored);
    const bool all_coded_alone = std::ranges::all_of(
        std::span(rows_).subspan(job.begin, job.end - job.begin),
        [](const ChunkRow& row) { return row.stored_size > 0 && row.codec != kDeltaCodec; });
    if (effort == Effort::kFast && all_coded_alone)
      auto_compression_.Encoded(floats, job.size, size, CpuSeconds() - began);
    core.unlock();

    if (size > 0 && !pool_.cancelled()) Write(job, stored, size);
    pool_.Advance(job.size);
  }
}

Effort Writer::ChooseEffort(bool floats) {
  if (compression_ == Compression::kMax) return Effort::kMax;
  const bool compress = compression_ == Compression::kAuto
                            ? auto_compression_.ShouldCompress(floats)
                            : compression_ == Compression::kFast;
  return compress ? Effort::kFast : Effort::kNone;
}

// Brings the job's chunks that are on a GPU to their places in `raw`.
void Writer::Fetch(const Job& job, MutableBytes raw, cuda::Copier& copier) const {
  for (size_t i = job.begin; i < job.end; ++i) {
    const Region& chunk = chunks_[i];
    if (chunk.device != kHost) copier.ToHost(chunk.device, chunk.address, raw.first(chunk.size));
    raw = raw.subspan(chunk.size);
  }
  copier.Wait();
}

// Fills the job's rows, with offsets into `stored`, and returns the size that its chunks take
// there.
size_t Writer::Encode(const Job& job, Effort effort, ChunkCoder& coder, MutableBytes raw,
                      MutableBytes stored) {
  size_t size = 0;
  for (size_t i = job.begin; i < job.end; ++i) {
    const Region& chunk = chunks_[i];
    const ChunkInfo info =
        EncodeChunk(i, effort, coder, raw.first(chunk.size), stored.subspan(size));
    raw = raw.subspan(chunk.size);
    ChunkRow& row = rows_[i];
    row.raw_size = static_cast<uint32_t>(chunk.size);
    row.raw_hash = info.raw_hash;
    row.flags = info.flags;
    if (info.stored_size == 0) continue;
    row.offset = size;
    row.stored_size = info.stored_size;
    row.stored_sum = info.stored_sum;
    row.codec = info.codec;
    size += info.stored_size;
  }
  return size;
}

// Puts what is to be stored of a chunk at the start of `out`. Its stored size is 0 if nothing is.
ChunkInfo Writer::EncodeChunk(size_t chunk, Effort effort, ChunkCoder& coder, MutableBytes slot,
                              MutableBytes out) const {
  const auto& [address, size, device, element, store, strided] = chunks_[chunk];
  const Prior prior = priors_.empty() ? Prior{} : priors_[chunk];
  const Bytes live = OnHost(chunks_[chunk], slot);
  if (!store) {
    if (!priors_.empty()) return {HashRaw(live)};
    ChunkInfo info = coder.Encode(live, element, Effort::kNone, out);
    info.stored_size = 0;
    return info;
  }
  if (prior.reusable && prior.likely_same && HashRaw(live) == prior.raw_hash) {
    return {prior.raw_hash};
  }
  if (live.data() != slot.data()) std::memcpy(slot.data(), live.data(), size);
  const auto delta = TryDelta(coder, slot, element, prior, out);
  const ChunkInfo info = delta ? *delta : coder.Encode(slot, element, effort, out);
  if (prior.reusable && info.raw_hash == prior.raw_hash) return {prior.raw_hash};
  if (prior.previous != 0) {
    const MutableBytes previous = HostMemory(prior.previous, size);
    Prefault(previous);
    std::memcpy(previous.data(), slot.data(), size);
  }
  if (info.codec == kRawCodec && out.data() != slot.data()) {
    std::memmove(out.data(), slot.data(), size);
  }
  return info;
}

// Stores the job's chunks as they are, straight in the sink's memory if it has any. What is hashed
// is the copy.
bool Writer::CopyToSink(const Job& job, ChunkCoder& coder, MutableBytes raw) {
  const auto place = sink_->AppendInPlace(job.size);
  if (!place) return false;
  for (size_t i = job.begin, at = 0; i < job.end; at += chunks_[i++].size) {
    const Region& chunk = chunks_[i];
    const Bytes live = OnHost(chunk, raw.subspan(at, chunk.size));
    const ChunkInfo info = coder.Copy(live, chunk.element, place->bytes.subspan(at, chunk.size));
    rows_[i] = {place->offset + at, info.stored_size, info.stored_size,
                info.stored_sum,    info.raw_hash,    0,
                kRawCodec,          info.flags,       0};
  }
  return true;
}

void Writer::Write(const Job& job, MutableBytes buffer, size_t size) {
  const double began = CpuSeconds();
  auto_compression_.WriteBegan(AutoCompression::Clock::now());
  const uint64_t offset = sink_->Append(buffer, size);
  auto_compression_.WriteEnded(AutoCompression::Clock::now(), size, CpuSeconds() - began);
  for (size_t i = job.begin; i < job.end; ++i) rows_[i].offset += offset;
  if (auto_compression_.TakeFlush()) {
    const auto start = AutoCompression::Clock::now();
    sink_->Flush();
    auto_compression_.Flushed(Seconds(AutoCompression::Clock::now() - start).count());
  }
}

}  // namespace ckptfast
