#include "device/driver.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <string>

namespace ckptfast::cuda {
namespace {

template <typename Function>
void Resolve(void* library, const char* symbol, Function& function, bool required) {
  function = reinterpret_cast<Function>(::dlsym(library, symbol));
  if (function == nullptr && required) {
    throw DeviceError(std::string("the CUDA driver lacks ") + symbol);
  }
}

Driver LoadDriver() {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw DeviceError("the CUDA driver, libcuda.so.1, cannot be loaded");
  Driver driver;
  bool required = true;
#define CKPTFAST_RESOLVE(member, symbol, ...) Resolve(library, #symbol, driver.member, required);
  CKPTFAST_CUDA_CALLS(CKPTFAST_RESOLVE)
  required = false;
  CKPTFAST_CUDA_12_CALLS(CKPTFAST_RESOLVE)
#undef CKPTFAST_RESOLVE
  if (const Status status = driver.init(0)) {
    throw DeviceError("the CUDA driver failed to start, with error " + std::to_string(status));
  }
  return driver;
}

// Retained until the process ends, as torch retains it.
CUctx_st* PrimaryContext(int device) {
  static std::array<std::atomic<CUctx_st*>, 128> contexts;
  std::atomic<CUctx_st*>& slot = contexts.at(static_cast<size_t>(device));
  CUctx_st* context = slot;
  if (context == nullptr) {
    Check(GetDriver().retain_context(&context, DeviceHandle(device)), "retaining the context");
    slot = context;
  }
  return context;
}

}  // namespace

const Driver& GetDriver() {
  static const Driver driver = LoadDriver();
  return driver;
}

void Check(Status status, const char* action) {
  if (status == 0) return;
  const char* name = nullptr;
  GetDriver().error_name(status, &name);
  throw DeviceError(std::string(action) + " failed with " +
                    (name != nullptr ? name : "CUDA error " + std::to_string(status)));
}

int DeviceHandle(int device) {
  int handle = 0;
  Check(GetDriver().get_device(&handle, device), "finding the device");
  return handle;
}

CUctx_st* ContextOf(int device, CUstream_st* stream) {
  CUctx_st* context = nullptr;
  const Status status = GetDriver().stream_context(stream, &context);
  // The thread has no context yet, or the driver will not name that of a stream with a handle of
  // its own. The driver may then refuse the primary context, but cannot take it for another stream.
  if (status == kInvalidContext || (status == kNotSupported && stream != nullptr)) {
    return PrimaryContext(device);
  }
  Check(status, "finding the context of a stream");
  int handle = 0;
  Check(ContextScope(context)->context_device(&handle), "finding the device of a context");
  // For handle 0 the driver names the thread's context, which may be on another device.
  return handle == DeviceHandle(device) ? context : PrimaryContext(device);
}

ContextScope::ContextScope(int device) : ContextScope(PrimaryContext(device)) {}

ContextScope::ContextScope(CUctx_st* context) : driver_(GetDriver()) {
  Check(driver_.push_context(context), "setting the context");
  driver_.exchange_capture_mode(&capture_mode_);
}

ContextScope::~ContextScope() {
  driver_.exchange_capture_mode(&capture_mode_);
  CUctx_st* context = nullptr;
  driver_.pop_context(&context);
}

}  // namespace ckptfast::cuda
