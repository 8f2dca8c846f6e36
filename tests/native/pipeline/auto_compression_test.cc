#include "pipeline/auto_compression.h"

#include "check.h"

namespace ckptfast {
namespace {

constexpr size_t kJob = 4 << 20;

// Simulates jobs at the given speeds, in GB/s, and counts those that are compressed.
class Simulation {
 public:
  explicit Simulation(size_t cores, uint64_t cache_size = 0)
      : auto_compression_(cores, cache_size) {}

  int Run(int jobs, double codec, double sink, bool floats = true) {
    int compressed = 0;
    for (int job = 0; job < jobs; ++job) {
      size_t size = kJob;
      if (auto_compression_.ShouldCompress(floats)) {
        ++compressed;
        size = kJob * 2 / 3;
        auto_compression_.Encoded(floats, kJob, size, kJob / (codec * 1e9));
      }
      auto_compression_.WriteBegan(now_);
      now_ += std::chrono::nanoseconds(static_cast<int64_t>(static_cast<double>(size) / sink));
      auto_compression_.WriteEnded(now_, size, 0);
      written_ += static_cast<double>(size);
      if (auto_compression_.TakeFlush()) auto_compression_.Flushed(written_ / (flush_speed * 1e9));
    }
    return compressed;
  }

  double flush_speed = 1000;

 private:
  double written_ = 0;
  AutoCompression auto_compression_;
  AutoCompression::Clock::time_point now_;
};

TEST(CompressesForASlowSink) { CHECK(Simulation(2).Run(500, 4, 0.8) == 500); }

TEST(BacksOffForASinkFasterThanTheCodec) { CHECK(Simulation(2).Run(500, 4, 26) < 30); }

TEST(CompressesForTheSameSinkGivenEnoughCores) { CHECK(Simulation(16).Run(500, 4, 26) == 500); }

TEST(IsNotFooledByACache) { CHECK(Simulation(1, 100 * kJob).Run(100, 4, 26) == 100); }

TEST(IsNotFooledByADiskThatIsSlowOnlyToFlush) {
  Simulation simulation(1);
  simulation.flush_speed = 1;
  CHECK(simulation.Run(500, 4, 26) == 500);
}

TEST(ResumesWhenTheSinkSlowsDown) {
  Simulation simulation(2);
  simulation.Run(500, 4, 26);
  CHECK(simulation.Run(500, 4, 0.8) > 490);
}

TEST(JudgesFloatsApartFromOtherData) {
  Simulation simulation(2);
  CHECK(simulation.Run(500, 0.3, 2, false) < 30);
  CHECK(simulation.Run(500, 4, 2, true) == 500);
}

}  // namespace
}  // namespace ckptfast
