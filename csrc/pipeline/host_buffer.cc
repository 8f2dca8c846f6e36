#include "pipeline/host_buffer.h"

#include <array>
#include <atomic>
#include <tuple>
#include <utility>

namespace ckptfast {
namespace {

// Exchanged atomically: a lock could be held by another thread at a fork. Never freed.
std::array<std::atomic<HostBuffer*>, 2> cache;

}  // namespace

HostBuffer::~HostBuffer() {
  if (inherited()) std::ignore = pin_.release();  // A forked child must not call the driver.
}

void HostBuffer::Pin(int device) {
  if (!std::exchange(pin_tried_, true)) pin_ = cuda::PinMemory(bytes(), device);
}

WorkerBuffers::WorkerBuffers(Use use, size_t slots, size_t slot_size)
    : use_(use),
      slot_size_(RoundUp(slot_size, kBlockSize)),
      buffer_(cache.at(use).exchange(nullptr)) {
  const size_t size = slots * slot_size_;
  if (!buffer_ || buffer_->inherited() || buffer_->bytes().size() < size) {
    buffer_.reset();
    buffer_ = std::make_unique<HostBuffer>(size);
  }
}

WorkerBuffers::~WorkerBuffers() { buffer_.reset(cache[use_].exchange(buffer_.release())); }

}  // namespace ckptfast
