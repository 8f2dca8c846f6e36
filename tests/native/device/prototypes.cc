// Compiles only if the engine's own declarations of the driver API agree with the real cuda.h.
#include <cuda.h>

#include <string_view>
#include <type_traits>

#include "device/driver.h"

namespace {

using namespace ckptfast::cuda;

// The engine spells CUDA's enumerations as int.
template <typename T>
struct Plain {
  static_assert(!std::is_enum_v<T> || sizeof(std::conditional_t<std::is_enum_v<T>, T, int>) == 4);
  using Type = std::conditional_t<std::is_enum_v<T>, int, T>;
};

template <typename T>
  requires std::is_enum_v<T>
struct Plain<T*> {
  using Type = typename Plain<T>::Type*;
};

template <typename Result, typename... Parameters>
struct Plain<Result (*)(Parameters...)> {
  using Type = typename Plain<Result>::Type (*)(typename Plain<Parameters>::Type...);
};

// cuda.h renames a function that has a newer ABI, so a name that it changes is out of date.
#define SPELLING(name) #name
#define COMPARE(member, symbol, ...)                                                       \
  static_assert(std::is_same_v<decltype(Driver::member), Plain<decltype(&symbol)>::Type>); \
  static_assert(std::string_view(#symbol) == SPELLING(symbol));
CKPTFAST_CUDA_CALLS(COMPARE)
CKPTFAST_CUDA_12_CALLS(COMPARE)

static_assert(kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(kEventBlockingSync == CU_EVENT_BLOCKING_SYNC);
static_assert(kEventDisableTiming == CU_EVENT_DISABLE_TIMING);
static_assert(kHostRegisterPortable == CU_MEMHOSTREGISTER_PORTABLE);
static_assert(kHostAllocPortable == CU_MEMHOSTALLOC_PORTABLE);
static_assert(kHostAllocDeviceMap == CU_MEMHOSTALLOC_DEVICEMAP);
static_assert(kComputeCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kComputeCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kNotReady == CUDA_ERROR_NOT_READY);
static_assert(kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kInvalidContext == CUDA_ERROR_INVALID_CONTEXT);
static_assert(kNotSupported == CUDA_ERROR_NOT_SUPPORTED);

}  // namespace
