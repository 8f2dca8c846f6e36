// Decides, under compression="auto", whether compressing saves time.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <mutex>

namespace ckptfast {

// Compares two estimates of the time that a raw byte takes: encoded and then written, or written as
// it is. Either is bound by the cores or by the sink, whichever is slower. Floats and other data
// are judged apart, since their codecs differ tenfold in speed. Thread-safe.
class AutoCompression {
 public:
  using Clock = std::chrono::steady_clock;

  // It compresses until the sink has taken `cache_size` bytes and shown its real speed.
  AutoCompression(size_t cores, uint64_t cache_size);

  bool ShouldCompress(bool floats);

  // Only while no other thread uses it.
  void SetCores(size_t cores) { cores_ = static_cast<double>(cores); }

  // A disk's own cache can make it look fast until the final fsync. So before it first
  // backs off, it has one caller flush the sink, and counts that time against every byte from then
  // on.
  bool TakeFlush();
  void Flushed(double seconds);

  void Encoded(bool floats, size_t raw_size, size_t stored_size, double cpu_seconds);
  void WriteBegan(Clock::time_point now);
  void WriteEnded(Clock::time_point now, size_t size, double cpu_seconds);

 private:
  // Sums that fade, so that recent jobs count most.
  struct Codec {
    double raw = 0;
    double stored = 0;
    double cpu = 0;
    unsigned skipped = 0;
  };

  void Tick(Clock::time_point now);

  std::mutex mutex_;
  double cores_;
  const uint64_t cache_size_;
  std::array<Codec, 2> codecs_;
  uint64_t total_written_ = 0;
  double written_ = 0;
  double write_cpu_ = 0;
  double write_busy_ = 0;  // Time during which at least one write was under way.
  size_t writers_ = 0;
  enum class Flush : uint8_t { kNotNeeded, kWanted, kTaken, kDone } flush_ = Flush::kNotNeeded;
  double flushed_bytes_ = 0;
  double flush_time_ = 0;  // For each byte.
  Clock::time_point last_tick_;
};

}  // namespace ckptfast
