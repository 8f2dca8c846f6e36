// Copies live memory into an arena, so that it can be saved while training goes on.
#pragma once

#include <span>
#include <vector>

#include "device/lanes.h"
#include "pipeline/crew.h"
#include "pipeline/records.h"
#include "pipeline/slab.h"

namespace ckptfast {

// One thread at a time drives it: Submit, wait, Fence, Settle, wait. The regions and the arena must
// outlive the second wait. Fence may also be concurrent with Settle and that wait.
class Snapshot {
 public:
  Snapshot(Slab& arena, size_t threads) : arena_(arena), threads_(threads) {}

  // Copies each region to its offset in the arena, after the work now on the caller's streams. When
  // the round ends, host memory has been copied, and the copies from GPUs are only queued.
  void Submit(std::span<const Region> regions, std::span<const uint64_t> offsets,
              const CallerStreams& callers);

  // Holds back whatever is put on these streams from now on until the queued copies have ended.
  void Fence(const CallerStreams& callers) const { lanes_.Lead(callers); }

  // Starts a round that ends when the queued copies have.
  void Settle();

  Crew& crew() { return crew_; }

 private:
  struct Copy {
    Region from;
    MutableBytes to;
  };

  void Work();
  void CopyOnHost(std::span<const Copy> copies);

  Slab& arena_;
  const size_t threads_;
  cuda::Lanes lanes_;
  cuda::Copier copier_{lanes_};
  std::vector<Copy> device_copies_;
  std::vector<Copy> host_copies_;
  std::vector<size_t> job_ends_;
  Crew crew_;  // Last, so that its workers end before the rest is destroyed.
};

// A hash of a few bytes from each of up to 32 places in `memory`, its two ends among them.
uint64_t Sample(Bytes memory);

// Like Slab::Pin, but first maps the pages from several threads, as the driver would from one.
// The arena's contents are kept.
void PinArena(Slab& arena, int device, size_t threads);

}  // namespace ckptfast
