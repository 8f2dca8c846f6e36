#include "pipeline/auto_compression.h"

#include <algorithm>

namespace ckptfast {
namespace {

constexpr uint64_t kLeastEvidence = 16 << 20;
constexpr double kMemory = 128 << 20;  // Bytes after which a measurement has mostly faded.
constexpr unsigned kProbeEvery = 32;   // Jobs, so that a change in the data is noticed.
constexpr double kTolerance = 1.05;    // At about equal time, the smaller file is better.

double Fade(size_t bytes) { return kMemory / (kMemory + static_cast<double>(bytes)); }

}  // namespace

AutoCompression::AutoCompression(size_t cores, uint64_t cache_size)
    : cores_(static_cast<double>(cores)), cache_size_(std::max(cache_size, kLeastEvidence)) {}

bool AutoCompression::ShouldCompress(bool floats) {
  const std::scoped_lock lock(mutex_);
  Codec& codec = codecs_[floats ? 1 : 0];
  if (total_written_ < cache_size_ || codec.raw == 0) return true;
  const double ratio = codec.stored / codec.raw;
  const double sink_cpu = write_cpu_ / written_;
  const double sink_time = write_busy_ / written_ + flush_time_;
  const double encoded =
      std::max((codec.cpu / codec.raw + ratio * sink_cpu) / cores_, ratio * sink_time);
  const double plain = std::max(sink_cpu / cores_, sink_time);
  if (encoded <= plain * kTolerance) return true;
  if (flush_ == Flush::kNotNeeded) flush_ = Flush::kWanted;
  return flush_ != Flush::kDone || ++codec.skipped % kProbeEvery == 0;
}

bool AutoCompression::TakeFlush() {
  const std::scoped_lock lock(mutex_);
  if (flush_ != Flush::kWanted) return false;
  flush_ = Flush::kTaken;
  flushed_bytes_ = static_cast<double>(total_written_);
  return true;
}

void AutoCompression::Flushed(double seconds) {
  const std::scoped_lock lock(mutex_);
  flush_ = Flush::kDone;
  flush_time_ = seconds / flushed_bytes_;
}

void AutoCompression::Encoded(bool floats, size_t raw_size, size_t stored_size,
                              double cpu_seconds) {
  const std::scoped_lock lock(mutex_);
  Codec& codec = codecs_[floats ? 1 : 0];
  const double fade = Fade(raw_size);
  codec.raw = codec.raw * fade + static_cast<double>(raw_size);
  codec.stored = codec.stored * fade + static_cast<double>(stored_size);
  codec.cpu = codec.cpu * fade + cpu_seconds;
}

void AutoCompression::Tick(Clock::time_point now) {
  if (now <= last_tick_) return;
  if (writers_ > 0) write_busy_ += std::chrono::duration<double>(now - last_tick_).count();
  last_tick_ = now;
}

void AutoCompression::WriteBegan(Clock::time_point now) {
  const std::scoped_lock lock(mutex_);
  Tick(now);
  ++writers_;
}

void AutoCompression::WriteEnded(Clock::time_point now, size_t size, double cpu_seconds) {
  const std::scoped_lock lock(mutex_);
  Tick(now);
  --writers_;
  const double fade = Fade(size);
  total_written_ += size;
  written_ = written_ * fade + static_cast<double>(size);
  write_cpu_ = write_cpu_ * fade + cpu_seconds;
  write_busy_ *= fade;
}

}  // namespace ckptfast
