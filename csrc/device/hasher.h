// Runs the kernel of python/ckptfast/pipeline/xxh3.cu, which hashes chunks in GPU memory.
#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <string>

#include "device/copy_streams.h"

namespace ckptfast::cuda {

// Such as 90 for 9.0.
int ComputeCapability(int device);

// The kernel in a cubin or in PTX. It stays loaded, and runs in any context of the device.
class HashKernel {
 public:
  HashKernel(int device, const std::string& image);

 private:
  friend class Hasher;
  int device_;
  CUkern_st* kernel_ = nullptr;
};

struct DeviceChunk {
  uint64_t address;
  uint64_t size;
};

// One launch of the kernel. The caller keeps the chunks' memory alive while it is `running`.
class Hasher {
 public:
  explicit Hasher(const HashKernel& kernel) : kernel_(kernel) {}
  ~Hasher();
  Hasher(const Hasher&) = delete;
  Hasher& operator=(const Hasher&) = delete;

  // Queues the kernel on a stream of this thread's, so it sees what the work before it wrote, and
  // nothing of the work after it.
  void Launch(std::span<const DeviceChunk> chunks, uintptr_t stream);

  // Returns whether the kernel has ended. Any thread may call it, but only one at a time.
  bool Wait(std::chrono::duration<double> longest);

  [[nodiscard]] bool running() const { return running_; }
  [[nodiscard]] std::span<const Hash128> hashes() const;

 private:
  HashKernel kernel_;
  void* records_ = nullptr;  // Pinned, for the kernel to read chunks from and write hashes to.
  size_t count_ = 0;
  Event ended_;
  Status status_ = 0;
  bool running_ = false;
};

}  // namespace ckptfast::cuda
