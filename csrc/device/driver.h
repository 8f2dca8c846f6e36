// The part of the CUDA driver API that ckptfast uses, loaded at run time so that one build serves
// machines with and without a GPU. A test checks these prototypes against the real cuda.h.
#pragma once

#include <cstddef>
#include <stdexcept>

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUkern_st;
struct CUlib_st;
struct CUstream_st;

namespace ckptfast::cuda {

using Status = int;
using Address = unsigned long long;

inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventBlockingSync = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr unsigned kHostRegisterPortable = 1;
inline constexpr unsigned kHostAllocPortable = 1;
inline constexpr unsigned kHostAllocDeviceMap = 2;
inline constexpr int kComputeCapabilityMajor = 75;
inline constexpr int kComputeCapabilityMinor = 76;
inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr Status kInvalidContext = 201;
inline constexpr Status kNotReady = 600;
inline constexpr Status kNotSupported = 801;

// X(member, symbol, parameter types...). The names without _v2 are an older ABI.
#define CKPTFAST_CUDA_CALLS(X)                                                            \
  X(init, cuInit, unsigned)                                                               \
  X(error_name, cuGetErrorName, Status, const char**)                                     \
  X(get_device, cuDeviceGet, int*, int)                                                   \
  X(retain_context, cuDevicePrimaryCtxRetain, CUctx_st**, int)                            \
  X(push_context, cuCtxPushCurrent_v2, CUctx_st*)                                         \
  X(pop_context, cuCtxPopCurrent_v2, CUctx_st**)                                          \
  X(context_device, cuCtxGetDevice, int*)                                                 \
  X(stream_context, cuStreamGetCtx, CUstream_st*, CUctx_st**)                             \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                       \
  X(register_host, cuMemHostRegister_v2, void*, size_t, unsigned)                         \
  X(unregister_host, cuMemHostUnregister, void*)                                          \
  X(copy_to_host, cuMemcpyDtoHAsync_v2, void*, Address, size_t, CUstream_st*)             \
  X(copy_to_device, cuMemcpyHtoDAsync_v2, Address, const void*, size_t, CUstream_st*)     \
  X(create_stream, cuStreamCreate, CUstream_st**, unsigned)                               \
  X(destroy_stream, cuStreamDestroy_v2, CUstream_st*)                                     \
  X(stream_wait, cuStreamWaitEvent, CUstream_st*, CUevent_st*, unsigned)                  \
  X(create_event, cuEventCreate, CUevent_st**, unsigned)                                  \
  X(destroy_event, cuEventDestroy_v2, CUevent_st*)                                        \
  X(record_event, cuEventRecord, CUevent_st*, CUstream_st*)                               \
  X(await_event, cuEventSynchronize, CUevent_st*)                                         \
  X(query_event, cuEventQuery, CUevent_st*)                                               \
  X(device_attribute, cuDeviceGetAttribute, int*, int, int)                               \
  X(allocate_host, cuMemHostAlloc, void**, size_t, unsigned)                              \
  X(launch, cuLaunchKernel, CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, unsigned, CUstream_st*, void**, void**)

// These are null in a driver older than CUDA 12, which still serves for copies.
#define CKPTFAST_CUDA_12_CALLS(X)                                                           \
  X(load_library, cuLibraryLoadData, CUlib_st**, const void*, int*, void**, unsigned, int*, \
    void**, unsigned)                                                                       \
  X(library_kernel, cuLibraryGetKernel, CUkern_st**, CUlib_st*, const char*)

struct Driver {
#define CKPTFAST_DECLARE(member, symbol, ...) Status (*member)(__VA_ARGS__) = nullptr;
  CKPTFAST_CUDA_CALLS(CKPTFAST_DECLARE)
  CKPTFAST_CUDA_12_CALLS(CKPTFAST_DECLARE)
#undef CKPTFAST_DECLARE
};

class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Loads and initialises the driver on first use. Throws DeviceError if there is none.
const Driver& GetDriver();

// Throws DeviceError unless `status` is success.
void Check(Status status, const char* action);

int DeviceHandle(int device);

// The context of a stream that this thread uses on `device`. That is the device's primary context,
// unless the stream belongs to another, such as a green one. Handle 0 means a different stream in
// each context, so this must be called on the stream's own thread, outside any ContextScope.
CUctx_st* ContextOf(int device, CUstream_st* stream);

// Makes a context current on this thread for a scope: the one given, or a device's primary one.
// It also relaxes the thread's capture mode, or its calls could break another thread's graph
// capture.
class ContextScope {
 public:
  explicit ContextScope(int device);
  explicit ContextScope(CUctx_st* context);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

  const Driver* operator->() const { return &driver_; }

 private:
  const Driver& driver_;
  int capture_mode_ = kCaptureModeRelaxed;
};

}  // namespace ckptfast::cuda
