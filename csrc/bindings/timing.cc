// Times single stages, for the benchmarks.
#include <pybind11/stl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <optional>
#include <tuple>
#include <vector>

#include "bindings/bindings.h"
#include "pipeline/writer.h"

namespace ckptfast::bindings {
namespace {

using Clock = std::chrono::steady_clock;

class NullSink final : public Sink {
 public:
  uint64_t Append(MutableBytes /*buffer*/, size_t size) override { return size_.fetch_add(size); }
  void AppendExactly(Bytes bytes) override { size_ += bytes.size(); }
  [[nodiscard]] uint64_t position() const override { return size_; }

 private:
  std::atomic<uint64_t> size_ = 0;
};

// Stored size, and seconds to encode and to decode, chunk by chunk on this thread.
std::tuple<size_t, double, double> TimeCodec(uint64_t address, size_t size, uint8_t element,
                                             uint8_t effort) {
  thread_local ChunkCoder coder;
  thread_local std::vector<std::byte> encoded(kChunkSize + kEncodeSlack);
  thread_local std::vector<std::byte> decoded(kChunkSize);
  size_t stored_size = 0;
  Seconds encoding{};
  Seconds decoding{};
  for (size_t done = 0; done < size; done += kChunkSize) {
    const Bytes raw = HostMemory(address + done, std::min(kChunkSize, size - done));
    const MutableBytes out = std::span(decoded).first(raw.size());
    const auto began = Clock::now();
    const ChunkInfo info = coder.Encode(raw, Element{element}, Effort{effort}, encoded);
    const auto between = Clock::now();
    const Bytes stored = info.codec == kRawCodec ? raw : Bytes(encoded).first(info.stored_size);
    const DecodeStatus status = coder.Decode(info, stored, out);
    decoding += Clock::now() - between;
    encoding += between - began;
    stored_size += info.stored_size;
    if (status != DecodeStatus::kOk || !std::ranges::equal(raw, out)) {
      throw std::logic_error("a chunk did not survive its round trip");
    }
  }
  return {stored_size, encoding.count(), decoding.count()};
}

Seconds ThreadTime() { return Seconds(CpuSeconds()); }

// Codes each version of a tensor against the one before, chunk by chunk on this thread. Gives the
// size of the deltas, and CPU seconds to encode them and to apply them in a row and check the raw
// hash. Gives nothing if the encoder turns a chunk down.
std::optional<std::tuple<size_t, double, double>> TimeDeltas(const std::vector<uint64_t>& versions,
                                                             size_t size, uint8_t element) {
  thread_local ChunkCoder coder;
  thread_local std::vector<std::byte> encoded(kChunkSize + kEncodeSlack);
  thread_local std::vector<std::byte> decoded(kChunkSize);
  size_t stored_size = 0;
  Seconds encoding{};
  Seconds decoding{};
  for (size_t done = 0; done < size; done += kChunkSize) {
    const auto chunk = [&](size_t version) {
      return HostMemory(versions.at(version) + done, std::min(kChunkSize, size - done));
    };
    const MutableBytes out = std::span(decoded).first(chunk(0).size());
    std::vector<std::pair<ChunkInfo, std::vector<std::byte>>> deltas;
    for (size_t i = 1; i < versions.size(); ++i) {
      const Seconds began = ThreadTime();
      const auto info =
          coder.EncodeDelta(chunk(i), chunk(i - 1), Element{element}, out.size(), encoded);
      encoding += ThreadTime() - began;
      if (!info) return std::nullopt;
      deltas.emplace_back(*info, std::vector(encoded.begin(), encoded.begin() + info->stored_size));
      stored_size += info->stored_size;
    }
    std::ranges::copy(chunk(0), out.begin());
    const Seconds began = ThreadTime();
    bool valid = !deltas.empty();
    for (const auto& [info, stored] : deltas) {
      valid = valid && coder.ApplyDelta(info, stored, out) == DecodeStatus::kOk;
    }
    valid = valid && HashRaw(out) == deltas.back().first.raw_hash;
    decoding += ThreadTime() - began;
    if (!valid || !std::ranges::equal(chunk(versions.size() - 1), out)) {
      throw std::logic_error("a chunk did not survive its deltas");
    }
  }
  return std::tuple(stored_size, encoding.count(), decoding.count());
}

// Seconds for the whole pipeline to save host memory into a sink that drops it.
double TimeNullSave(uint64_t address, size_t size, uint8_t element, uint8_t effort,
                    size_t threads) {
  const Compression compression = Effort{effort} == Effort::kNone   ? Compression::kNone
                                  : Effort{effort} == Effort::kFast ? Compression::kFast
                                                                    : Compression::kMax;
  const Region region{address, size, kHost, Element{element}, true};
  const auto began = Clock::now();
  Writer writer(std::make_unique<NullSink>(), compression, {threads, threads, 2 * kChunkSize});
  writer.Submit({&region, 1}, {});
  while (!writer.pool().Wait(Seconds(1))) {
  }
  return Seconds(Clock::now() - began).count();
}

}  // namespace

void BindTiming(py::module_& module) {
  module.def("time_codec", &TimeCodec, WithoutGil());
  module.def("time_deltas", &TimeDeltas, WithoutGil());
  module.def("time_null_save", &TimeNullSave, WithoutGil());
}

}  // namespace ckptfast::bindings
