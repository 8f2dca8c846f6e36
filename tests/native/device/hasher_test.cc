// The hash kernel's source and its launches, against the test-only driver.
#include "device/hasher.h"

#include <optional>
#include <random>

#include "device/fake_driver.h"
#include "pipeline/support.h"

namespace ckptfast::test {
namespace {

using cuda::DeviceChunk;
using cuda::Hasher;

constexpr Seconds kLong(60);

cuda::HashKernel Kernel(int device) { return {device, "\177ELF"}; }

Buffer Noise(size_t size) {
  std::mt19937 random(size);
  Buffer data(size);
  for (std::byte& byte : data) byte = static_cast<std::byte>(random());
  return data;
}

template <typename Call>
bool Fails(const Call& call) {
  try {
    call();
  } catch (const cuda::DeviceError&) {
    return true;
  }
  return false;
}

TEST(TheKernelAgreesWithXxhashAtEverySizeAndAlignment) {
  const Buffer data = Noise(kChunkSize + 16);
  const uint64_t address = fake::Allocate(0, data);
  std::vector<DeviceChunk> chunks;
  for (uint64_t size = 0; size <= 2200; ++size) {
    for (uint64_t i = 0; i < (size <= 260 ? 4 : 1); ++i) {
      chunks.push_back({address + (size / 3 + i) % 16, size});
    }
  }
  for (const uint64_t edge : {1 << 10, 31 << 10, 32 << 10, 33 << 10, 64 << 10, 96 << 10}) {
    for (const uint64_t size : {edge - 64, edge - 1, edge, edge + 1, edge + 64, edge + 65}) {
      for (const uint64_t offset : {0, 0, 1, 2, 4, 8, 15})
        chunks.push_back({address + offset, size});
    }
  }
  for (const uint64_t offset : {0, 3, 6, 12}) chunks.push_back({address + offset, kChunkSize});

  Hasher hasher(Kernel(0));
  hasher.Launch(chunks, 0);
  CHECK(hasher.Wait(kLong) && hasher.hashes().size() == chunks.size());
  for (size_t i = 0; i < chunks.size(); ++i) {
    const auto [from, size] = chunks[i];
    CHECK(hasher.hashes()[i] == HashRaw(std::span(data).subspan(from - address, size)));
  }
  CHECK(fake::Count().violations == 0);
}

TEST(AHashIsOfItsPlaceInTheCallersStreamOnAnyDeviceAndContext) {
  for (const int device : {0, 1}) {
    for (const bool is_green : {false, true}) {
      std::optional<fake::GreenContext> green;
      if (is_green) green.emplace(device);
      for (const uintptr_t stream : {uintptr_t{0}, fake::NewStream(device)}) {
        const DeviceChunk chunk{fake::Allocate(device, Noise(5000)), 5000};
        Hasher first(Kernel(device));
        Hasher second(Kernel(device));
        fake::Fill(device, stream, chunk.address, std::byte{1});
        first.Launch({&chunk, 1}, stream);
        fake::Fill(device, stream, chunk.address, std::byte{2});
        second.Launch({&chunk, 1}, stream);
        fake::Fill(device, stream, chunk.address, std::byte{3});
        CHECK(second.Wait(kLong) && second.hashes()[0] == HashRaw(Buffer(5000, std::byte{2})));
        CHECK(first.Wait(kLong) && first.hashes()[0] == HashRaw(Buffer(5000, std::byte{1})));
      }
    }
  }
  CHECK(fake::Count().violations == 0 && fake::Count().live_handles == 0);
}

TEST(AWaitForABusyGpuEndsOnTime) {
  const DeviceChunk chunk{fake::Allocate(0, Noise(100)), 100};
  Hasher hasher(Kernel(0));
  fake::Stall(60);
  hasher.Launch({&chunk, 1}, 0);
  CHECK(!hasher.Wait(Seconds(0.001)) && hasher.running());
  fake::Synchronize(0, 0);
  CHECK(hasher.Wait(kLong) && !hasher.running());
}

TEST(AFailureSaysWhetherTheKernelMayBeRunning) {
  const DeviceChunk chunk{fake::Allocate(0, Noise(100)), 100};
  for (const std::string call : {"launch", "record", "query"}) {
    Hasher hasher(Kernel(0));
    fake::Fail(call.c_str(), 0, call == "query");
    CHECK(Fails([&] {
      hasher.Launch({&chunk, 1}, 0);
      hasher.Wait(kLong);
    }));
    CHECK(hasher.running() == (call == "record"));
    fake::Fail(nullptr);
    fake::Synchronize(0, 0);
  }
  CHECK(fake::Count().violations == 0);
}

}  // namespace
}  // namespace ckptfast::test
