#include "device/hasher.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>

namespace ckptfast::cuda {
namespace {

constexpr unsigned kThreads = 256;  // As in the kernel.
static_assert(sizeof(DeviceChunk) == sizeof(Hash128));

// Freeing pinned memory waits for the whole GPU, so it is kept for the next launch.
struct SpareRecords {
  std::mutex mutex;
  std::multimap<size_t, void*> by_size;
};

SpareRecords& Spare() {
  static auto* const spare = new SpareRecords;  // A thread may use it during the exit.
  return *spare;
}

size_t RoomFor(size_t count) {
  return std::bit_ceil(std::max<size_t>(count, 4096)) * sizeof(Hash128);
}

// Every GPU sees this memory at the host's address.
void* TakeRecords(int device, size_t count) {
  {
    const std::scoped_lock lock(Spare().mutex);
    if (const auto found = Spare().by_size.extract(RoomFor(count))) return found.mapped();
  }
  void* records = nullptr;
  Check(ContextScope(device)->allocate_host(&records, RoomFor(count),
                                            kHostAllocPortable | kHostAllocDeviceMap),
        "allocating pinned memory");
  return records;
}

}  // namespace

int ComputeCapability(int device) {
  int major = 0;
  int minor = 0;
  const int handle = DeviceHandle(device);
  Check(GetDriver().device_attribute(&major, kComputeCapabilityMajor, handle), "querying the GPU");
  Check(GetDriver().device_attribute(&minor, kComputeCapabilityMinor, handle), "querying the GPU");
  return 10 * major + minor;
}

HashKernel::HashKernel(int device, const std::string& image) : device_(device) {
  const ContextScope driver(device);
  if (driver->load_library == nullptr || driver->library_kernel == nullptr) {
    throw DeviceError("the driver is older than CUDA 12");
  }
  CUlib_st* library = nullptr;
  Check(driver->load_library(&library, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "loading the kernel");
  Check(driver->library_kernel(&kernel_, library, "HashChunks"), "finding the kernel");
}

Hasher::~Hasher() {
  if (records_ == nullptr || running_) return;
  const std::scoped_lock lock(Spare().mutex);
  Spare().by_size.emplace(RoomFor(count_), records_);
}

void Hasher::Launch(std::span<const DeviceChunk> chunks, uintptr_t stream) {
  if (records_ != nullptr) throw std::logic_error("the kernel has been launched already");
  if (chunks.empty()) return;
  count_ = chunks.size();
  records_ = TakeRecords(kernel_.device_, count_);
  std::memcpy(records_, chunks.data(), chunks.size_bytes());

  auto* const handle = reinterpret_cast<CUstream_st*>(stream);
  const ContextScope driver(ContextOf(kernel_.device_, handle));
  CUevent_st* event = nullptr;
  Check(driver->create_event(&event, kEventBlockingSync | kEventDisableTiming),
        "creating an event");
  Event ended(event, {kernel_.device_});
  std::array<void*, 1> arguments = {static_cast<void*>(&records_)};
  Check(driver->launch(reinterpret_cast<CUfunc_st*>(kernel_.kernel_), static_cast<unsigned>(count_),
                       1, 1, kThreads, 1, 1, 0, handle, arguments.data(), nullptr),
        "launching the kernel");
  running_ = true;  // For good, unless an event can show its end.
  Check(driver->record_event(event, handle), "recording an event");
  ended_ = std::move(ended);
}

// It polls, since a wait in the driver could not be timed out or interrupted.
bool Hasher::Wait(std::chrono::duration<double> longest) {
  using std::chrono::microseconds, std::chrono::steady_clock;
  const auto began = steady_clock::now();
  for (microseconds pause(10); running_; pause = std::min(2 * pause, microseconds(250))) {
    if (!ended_) return false;
    status_ = ContextScope(kernel_.device_)->query_event(ended_.get());
    running_ = status_ == kNotReady;
    if (!running_) break;
    if (steady_clock::now() - began >= longest) return false;
    std::this_thread::sleep_for(pause);
  }
  Check(status_, "hashing on the GPU");
  return true;
}

std::span<const Hash128> Hasher::hashes() const {
  if (running_ || status_ != 0) throw std::logic_error("the kernel has given no hashes");
  return {static_cast<const Hash128*>(records_), count_};
}

}  // namespace ckptfast::cuda
