#include "pipeline/host_buffer.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <tuple>

namespace ckptfast {
namespace {

// Exchanged atomically: a lock could be held by another thread at a fork. Never freed.
std::array<std::atomic<HostBuffer*>, 2> cache;

}  // namespace

HostBuffer::~HostBuffer() {
  if (!inherited()) return;
  // A forked child must not call the driver.
  for (auto& [end, pin] : pieces_) std::ignore = pin.release();
}

void HostBuffer::Pin(int device, size_t end) {
  end = std::min(end, bytes().size());
  if (end <= pin_end()) return;
  pieces_.emplace(end, cuda::PinMemory(bytes().first(end).subspan(pin_end()), device));
}

size_t HostBuffer::PieceEnd(size_t offset) const {
  const auto piece = pieces_.upper_bound(offset);
  return piece == pieces_.end() ? bytes().size() : piece->first;
}

bool HostBuffer::pin_refused() const {
  return std::ranges::any_of(pieces_, [](const auto& piece) { return !piece.second; });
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
