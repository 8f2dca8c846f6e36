// The driver's API. cuda.h gives each definition its versioned name, and checks its prototype.
#include <dlfcn.h>
#include <execinfo.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <span>
#include <utility>

#include "device/fake_state.h"

using fake::Call;
using fake::current;
using fake::Resolve;
using fake::state;
using fake::Violation;

namespace {

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool SameFile(void* code, void* other) {
  Dl_info first{}, second{};
  return ::dladdr(code, &first) && ::dladdr(other, &second) && first.dli_fbase == second.dli_fbase;
}

// Notes the place in the engine that waits, and says whether its wait is to be dropped.
bool IsDropped() {
  std::array<void*, 32> stack{};
  const std::span frames(stack.data(), ::backtrace(stack.data(), stack.size()));
  // The driver's frames come first, and the interpreter's last.
  auto frame = std::ranges::find_if(frames, [&](void* f) { return !SameFile(f, stack[0]); });
  const auto first = frame;
  uint64_t site = 1;
  for (; frame != frames.end() && SameFile(*frame, *first); ++frame) {
    site = site * 1000003 + reinterpret_cast<uintptr_t>(*frame);
  }
  if (state.wait_sites.insert(site).second && site == state.dropped_site) {
    std::fprintf(stderr, "fake driver: dropped the wait %lu at\n", site);
    ::backtrace_symbols_fd(&*first, static_cast<int>(frame - first), STDERR_FILENO);
  }
  return site == state.dropped_site;
}

CUresult Copy(CUcontext context, CUstream stream, uint64_t address, void* host, size_t size,
              bool to_host) {
  const auto memory = fake::Find(address).second;
  if (!memory || memory->device < 0) return Violation("not device memory");
  if (stream == nullptr) return Violation("a copy on the default stream");
  std::vector<fake::Access> accesses{{address, size, !to_host}};
  const auto start = reinterpret_cast<uintptr_t>(host);
  const auto next = state.memory.lower_bound(start);
  const bool pageable =
      !fake::Find(start).second && (next == state.memory.end() || next->first >= start + size);
  if (!pageable) accesses.push_back({start, size, to_host});

  void* bytes = fake::Bytes(address, size);
  const CUresult result = fake::Enqueue(context, stream, accesses, [=] {
    if (!state.broken) std::memcpy(to_host ? host : bytes, to_host ? bytes : host, size);
    --state.counters.pending_copies;
  });
  if (result != CUDA_SUCCESS) return result;
  ++state.counters.pending_copies;
  (to_host ? state.counters.to_host_bytes : state.counters.to_device_bytes) += size;
  if (pageable) {
    ++state.counters.pageable_copies;
    state.counters.pageable_bytes += size;
    fake::Block(fake::Now(stream), state.stalls);
  }
  return CUDA_SUCCESS;
}

bool Exceeds(int64_t size, int64_t limit) { return limit >= 0 && size > limit; }

}  // namespace

