// The engine's CUDA path, against the test-only driver.
#include "device/fake_driver.h"
#include "pipeline/increments.h"
#include "pipeline/snapshot.h"
#include "pipeline/support.h"

namespace ckptfast::test {
namespace {

constexpr size_t kSize = 7 * kChunkSize + 10;
constexpr std::byte kNew{7};

Region OnDevice(int device, const Buffer& content) {
  return {fake::Allocate(device, content), content.size(), device, Element::kBFloat16, true};
}

void CheckTidy() {
  fake::Fail(nullptr);
  const fake::Counters counters = fake::Count();
  CHECK(counters.violations == 0 && counters.pending_copies == 0 && counters.live_handles == 0);
}

TEST(SavesFromSeveralDevicesAndTheHostThroughPinnedMemory) {
  const std::vector<Buffer> data{Weights(kSize, 1), Weights(100, 2), Weights(kSize, 3),
                                 Weights(64, 4)};
  const auto pageable = fake::Count().pageable_copies;
  for (const Compression compression : {Compression::kNone, Compression::kFast}) {
    const Saved saved =
        Save({OnDevice(1, data[0]), RegionOf(data[1]), OnDevice(0, data[2]), OnDevice(1, data[3])},
             compression, {{0, 0}, {1, 0}});
    CHECK(LoadBytes(saved, kSize, 0) == data[0] && LoadBytes(saved, 100, 8) == data[1]);
    CHECK(LoadBytes(saved, kSize, 9) == data[2] && LoadBytes(saved, 64, 17) == data[3]);
  }
  CHECK(fake::Count().pageable_copies == pageable);
  CheckTidy();
}

TEST(AMappedFileIsFilledThroughPinnedMemoryAfterTheCallersStream) {
  const Buffer host = Weights(kSize, 2);
  const Region region = OnDevice(1, Weights(kSize, 1));
  const uintptr_t stream = fake::NewStream(1);
  const auto pageable = fake::Count().pageable_copies;
  fake::Fill(1, stream, region.address, kNew);
  const Saved saved =
      SaveMapped({region, RegionOf(host)}, Compression::kNone, 2 * kSize, {{1, stream}});
  CHECK(LoadBytes(saved, kSize) == Buffer(kSize, kNew) && LoadBytes(saved, kSize, 8) == host);
  CHECK(fake::Count().pageable_copies == pageable);
  CheckTidy();
}

TEST(ChunksOnADeviceAreSkippedCodedAsDeltasAndPatched) {
  Step step;
  step.SaveAgain(OnDevice(1, step.after), Compression::kNone, {{1, 0}});
  CHECK(step.StoredOnlyTheChange());
  for (const bool from_file : {true, false}) {
    const Region target = OnDevice(0, from_file ? Buffer(kChunkSize) : Step::Second(step.before));
    CHECK(step.Patch(target.address, 0, from_file, {{0, 0}}).empty());
    CHECK(fake::Peek(target.address) == Step::Second(step.after));
  }
  CheckTidy();
}

TEST(ASaveWaitsForTheCallersStream) {
  for (const uintptr_t stream : {uintptr_t{0}, fake::NewStream(1)}) {
    const Region region = OnDevice(1, Weights(kSize, 1));
    fake::Fill(1, stream, region.address, kNew);
    CHECK(LoadBytes(Save({region}, Compression::kFast, {{1, stream}}), kSize) ==
          Buffer(kSize, kNew));
  }
  CheckTidy();
}

TEST(ALoadHasEndedOnEveryDeviceWhenItReturns) {
  const Buffer data = Weights(kSize, 1);
  const uint64_t whole = OnDevice(0, Buffer(kSize)).address;
  const uint64_t part = OnDevice(1, Buffer(kChunkSize)).address;
  const std::vector<Target> targets{{whole, kSize, 0, 0, 0}, {part, kChunkSize, 0, 6, 1}};
  const auto pageable = fake::Count().pageable_copies;
  CHECK(Load(Save({RegionOf(data)}), targets, {{0, 0}, {1, 0}}).empty());
  CHECK(fake::Peek(whole) == data);
  CHECK(fake::Peek(part) == Buffer(data.begin() + 6, data.begin() + 6 + kChunkSize));
  CHECK(fake::Count().pageable_copies == pageable);
  CheckTidy();
}

TEST(ARawRangeReachesADeviceThroughPinnedMemory) {
  const Buffer data = Weights(kSize + 3, 1);
  const uint64_t address = OnDevice(1, Buffer(kSize)).address;
  const auto pageable = fake::Count().pageable_copies;
  CHECK(LoadRanges(std::make_unique<MemorySource>(data), {{address, kSize, 3, 0, 1}}, {{1, 0}})
            .empty());
  CHECK(fake::Peek(address) == Buffer(data.begin() + 3, data.end()));
  CHECK(fake::Count().pageable_copies == pageable);
  CheckTidy();
}

TEST(ALoadIsNotOverwrittenByEarlierKernels) {
  const Buffer data = Weights(kSize, 1);
  const uint64_t address = OnDevice(0, Buffer(kSize)).address;
  const uintptr_t stream = fake::NewStream(0);
  fake::Fill(0, stream, address, kNew);
  Load(Save({RegionOf(data)}), {{address, kSize, 0, 0, 0}}, {{0, stream}});
  fake::Synchronize(0, stream);
  CHECK(fake::Peek(address) == data);
  CheckTidy();
}

// Snapshots a tensor between a kernel that must be seen and, if `fenced`, one that must not.
void CheckSnapshot(HostBuffer& arena, bool fenced, uintptr_t stream = fake::NewStream(1)) {
  const Region region = OnDevice(1, Weights(kSize, 1));
  const CallerStreams callers{{1, stream}};
  const uint64_t offset = 64;
  PinArena(arena, 1, 2);
  fake::Fill(1, callers.at(1), region.address, kNew);
  Snapshot snapshot(arena, 2);
  snapshot.Submit({&region, 1}, {&offset, 1}, callers);
  Finish(snapshot.pool());
  // The caller has not waited for the GPU, unless the copy was to pageable memory.
  CHECK(fake::Count().pending_copies == (arena.pin_refused() ? 0 : 1));
  if (fenced) {
    snapshot.Fence(callers);
    fake::Fill(1, callers.at(1), region.address, std::byte{9});
    fake::Synchronize(1, callers.at(1));
  }
  snapshot.WaitForCopies();
  Finish(snapshot.pool());
  CHECK(std::ranges::equal(arena.bytes().subspan(offset, kSize), Buffer(kSize, kNew)));
}

TEST(ASnapshotHoldsTheValuesAsOfItsCall) {
  for (const bool fenced : {false, true}) {
    HostBuffer arena(kSize + 64);
    CheckSnapshot(arena, fenced);
    CHECK(!arena.pin_refused());
  }
  CheckTidy();
}

TEST(ASnapshotIsOrderedWithTheStreamsOfAGreenContext) {
  HostBuffer arena(kSize + 64);
  uintptr_t stream = 0;
  {
    const fake::GreenContext green(1);
    CheckSnapshot(arena, true, 0);
    stream = fake::NewStream(1);
    CheckSnapshot(arena, true, stream);
  }
  CheckSnapshot(arena, true, stream);
  CheckTidy();
}

TEST(UnderAGreenContextEachDeviceIsOrderedWithItsOwnDefaultStream) {
  const fake::GreenContext green(0);
  for (const int device : {0, 1}) {
    const Buffer data = Weights(kSize, 1);
    const Region region = OnDevice(device, data);
    fake::Fill(device, 0, region.address, kNew);
    CHECK(LoadBytes(Save({region}, Compression::kFast, {{device, 0}}), kSize) ==
          Buffer(kSize, kNew));

    fake::Fill(device, 0, region.address, kNew);
    Load(Save({RegionOf(data)}), {{region.address, kSize, 0, 0, device}}, {{device, 0}});
    fake::Synchronize(device, 0);
    CHECK(fake::Peek(region.address) == data);
  }
  CheckTidy();
}

TEST(CopiesGoOnUnpinnedWhenPinningIsRefused) {
  fake::Fail("register");
  HostBuffer arena(kSize + 64);
  CheckSnapshot(arena, true);
  CHECK(arena.pin_refused());
  CheckTidy();
}

TEST(ADriverErrorIsRaisedAndNoCopyOutlivesIt) {
  const Region region = OnDevice(0, Weights(kSize, 1));
  const Saved saved = Save({RegionOf(Weights(kSize, 2))});
  const std::function<void()> save = [&] { Save({region}, Compression::kFast, {{0, 0}}); };
  const std::function<void()> load = [&] {
    Load(saved, {{region.address, kSize, 0, 0, 0}}, {{0, 0}});
  };
  for (const auto& transfer : {save, load}) {
    for (const auto& [call, after] : {std::pair{"copy", 0},
                                      {"copy", 1},
                                      {"copy", 3},
                                      {"create", 0},
                                      {"create", 2},
                                      {"order", 0}}) {
      fake::Fail(call, after);
      CHECK(MessageOf<cuda::DeviceError>(transfer).ends_with("CUDA_ERROR_LAUNCH_FAILED"));
      CheckTidy();
    }
  }
}

// Last, because the copy that it loses stays pending.
TEST(ALoadWhoseLastCopyFailsIsNotASuccess) {
  const uint64_t address = OnDevice(0, Buffer(100)).address;
  const Saved saved = Save({RegionOf(Weights(100, 1))});
  fake::Fail("await");
  CHECK(!MessageOf<cuda::DeviceError>([&] {
           Load(saved, {{address, 100, 0, 0, 0}}, {{0, 0}});
         }).empty());
}

}  // namespace
}  // namespace ckptfast::test
