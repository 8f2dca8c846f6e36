// Copies between GPUs and the host, on streams of our own.
#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "codec/chunk.h"
#include "device/driver.h"

namespace ckptfast {

// The device of memory that is on no GPU.
inline constexpr int kHost = -1;

// The caller's current stream on each device that a transfer touches. A handle of 0 is valid.
using CallerStreams = std::map<int, uintptr_t>;

namespace cuda {

// Releases a handle under its device's context. Errors are dropped: the driver may be shut down.
struct Release {
  int device;
  void operator()(CUstream_st* stream) const;
  void operator()(CUevent_st* event) const;
  void operator()(std::byte* pinned) const;
};

using Stream = std::unique_ptr<CUstream_st, Release>;
using Event = std::unique_ptr<CUevent_st, Release>;
using Pin = std::unique_ptr<std::byte, Release>;

// Pins `memory` for every device. Null if the system refuses: copies still work, more slowly.
Pin PinMemory(MutableBytes memory, int device);

// One stream of ours on each device. Its two methods are called on the thread that uses the
// caller's streams, and are not concurrent with a Copier's.
class CopyStreams {
 public:
  // Copies queued from now on wait for all that the caller's streams hold now.
  void WaitForCallers(const CallerStreams& callers);

  // The caller's streams wait for every copy that has been queued so far.
  void MakeCallersWait(const CallerStreams& callers) const;

 private:
  friend class Copier;
  std::map<int, Stream> streams_;
};

// One thread's copies. It waits for them when it is destroyed, so that on an error no copy outlives
// its buffers.
class Copier {
 public:
  explicit Copier(const CopyStreams& copy_streams) : copy_streams_(copy_streams) {}
  ~Copier();
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;

  void ToHost(int device, uint64_t from, MutableBytes to);
  void ToDevice(int device, Bytes from, uint64_t to);

  // Marks the end of its copies, so that Wait does not also wait for those that others queue later.
  void Mark();

  // Blocks until every copy that this object queued has ended.
  void Wait();

 private:
  struct Marker {
    Event event;
    bool pending = false;
    bool recorded = false;
  };

  CUstream_st* Enter(int device);
  Status Record(int device, Marker& marker) const;

  const CopyStreams& copy_streams_;
  std::map<int, Marker> markers_;
};

}  // namespace cuda
}  // namespace ckptfast
