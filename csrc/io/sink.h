// Where a save's bytes go.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>

#include "codec/chunk.h"

namespace ckptfast {

class Sink {
 public:
  struct Place {
    uint64_t offset;
    MutableBytes bytes;
  };

  virtual ~Sink() = default;

  // Appends `size` bytes that the caller is to fill in, if the sink has memory for them.
  // Thread-safe.
  virtual std::optional<Place> AppendInPlace(size_t /*size*/) { return std::nullopt; }

  // Appends the first `size` bytes of `buffer` and returns their offset. Thread-safe. The sink may
  // surround them with zeros, so `buffer` is aligned to kBlockSize and has room to be padded to it.
  virtual uint64_t Append(MutableBytes buffer, size_t size) = 0;

  // Appends exactly `bytes`, at position(). Not concurrent with any other call.
  virtual void AppendExactly(Bytes bytes) = 0;

  // Pushes what has been appended through any cache, so that its cost can be timed. Thread-safe.
  virtual void Flush() {}

  // Called once, after the last append.
  virtual void Close() {}

  // How much has been appended. Not concurrent with any other call.
  [[nodiscard]] virtual uint64_t position() const = 0;

  // How many bytes the sink may absorb before its speed shows that of the storage behind it.
  [[nodiscard]] virtual uint64_t cache_size() const { return 0; }
};

// A sink over something that takes its bytes in order, one write at a time.
class SequentialSink : public Sink {
 public:
  uint64_t Append(MutableBytes buffer, size_t size) override {
    const std::scoped_lock lock(mutex_);
    const uint64_t offset = position_;
    AppendExactly(buffer.first(size));
    return offset;
  }

  void AppendExactly(Bytes bytes) final {
    Write(bytes);
    position_ += bytes.size();
  }

  [[nodiscard]] uint64_t position() const final { return position_; }

 protected:
  virtual void Write(Bytes bytes) = 0;

 private:
  std::mutex mutex_;
  uint64_t position_ = 0;
};

}  // namespace ckptfast