CUresult fake::Call(const char* name, const std::function<CUresult(CUcontext)>& body) {
  const std::scoped_lock lock(state.mutex);
  if (current.empty()) return Violation("no context is current");
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return Violation("could break a capture");
  if (state.failing == name && state.successes_left-- <= 0) {
    state.broken = state.sticky;
    return CUDA_ERROR_LAUNCH_FAILED;
  }
  if (!state.broken) return body(current.back());
  // A real process would have to end. This one goes on to other tests, so it keeps count.
  if (std::strcmp(name, "destroy") == 0 || std::strcmp(name, "unregister") == 0) {
    body(current.back());
  }
  return CUDA_ERROR_LAUNCH_FAILED;
}

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED" : nullptr;
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal < fake::kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &state.contexts.at(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  current.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = current.at(current.size() - 1);
  current.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return Call("device", [&](CUcontext context) {
    *device = context->device;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  if (stream == nullptr && current.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  const std::scoped_lock lock(state.mutex);
  if (stream != nullptr && state.hide_stream_contexts) return CUDA_ERROR_NOT_SUPPORTED;
  *context = stream != nullptr ? stream->context : current.back();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* host, size_t size, unsigned flags) {
  return Call("register", [&](CUcontext) {
    if (flags != CU_MEMHOSTREGISTER_PORTABLE) return Violation("pinned for one context only");
    const auto start = reinterpret_cast<uintptr_t>(host);
    const auto next = state.memory.lower_bound(start);
    if (size == 0) return Violation("pins nothing");
    if (fake::Find(start).second || (next != state.memory.end() && next->first < start + size)) {
      return Violation("pinned twice");
    }
    fake::Counters& counters = state.counters;
    if (state.refuse_after-- == 0 || Exceeds(size, state.pin_at_once) ||
        Exceeds(counters.pinned_bytes + size, state.pin_in_all)) {
      ++counters.refusals;
      return CUDA_ERROR_OUT_OF_MEMORY;
    }
    state.memory[start] =
        std::make_shared<fake::Memory>(fake::Memory{size, static_cast<std::byte*>(host)});
    ++counters.registrations;
    counters.registered_bytes += size;
    counters.pinned_bytes += size;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostUnregister(void* host) {
  return Call("unregister", [&](CUcontext) {
    const auto [start, memory] = fake::Find(reinterpret_cast<uintptr_t>(host));
    if (!memory || memory->bytes != host) return Violation("never pinned");
    if (!memory->pending.empty() && !state.broken) {
      Violation("unpinned while a copy is pending");
      fake::Clock copies;  // They run now, since their memory may be gone later.
      for (const auto& copy : memory->pending) copies[copy.queue] = copy.queue->End();
      fake::Run(copies);
    }
    state.counters.pinned_bytes -= memory->size;
    state.memory.erase(start);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return Call("copy",
              [&](CUcontext context) { return Copy(context, stream, from, to, size, true); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return Call("copy", [&](CUcontext context) {
    return Copy(context, stream, to, const_cast<void*>(from), size, false);
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return Call("create", [&](CUcontext context) {
    if (flags != CU_STREAM_NON_BLOCKING) return Violation("a stream that blocks the default one");
    *stream = new CUstream_st{context};
    ++state.counters.live_handles;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return Call("destroy", [&](CUcontext) {
    delete stream;
    --state.counters.live_handles;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return Call("order", [&](CUcontext context) {
    if (!IsDropped()) fake::Await(Resolve(context, stream), event->recorded);
    return CUDA_SUCCESS;
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return Call("create", [&](CUcontext context) {
    if (flags != (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)) return Violation("would spin");
    *event = new CUevent_st{context};
    ++state.counters.live_handles;
    return CUDA_SUCCESS;
  });
}

CUresult cuEventDestroy(CUevent event) {
  return Call("destroy", [&](CUcontext) {
    delete event;
    --state.counters.live_handles;
    return CUDA_SUCCESS;
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return Call("record", [&](CUcontext context) {
    stream = Resolve(context, stream);
    if (stream->context != event->context) return Violation("an event from another context");
    event->recorded = fake::Now(stream);
    event->stall = state.stalls;
    event->queried = false;
    return CUDA_SUCCESS;
  });
}

// The first answer is always that it is not ready.
CUresult cuEventQuery(CUevent event) {
  return Call("query", [&](CUcontext) {
    if (IsDropped()) return CUDA_SUCCESS;
    if (!std::exchange(event->queried, true) || fake::IsStalled(event->stall)) {
      return CUDA_ERROR_NOT_READY;
    }
    fake::Run(event->recorded);
    return CUDA_SUCCESS;
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return Call("await", [&](CUcontext) {
    if (!IsDropped()) fake::Block(event->recorded, event->stall);
    return CUDA_SUCCESS;
  });
}
