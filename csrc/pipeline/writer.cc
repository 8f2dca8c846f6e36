#include "pipeline/writer.h"

#include <algorithm>
#include <cstring>
#include <ctime>
#include <utility>

namespace ckptfast {
namespace {

double CpuSeconds() {
  timespec now{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

bool IsFloat(Element element) { return element >= Element::kFloat8E4M3; }

}  // namespace

Writer::Writer(std::unique_ptr<Sink> sink, Compression compression, Budget budget)
    : sink_(std::move(sink)),
      compression_(compression),
      budget_(budget),
      governor_(budget.cores, sink_->cushion()),
      cores_(budget.cores),
      raw_(Ring::kRaw, budget.workers, budget.job_size),
      stored_(Ring::kStored, budget.workers, budget.job_size + kEncodeSlack) {}

void Writer::Submit(std::span<const Region> regions, const CallerStreams& callers) {
  crew_.RequireIdle();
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
      chunks_.push_back(chunk);
      Job& job = jobs_.back();
      ++job.end;
      job.size += chunk.size;
      if (IsFloat(chunk.element)) job.float_size += chunk.size;
    }
  }
  rows_.assign(chunks_.size(), ChunkRow{});
  if (!callers.empty()) raw_.slab().Pin(callers.begin()->first);
  lanes_.Follow(callers);
  crew_.Start(jobs_.size(), budget_.workers, [this](size_t worker) { Work(worker); });
}

void Writer::SubmitBytes(Bytes bytes, bool last) {
  crew_.RequireIdle();
  literal_.assign(bytes.begin(), bytes.end());
  crew_.Start(1, 1, [this, last](size_t) {
    sink_->AppendExactly(literal_);
    if (last) sink_->Close();
  });
}

void Writer::Work(size_t worker) {
  ChunkCoder coder;
  cuda::Copier copier(lanes_);
  const MutableBytes raw = raw_[worker];
  while (const auto number = crew_.Claim()) {
    const Job& job = jobs_[*number];
    const bool store = chunks_[job.begin].store;
    const bool floats = 2 * job.float_size >= job.size;
    Fetch(job, raw, copier);

    std::unique_lock core(cores_);
    if (crew_.cancelled()) return;
    const Effort effort = store ? ChooseEffort(floats) : Effort::kNone;
    const MutableBytes stored = effort == Effort::kNone ? raw : stored_[worker];
    const double began = CpuSeconds();
    const size_t size = Encode(job, effort, coder, raw, stored);
    if (effort == Effort::kFast) governor_.Encoded(floats, job.size, size, CpuSeconds() - began);
    core.unlock();

    if (store && !crew_.cancelled()) Write(job, stored, size);
    crew_.Advance(job.size);
  }
}

Effort Writer::ChooseEffort(bool floats) {
  if (compression_ == Compression::kMax) return Effort::kMax;
  const bool compress = compression_ == Compression::kAuto ? governor_.ShouldCompress(floats)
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
    MutableBytes bytes = raw.first(chunk.size);
    raw = raw.subspan(chunk.size);
    if (chunk.device == kHost) {
      const MutableBytes live = HostMemory(chunk.address, chunk.size);
      if (chunk.store) {
        std::memcpy(bytes.data(), live.data(), live.size());
      } else {
        bytes = live;
      }
    }
    const MutableBytes out = stored.subspan(size);
    const ChunkInfo info = coder.Encode(bytes, chunk.element, effort, out);
    if (effort != Effort::kNone && info.codec == kRawCodec) {
      std::memcpy(out.data(), bytes.data(), bytes.size());
    }
    ChunkRow& row = rows_[i];
    row.raw_size = static_cast<uint32_t>(chunk.size);
    row.raw_hash = info.raw_hash;
    row.flags = info.flags;
    if (!chunk.store) continue;
    row.offset = size;
    row.stored_size = info.stored_size;
    row.stored_sum = info.stored_sum;
    row.codec = info.codec;
    size += info.stored_size;
  }
  return size;
}

void Writer::Write(const Job& job, MutableBytes buffer, size_t size) {
  const double began = CpuSeconds();
  governor_.WriteBegan(Governor::Clock::now());
  const uint64_t offset = sink_->Append(buffer, size);
  governor_.WriteEnded(Governor::Clock::now(), size, CpuSeconds() - began);
  for (size_t i = job.begin; i < job.end; ++i) rows_[i].offset += offset;
  if (governor_.TakeFlush()) {
    const auto start = Governor::Clock::now();
    sink_->Flush();
    governor_.Flushed(Seconds(Governor::Clock::now() - start).count());
  }
}

}  // namespace ckptfast
