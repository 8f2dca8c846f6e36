// Host buffers that are kept from one transfer to the next: fresh pages are slow to touch, and
// slower to pin.
#pragma once

#include <cstdint>
#include <memory>

#include "device/lanes.h"
#include "io/mapping.h"

namespace ckptfast {

class Slab {
 public:
  explicit Slab(size_t size) : mapping_(size) {}
  ~Slab();
  Slab(const Slab&) = delete;
  Slab& operator=(const Slab&) = delete;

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

// One slot for each worker of a transfer, borrowed from a cache that keeps one slab of each use.
class Ring {
 public:
  enum Use : uint8_t { kRaw, kStored };

  Ring(Use use, size_t slots, size_t slot_size);
  ~Ring();
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;

  // Aligned to kBlockSize.
  MutableBytes operator[](size_t slot) const {
    return slab_->bytes().subspan(slot * slot_size_, slot_size_);
  }

  [[nodiscard]] Slab& slab() const { return *slab_; }

 private:
  Use use_;
  size_t slot_size_;
  std::unique_ptr<Slab> slab_;
};

}  // namespace ckptfast
