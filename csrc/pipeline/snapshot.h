// Copies live memory into an arena, so that it can be saved while training goes on.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "device/copy_streams.h"
#include "pipeline/host_buffer.h"
#include "pipeline/records.h"
#include "pipeline/worker_pool.h"

namespace ckptfast {

// One thread at a time drives it: Submit, wait and Fence, and then WaitForCopies and wait, each any
// number of times. The regions and the arena must outlive the last wait. Fence may also be
// concurrent with WaitForCopies and its wait.
class Snapshot {
 public:
  // The copies from GPUs into each range of this size in the arena can be waited for separately.
  static constexpr size_t kRangeSize = 32 << 20;

  Snapshot(HostBuffer& arena, size_t threads) : arena_(arena), threads_(threads) {}

  // Copies each region to its offset in the arena, after the work now on the caller's streams. When
  // the round ends, host memory has been copied, and the copies from GPUs are only queued.
  void Submit(std::span<const Region> regions, std::span<const uint64_t> offsets,
              const CallerStreams& callers);

  // Holds back whatever is put on these streams from now on until the queued copies have ended.
  void Fence(const CallerStreams& callers) const { copy_streams_.MakeCallersWait(callers); }

  // Starts a round that ends when the copies queued for the arena's first `end` bytes have.
  void WaitForCopies(size_t end = SIZE_MAX);

  WorkerPool& pool() { return pool_; }

 private:
  struct Copy {
    Region from;
    MutableBytes to;
  };

  void Work();
  void QueueOnDevices();
  void CopyOnHost(std::span<const Copy> copies);

  HostBuffer& arena_;
  const size_t threads_;
  cuda::CopyStreams copy_streams_;
  std::map<size_t, cuda::Copier> copiers_;  // By the start of the range that each fills.
  std::vector<Copy> device_copies_;
  std::vector<Copy> host_copies_;
  std::vector<size_t> job_ends_;
  WorkerPool pool_;  // Last, so that its workers end before the rest is destroyed.
};

// A hash of a few bytes from each of up to 32 places in `memory`, its two ends among them.
uint64_t Sample(Bytes memory);

// Like HostBuffer::Pin, but first maps the pages from several threads, as the driver would from
// one. The arena's contents are kept.
void PinArena(HostBuffer& arena, int device, size_t threads, size_t end = SIZE_MAX);

}  // namespace ckptfast
