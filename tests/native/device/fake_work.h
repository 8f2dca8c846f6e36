// How a call of the test-only driver queues work. It is for the driver's own files.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <functional>
#include <vector>

#include "device/fake_driver.h"

namespace fake {

// Runs a call that needs a context, which is passed to it, under the driver's lock. `name` is the
// one that Fail takes. The other functions here are only for `body` and for queued work.
CUresult Call(const char* name, const std::function<CUresult(CUcontext)>& body);

// Counts a broken rule, and returns an error.
CUresult Violation(const char* rule);

// Queues the engine's `work`, which touches `accesses` of device memory or of pinned memory.
CUresult Enqueue(CUcontext context, CUstream stream, const std::vector<Access>& accesses,
                 std::function<void()> work);

// Where the bytes of device memory or of pinned memory lie. Null if the range is neither.
std::byte* Bytes(uint64_t address, size_t size);

// New pinned memory, which holds junk.
std::byte* PinnedBytes(size_t size);

}  // namespace fake
