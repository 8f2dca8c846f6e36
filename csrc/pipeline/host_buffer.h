// Host buffers that are kept from one transfer to the next: fresh pages are slow to touch, and
// slower to pin.
#pragma once

#include <cstdint>
#include <memory>

#include "device/copy_streams.h"
#include "io/mapping.h"

namespace ckptfast {

class HostBuffer {
 public:
  explicit HostBuffer(size_t size) : mapping_(size) {}
  ~HostBuffer();
  HostBuffer(const HostBuffer&) = delete;
  HostBuffer& operator=(const HostBuffer&) = delete;

  // Pins all of it as one range, since a copy may not cross two. Tries only once.
  void Pin(int device);

  [[nodiscard]] MutableBytes bytes() const { return mapping_.bytes(); }
  [[nodiscard]] bool pin_tried() const { return pin_tried_; }
  [[nodiscard]] bool pin_refused() const { return pin_tried_ && !pin_; }
  [[nodiscard]] bool inherited() const { return mapping_.inherited(); }

 private:
  Mapping mapping_;
  cuda::Pin pin_;
  bool pin_tried_ = false;
};

// One slot for each worker of a transfer, taken from a cache that keeps one buffer for each use.
class WorkerBuffers {
 public:
  enum Use : uint8_t { kRaw, kStored };

  WorkerBuffers(Use use, size_t slots, size_t slot_size);
  ~WorkerBuffers();
  WorkerBuffers(const WorkerBuffers&) = delete;
  WorkerBuffers& operator=(const WorkerBuffers&) = delete;

  // Aligned to kBlockSize.
  MutableBytes operator[](size_t slot) const {
    return buffer_->bytes().subspan(slot * slot_size_, slot_size_);
  }

  [[nodiscard]] HostBuffer& buffer() const { return *buffer_; }

 private:
  Use use_;
  size_t slot_size_;
  std::unique_ptr<HostBuffer> buffer_;
};

}  // namespace ckptfast
