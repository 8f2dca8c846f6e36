// Anonymous memory for buffers.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>

#include "codec/chunk.h"

namespace ckptfast {

// What O_DIRECT asks of addresses, offsets and sizes.
inline constexpr size_t kBlockSize = 4096;
inline constexpr size_t kHugePageSize = size_t{2} << 20;

constexpr uint64_t RoundDown(uint64_t value, uint64_t unit) { return value - value % unit; }
constexpr uint64_t RoundUp(uint64_t value, uint64_t unit) {
  return RoundDown(value + unit - 1, unit);
}

// Allows huge pages under the part of `memory` that can hold them. Fill it only after Prefault.
void AdviseHugePages(MutableBytes memory);

// Maps the pages under `memory` that have never been touched, in few calls instead of a fault for
// each. They are huge only where that is allowed and is the quicker way. The contents are kept.
void Prefault(MutableBytes memory);

// The CPU time that the calling thread has used.
double CpuSeconds();

// Maps the pages under `memory`, which is part of a file on tmpfs, in one call.
void PrefaultShared(MutableBytes memory);

// Aligned to a huge page. A forked child does not inherit it: a fork would otherwise move pages
// from under a transfer by O_DIRECT or by a GPU, and make the parent copy each page that it writes.
class Mapping {
 public:
  explicit Mapping(size_t size);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  [[nodiscard]] MutableBytes bytes() const { return bytes_; }

  // True in a forked child, where the memory does not exist.
  [[nodiscard]] bool inherited() const;

 private:
  MutableBytes reserved_;
  MutableBytes bytes_;
  pid_t owner_;
};

}  // namespace ckptfast
