// The test-only driver must notice each broken rule, and be no kinder than a real one.
#include <vector>

#include "check.h"
#include "device/fake_work.h"

namespace {

constexpr size_t kSize = 4096;
using Bytes = std::vector<std::byte>;

// A stream of the engine's, a pinned buffer and an allocation, in a current context.
struct Rig {
  Rig() {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuThreadExchangeStreamCaptureMode(&mode);
    cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
    cuEventCreate(&event, CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING);
    CHECK(Pin(0, kSize) == CUDA_SUCCESS);
  }
  ~Rig() {
    fake::Fail(nullptr);
    fake::LimitPinning(-1, -1, -1);
    fake::Settle();
    for (std::byte* start : pinned) cuMemHostUnregister(start);
    cuEventDestroy(event);
    cuStreamDestroy(stream);
  }

  CUresult Pin(size_t offset, size_t size) {
    const CUresult result = cuMemHostRegister(&host[offset], size, CU_MEMHOSTREGISTER_PORTABLE);
    if (result == CUDA_SUCCESS) pinned.push_back(&host[offset]);
    return result;
  }
  CUresult Copy(size_t offset) { return cuMemcpyDtoHAsync(&host[offset], address, kSize, stream); }
  CUresult Wait() {
    cuEventRecord(event, stream);
    return cuEventSynchronize(event);
  }
  bool Arrived(size_t offset) const { return host[offset] == std::byte{7}; }
  int64_t Violations() const { return fake::Count().violations - before.violations; }

  fake::GreenContext context{0};
  fake::Counters before = fake::Count();
  CUstream stream = nullptr;
  CUevent event = nullptr;
  Bytes host = Bytes(4 * kSize);
  std::vector<std::byte*> pinned;
  uint64_t address = fake::Allocate(0, Bytes(kSize, std::byte{7}));
};

TEST(APinnedCopyIsLateAndAPageableOneBlocks) {
  Rig rig;
  rig.Copy(0);
  CHECK(!rig.Arrived(0));
  rig.Copy(kSize);
  CHECK(rig.Arrived(0) && rig.Arrived(kSize));
  CHECK(fake::Count().pageable_bytes - rig.before.pageable_bytes == kSize);
  CHECK(fake::Count().to_host_bytes - rig.before.to_host_bytes == 2 * kSize);
}

TEST(AFullStreamBlocks) {
  Rig rig;
  for (size_t n = 0; n < fake::kQueueDepth; ++n) rig.Copy(0);
  CHECK(!rig.Arrived(0));
  rig.Copy(0);
  CHECK(rig.Arrived(0));
}

TEST(PinningIsRefusedAboveItsLimitsAndOnDemand) {
  Rig rig;
  fake::LimitPinning(kSize, 2 * kSize, -1);
  CHECK(rig.Pin(kSize, kSize + 1) == CUDA_ERROR_OUT_OF_MEMORY);
  CHECK(rig.Pin(kSize, kSize) == CUDA_SUCCESS);
  CHECK(rig.Pin(2 * kSize, 1) == CUDA_ERROR_OUT_OF_MEMORY);
  fake::LimitPinning(-1, -1, 0);
  CHECK(rig.Pin(2 * kSize, 1) == CUDA_ERROR_OUT_OF_MEMORY);
  CHECK(rig.Pin(2 * kSize, 1) == CUDA_SUCCESS);
  CHECK(fake::Count().registered_bytes - rig.before.registered_bytes == 2 * kSize + 1);
  CHECK(rig.Violations() == 0);
}

TEST(ACopyMustLieInOneRegistrationOrInNone) {
  Rig rig;
  rig.Pin(2 * kSize, kSize);
  CHECK(rig.Copy(1) != CUDA_SUCCESS && rig.Copy(kSize + 1) != CUDA_SUCCESS);
  CHECK(rig.Pin(kSize, kSize + 1) != CUDA_SUCCESS);
  CHECK(rig.Violations() == 3);
}

TEST(MemoryMustOutliveItsCopies) {
  Rig rig;
  rig.Copy(0);
  fake::Free(rig.address);
  CHECK(rig.Violations() == 1);
  CHECK(rig.Copy(0) != CUDA_SUCCESS);
  rig.pinned.clear();
  cuMemHostUnregister(rig.host.data());
  CHECK(rig.Violations() == 3);
}

TEST(ACopyMustNotOvertakeAKernelThatReadsItsTarget) {
  Rig rig;
  fake::Read(0, 0, rig.address, kSize, &rig.host[kSize]);
  cuMemcpyHtoDAsync(rig.address, rig.host.data(), kSize, rig.stream);
  CHECK(rig.Violations() == 1);
}

TEST(AStickyErrorLosesQueuedWorkAndFailsEveryCall) {
  Rig rig;
  fake::Fail("copy", 1, true);
  CHECK(rig.Copy(0) == CUDA_SUCCESS && rig.Copy(0) == CUDA_ERROR_LAUNCH_FAILED);
  CHECK(rig.Wait() == CUDA_ERROR_LAUNCH_FAILED);
  fake::Fail(nullptr);
  CHECK(rig.Wait() == CUDA_SUCCESS && !rig.Arrived(0));
}

}  // namespace
