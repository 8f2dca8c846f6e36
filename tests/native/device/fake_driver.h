// Controls a test-only libcuda.so.1. It shows that the engine keeps the driver's rules, and says
// nothing about real hardware.
//
// Its device memory faults if the host touches it. Queued work runs on another thread, as late as
// CUDA's rules allow: only once something waits for it. A missing wait so always gives wrong bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#pragma GCC visibility push(default)
namespace fake {

inline constexpr int kDevices = 2;
inline constexpr size_t kQueueDepth = 1024;  // A call that finds its stream this full blocks.

struct Access {
  uint64_t address;
  uint64_t size;
  bool writes;
};

// tests/support/gpu/driver.py repeats this.
struct Counters {
  int64_t violations;  // Calls that broke a rule.
  int64_t pending_copies;
  int64_t live_handles;  // Streams and events made through the driver API.
  int64_t to_host_bytes;
  int64_t to_device_bytes;
  int64_t pageable_copies;
  int64_t pageable_bytes;
  int64_t registrations;
  int64_t registered_bytes;  // All that was ever pinned, which is what takes time.
  int64_t pinned_bytes;      // What is pinned now.
  int64_t refusals;
  int64_t full_queues;  // Calls that blocked since their stream was full.
};

uint64_t Allocate(int device, const std::vector<std::byte>& content);

// What the memory holds now, without running anything.
std::vector<std::byte> Peek(uint64_t address);

// While it lives, this thread works in a second context of the device, as under a green context.
class GreenContext {
 public:
  explicit GreenContext(int device);
  ~GreenContext();
  GreenContext(const GreenContext&) = delete;
  GreenContext& operator=(const GreenContext&) = delete;
};

// Queues a kernel that fills an allocation.
void Fill(int device, uintptr_t stream, uint64_t address, std::byte value);

// Python calls these too.
extern "C" {

// A stream of the caller's. Handle 0, the default stream of a context, exists too. Like torch,
// these functions use the thread's context if it is on `device`, and otherwise the device's primary
// one.
uintptr_t NewStream(int device);
void WaitForStream(int device, uintptr_t stream, uintptr_t other);
bool IsIdle(int device, uintptr_t stream);

// Runs all that the stream holds, and only then ends a Stall.
void Synchronize(int device, uintptr_t stream);

// Runs all work that touches memory, whether or not anything waits for it.
void Settle();

// As if a long kernel ran: for that long, the engine's calls block if they wait for newer work.
void Stall(double seconds);
bool IsStalling();

// Memory of torch's allocator, which `stream` may reuse as soon as it is freed. It holds junk.
uint64_t AllocateOn(int device, uintptr_t stream, size_t size);
std::byte* AllocatePinned(size_t size);
bool IsPinned(uint64_t address);
void Free(uint64_t address);

// The two halves of one of torch's kernels. The first gives the bytes that it would read, and the
// second queues a write of the bytes that it has computed.
void Read(int device, uintptr_t stream, uint64_t address, size_t size, std::byte* into);
void Write(int device, uintptr_t stream, uint64_t address, size_t size, const std::byte* from);

// One of torch's copies that does not block, between a device and pinned memory.
void CopyPinned(int device, uintptr_t stream, uint64_t to, uint64_t from, size_t size);

// Makes the call of that name fail, after it has succeeded `after` more times. nullptr ends that.
// After a sticky error, queued work is lost and every call fails.
void Fail(const char* call, int after = 0, bool sticky = false);

// Refuses to pin more than `at_once` bytes in one call or `in_all` together, and refuses the
// registration that follows `refuse_after` more of them. A negative number means no such refusal.
void LimitPinning(int64_t at_once, int64_t in_all, int64_t refuse_after);

// Makes cuStreamGetCtx answer NOT_SUPPORTED for every stream but a default one.
void HideStreamContexts(bool hide);

// Names each place in the engine that has waited since the last call, by its stack.
size_t TakeWaitSites(uint64_t* sites, size_t most);

// Makes the waits of that place do nothing. 0 ends that.
void DropWaits(uint64_t site);

Counters Count();

}  // extern "C"
}  // namespace fake
#pragma GCC visibility pop
