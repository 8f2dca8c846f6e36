// The calls of the test-only driver that load and run the hash kernel. Whatever image it is given,
// it runs the kernel's source on the host, one thread after another.
#include <cstring>
#include <string_view>

#include "device/fake_state.h"

namespace {
namespace kernel {

struct {
  unsigned x;
} blockIdx;
unsigned thread_count;
fake::Access chunk;
const std::byte* chunk_bytes;

// Odd blocks run their threads backwards, so a step whose threads depend on each other fails.
template <typename Step>
void ForEachThread(const Step& step) {
  for (unsigned i = 0; i < thread_count; ++i) step(blockIdx.x % 2 == 0 ? i : thread_count - 1 - i);
}

template <typename Word>
Word Load(uint64_t address) {
  Word word{};
  const uint64_t offset = address - chunk.address;
  if (address % sizeof(Word) != 0 || offset >= chunk.size || chunk.size - offset < sizeof(Word)) {
    fake::Violation("the kernel's load is misaligned, or outside its chunk");
  } else {
    std::memcpy(&word, chunk_bytes + offset, sizeof(Word));
  }
  return word;
}

uint64_t __umul64hi(uint64_t a, uint64_t b) { return static_cast<__uint128_t>(a) * b >> 64; }

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#include "../../../python/ckptfast/pipeline/xxh3.cu"

}  // namespace kernel

using fake::Call;
using fake::state;
using fake::Violation;

int handle;  // Its address stands for the library and the kernel.

}  // namespace

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0;
  return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  return Call("load", [&](CUcontext) {
    *library = reinterpret_cast<CUlibrary>(&handle);
    return std::string_view(static_cast<const char*>(code)).starts_with("\177ELF")
               ? CUDA_SUCCESS
               : CUDA_ERROR_INVALID_IMAGE;
  });
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary, const char* name) {
  *kernel = reinterpret_cast<CUkernel>(&handle);
  return std::string_view(name) == "HashChunks" ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuMemHostAlloc(void** host, size_t size, unsigned flags) {
  return Call("allocate", [&](CUcontext) {
    if (flags != (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)) {
      return Violation("not mapped for every context");
    }
    *host = fake::PinnedBytes(size);
    return CUDA_SUCCESS;
  });
}

// After Fail("hash"), the kernel gives a wrong hash for the last chunk.
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned,
                        CUstream stream, void** arguments, void**) {
  return Call("launch", [&](CUcontext context) {
    auto* const records = *static_cast<kernel::Pair**>(arguments[0]);
    std::vector<fake::Access> accesses = {
        {reinterpret_cast<uint64_t>(records), blocks * sizeof(kernel::Pair), true}};
    if (function != reinterpret_cast<CUfunction>(&handle) || blocks == 0 ||
        threads != kernel::kThreads || grid_y * grid_z * block_y * block_z != 1 ||
        fake::Bytes(accesses[0].address, accesses[0].size) == nullptr) {
      return Violation("not a launch of the hash kernel");
    }
    for (unsigned i = 0; i < blocks; ++i) {
      accesses.push_back({records[i].low, records[i].high, false});
    }
    const bool is_wrong = state.failing == "hash";
    return fake::Enqueue(context, stream, accesses, [=] {
      kernel::thread_count = threads;
      for (unsigned i = 0; i < blocks && !state.broken; ++i) {
        kernel::blockIdx.x = i;
        kernel::chunk = accesses[i + 1];
        kernel::chunk_bytes = fake::Bytes(kernel::chunk.address, kernel::chunk.size);
        if (kernel::chunk_bytes == nullptr) kernel::chunk.size = 0;  // It has been freed.
        kernel::HashChunks(records);
      }
      records[blocks - 1].high += is_wrong;
    });
  });
}

// NVRTC asks the driver for its cache of compiled code, and crashes if this call is missing.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}
