#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "io/descriptor.h"
#include "io/file.h"
#include "io/mapping.h"

namespace ckptfast {
namespace {

// Returns 0 or an errno.
int WriteAll(int fd, Bytes bytes, uint64_t offset) {
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(fd, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return count < 0 ? errno : EIO;
    bytes = bytes.subspan(static_cast<size_t>(count));
    offset += static_cast<uint64_t>(count);
  }
  return 0;
}

// Storage that cannot sync is no error here: the commit warns of it.
void FlushOrThrow(int fd) {
  while (::fdatasync(fd) != 0) {
    if (errno == EINVAL || errno == ENOSYS || errno == ENOTSUP) return;
    if (errno != EINTR) ThrowErrno("sync");
  }
}

bool SetDirect(int fd, bool on) {
  const int flags = ::fcntl(fd, F_GETFL);
  return flags >= 0 && ::fcntl(fd, F_SETFL, on ? flags | O_DIRECT : flags & ~O_DIRECT) == 0;
}

// Writes through the page cache, in order, since file systems lock the file for each such write
// anyway. Write-back starts at once and is never far behind, so that the disk works during the save
// and the final fsync has little left to do.
class BufferedSink final : public SequentialSink {
 public:
  BufferedSink(Descriptor file, bool write_back)
      : file_(std::move(file)), write_back_(write_back) {}

  uint64_t Append(MutableBytes buffer, size_t size) override {
    const uint64_t offset = SequentialSink::Append(buffer, size);
    // Whoever completes a step writes it back.
    const uint64_t begin = RoundDown(offset, kStep);
    const uint64_t size_in_steps = RoundDown(offset + size, kStep) - begin;
    if (size_in_steps > 0) {
      WriteBack(begin, size_in_steps, SYNC_FILE_RANGE_WRITE);
      if (begin >= kWindow) WriteBack(begin - kWindow, size_in_steps, SYNC_FILE_RANGE_WAIT_BEFORE);
    }
    return offset;
  }

  void Flush() override { FlushOrThrow(file_.get()); }
  void Close() override { file_.Close(); }

 private:
  static constexpr uint64_t kStep = 4 << 20;
  static constexpr uint64_t kWindow = 64 << 20;

  void Write(Bytes bytes) override { WriteOrThrow(file_.get(), bytes, position()); }

  void WriteBack(uint64_t offset, uint64_t size, unsigned flags) {
    if (!write_back_ || ::sync_file_range(file_.get(), static_cast<off_t>(offset),
                                          static_cast<off_t>(size), flags) == 0) {
      return;
    }
    // An error reported here is one that fsync will not report again.
    if (errno == ENOSYS || errno == EINVAL || errno == EOPNOTSUPP || errno == ESPIPE ||
        errno == EPERM) {
      write_back_ = false;
    } else if (errno != EINTR) {
      ThrowErrno("write-back");
    }
  }

  Descriptor file_;
  std::atomic<bool> write_back_;
};

// Writes whole blocks with O_DIRECT, from all threads at once.
class DirectSink final : public Sink {
 public:
  DirectSink(Descriptor file, uint64_t expected_size)
      : file_(std::move(file)), expected_size_(expected_size) {}

  uint64_t Append(MutableBytes buffer, size_t size) override {
    const MutableBytes padded = buffer.first(RoundUp(size, kBlockSize));
    std::ranges::fill(padded.subspan(size), std::byte{0});
    const uint64_t offset = Reserve(padded.size());
    if (const int error = WriteAll(file_.get(), padded, offset)) {
      // Some mounts accept the flag and reject the write, or leave it unaligned by a short count.
      if (error != EINVAL || !SetDirect(file_.get(), false)) ThrowErrno("write", error);
      WriteOrThrow(file_.get(), padded, offset);
    }
    return offset;
  }

  void AppendExactly(Bytes bytes) override {
    if (!SetDirect(file_.get(), false)) ThrowErrno("fcntl");
    flagged_ = false;
    WriteOrThrow(file_.get(), bytes, position_);
    position_ += bytes.size();
  }

  void Flush() override { FlushOrThrow(file_.get()); }

  void Close() override {
    while (allocated_ > position_ && ::ftruncate(file_.get(), static_cast<off_t>(position_)) != 0) {
      if (errno != EINTR) ThrowErrno("truncate");
    }
    file_.Close();
  }

  [[nodiscard]] uint64_t position() const override { return position_; }

 private:
  static constexpr uint64_t kAllocationStep = 256 << 20;

  // File systems serialise writes that extend a file, so space is allocated ahead of them. That may
  // fail, or take only part, with no harm: the write itself finds out whether the disk is full.
  uint64_t Reserve(size_t size) {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(flagged_, true)) SetDirect(file_.get(), true);
    const uint64_t offset = RoundUp(position_, kBlockSize);
    position_ = offset + size;
    if (position_ > allocated_) {
      const uint64_t end = std::max(position_, std::min(expected_size_, offset + kAllocationStep));
      ::fallocate(file_.get(), 0, static_cast<off_t>(offset), static_cast<off_t>(end - offset));
      allocated_ = end;
    }
    return offset;
  }

  Descriptor file_;
  const uint64_t expected_size_;
  std::mutex mutex_;
  bool flagged_ = false;
  uint64_t position_ = 0;
  uint64_t allocated_ = 0;
};

// Chooses between the two at its first write. That asks the file system, which can hang, and so is
// work for a worker.
class FileSink final : public Sink {
 public:
  FileSink(int fd, IoMode mode, uint64_t expected_size)
      : file_(Descriptor::Duplicate(fd)), mode_(mode), expected_size_(expected_size) {}

  uint64_t Append(MutableBytes buffer, size_t size) override {
    return Chosen().Append(buffer, size);
  }
  void AppendExactly(Bytes bytes) override { Chosen().AppendExactly(bytes); }
  void Flush() override { Chosen().Flush(); }
  void Close() override { Chosen().Close(); }
  [[nodiscard]] uint64_t position() const override { return chosen_ ? chosen_->position() : 0; }
  [[nodiscard]] uint64_t cache_size() const override { return 128 << 20; }

 private:
  Sink& Chosen() {
    std::call_once(once_, [this] {
      const bool in_memory = InMemory(file_.get());
      const bool direct = mode_ == IoMode::kDirect || (mode_ == IoMode::kAuto && !in_memory);
      if (direct && SetDirect(file_.get(), true)) {
        chosen_ = std::make_unique<DirectSink>(std::move(file_), expected_size_);
      } else {
        chosen_ = std::make_unique<BufferedSink>(std::move(file_), !in_memory);
      }
    });
    return *chosen_;
  }

  Descriptor file_;
  const IoMode mode_;
  const uint64_t expected_size_;
  std::once_flag once_;
  std::unique_ptr<Sink> chosen_;
};

}  // namespace

bool InMemory(int fd) {
  struct statfs info{};
  return ::fstatfs(fd, &info) == 0 && (info.f_type == TMPFS_MAGIC || info.f_type == RAMFS_MAGIC);
}

void WriteOrThrow(int fd, Bytes bytes, uint64_t offset) {
  if (const int error = WriteAll(fd, bytes, offset)) ThrowErrno("write", error);
}

std::unique_ptr<Sink> OpenFileSink(int fd, IoMode mode, uint64_t expected_size) {
  return std::make_unique<FileSink>(fd, mode, expected_size);
}

}  // namespace ckptfast
