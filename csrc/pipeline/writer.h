// Streams memory into a sink: copy, hash, encode, write.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "device/copy_streams.h"
#include "io/sink.h"
#include "pipeline/auto_compression.h"
#include "pipeline/host_buffer.h"
#include "pipeline/records.h"
#include "pipeline/worker_pool.h"

namespace ckptfast {

enum class Compression : uint8_t { kAuto, kNone, kFast, kMax };

// Each worker takes a job of a few chunks through every stage, in buffers of its own, so the stages
// overlap with no queue between them. Host memory is copied too, before it is hashed: a tensor that
// another thread changes meanwhile then cannot leave a chunk that fails its checksum.
//
// One thread drives it. Each Submit starts a round that pool().Wait must end before the next.
class Writer {
 public:
  Writer(std::unique_ptr<Sink> sink, Compression compression, Budget budget);

  // Saves `regions`, after the work now on the caller's streams. They must outlive the round.
  // `priors` is empty, or has one for each chunk. With it, the row of a chunk that is not stored
  // has no flags.
  void Submit(std::span<const Region> regions, const CallerStreams& callers,
              std::span<const Prior> priors = {});

  // Gives the bytes that begin the file. They are written by the first worker that stores anything.
  void SetHeader(Bytes header) { literal_.assign(header.begin(), header.end()); }

  // Appends the bytes that end the file, and closes the sink.
  void SubmitLast(Bytes bytes);

  // Changes how many workers compute at once, from the next round on.
  void SetCores(size_t cores);

  WorkerPool& pool() { return pool_; }

  // These three are for use between rounds. There is a row for each chunk of the last Submit.
  [[nodiscard]] std::span<const ChunkRow> rows() const { return rows_; }
  [[nodiscard]] uint64_t position() const { return sink_->position() + literal_.size(); }
  [[nodiscard]] bool pin_refused() const { return raw_.buffer().pin_refused(); }

 private:
  struct Job {
    size_t begin;
    size_t end;
    size_t size;
    size_t float_size;
    bool has_deltas = false;
  };

  void Work(size_t worker);
  void WriteLiteral();
  void Fetch(const Job& job, MutableBytes raw, cuda::Copier& copier) const;
  size_t Encode(const Job& job, Effort effort, ChunkCoder& coder, MutableBytes raw,
                MutableBytes stored);
  ChunkInfo EncodeChunk(size_t chunk, Effort effort, ChunkCoder& coder, MutableBytes slot,
                        MutableBytes out) const;
  bool CopyToSink(const Job& job, ChunkCoder& coder, MutableBytes raw);
  void Write(const Job& job, MutableBytes buffer, size_t size);
  Effort ChooseEffort(bool floats);

  const std::unique_ptr<Sink> sink_;
  const Compression compression_;
  const Budget budget_;
  AutoCompression auto_compression_;
  Cores cores_;
  WorkerBuffers raw_;
  WorkerBuffers stored_;
  cuda::CopyStreams copy_streams_;
  std::vector<Region> chunks_;
  std::vector<Prior> priors_;
  std::vector<ChunkRow> rows_;
  std::vector<Job> jobs_;
  std::mutex literal_mutex_;
  std::vector<std::byte> literal_;  // The header or the manifest, until it is written.
  WorkerPool pool_;                 // Last, so that its workers end before the rest is destroyed.
};

}  // namespace ckptfast
