#include "pipeline/slab.h"

#include <array>
#include <atomic>
#include <tuple>
#include <utility>

namespace ckptfast {
namespace {

// Exchanged atomically: a lock could be held by another thread at a fork. Never freed.
std::array<std::atomic<Slab*>, 2> cache;

}  // namespace

Slab::~Slab() {
  if (inherited()) std::ignore = pin_.release();  // A forked child must not call the driver.
}

void Slab::Pin(int device) {
  if (!std::exchange(pin_tried_, true)) pin_ = cuda::PinMemory(bytes(), device);
}

Ring::Ring(Use use, size_t slots, size_t slot_size)
    : use_(use),
      slot_size_(RoundUp(slot_size, kBlockSize)),
      slab_(cache.at(use).exchange(nullptr)) {
  const size_t size = slots * slot_size_;
  if (!slab_ || slab_->inherited() || slab_->bytes().size() < size) {
    slab_.reset();
    slab_ = std::make_unique<Slab>(size);
  }
}

Ring::~Ring() { slab_.reset(cache[use_].exchange(slab_.release())); }

}  // namespace ckptfast
