// Host buffers that are kept from one transfer to the next: fresh pages are slow to touch, and
// slower to pin.
#pragma once

#include <cstdint>
#include <map>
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

  // Pins, as one piece, the bytes from the end of the last piece up to `end`, which is a multiple
  // of the page size or the buffer's end. A piece that the system refuses is not tried again.
  void Pin(int device, size_t end = SIZE_MAX);

  // Where the piece with the byte at `offset` ends. A copy may not cross that place.
  [[nodiscard]] size_t PieceEnd(size_t offset) const;

  [[nodiscard]] MutableBytes bytes() const { return mapping_.bytes(); }
  [[nodiscard]] size_t pin_end() const { return pieces_.empty() ? 0 : pieces_.rbegin()->first; }
  [[nodiscard]] bool pin_refused() const;
  [[nodiscard]] bool inherited() const { return mapping_.inherited(); }

 private:
  Mapping mapping_;
  std::map<size_t, cuda::Pin> pieces_;  // By their ends. Null for one that was refused.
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
