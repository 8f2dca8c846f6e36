#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "io/descriptor.h"
#include "io/file.h"
#include "io/mapping.h"

namespace ckptfast {
namespace {

// Reads until `wanted` bytes are in `buffer` or the file ends. Returns the count, or -1 and errno.
ssize_t ReadAtLeast(int fd, MutableBytes buffer, size_t wanted, uint64_t offset) {
  size_t done = 0;
  while (done < wanted) {
    const ssize_t count =
        ::pread(fd, buffer.data() + done, buffer.size() - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return -1;
    if (count == 0) break;
    done += static_cast<size_t>(count);
  }
  return static_cast<ssize_t>(done);
}

// What mincore says of the page at `offset`, without starting a read. Nothing if the file cannot be
// mapped.
std::optional<bool> IsResident(int fd, uint64_t offset) {
  const auto page = static_cast<uint64_t>(::sysconf(_SC_PAGESIZE));
  void* view =
      ::mmap(nullptr, 1, PROT_READ, MAP_SHARED, fd, static_cast<off_t>(RoundDown(offset, page)));
  if (view == MAP_FAILED) return std::nullopt;
  unsigned char resident = 1;
  ::mincore(view, 1, &resident);
  ::munmap(view, 1);
  return (resident & 1) != 0;
}

// Linux calls every page resident if the caller neither owns the file nor may write to it. A page
// that cannot exist shows this: one further past the end than the largest huge page reaches.
bool CacheIsHidden(int fd) {
  constexpr uint64_t kFar = uint64_t{1} << 30;
  struct stat status{};
  return ::fstat(fd, &status) == 0 &&
         IsResident(fd, static_cast<uint64_t>(status.st_size) + kFar).value_or(false);
}

class FileSource final : public Source {
 public:
  FileSource(int fd, IoMode mode) : file_(Descriptor::Duplicate(fd)), mode_(mode) {}

  Bytes Read(uint64_t offset, size_t size, MutableBytes buffer) override {
    if (WantsDirect(size)) {
      const size_t skip = offset % kBlockSize;
      const ssize_t count =
          ReadAtLeast(direct_.get(), buffer.first(RoundUp(skip + size, kBlockSize)), skip + size,
                      offset - skip);
      if (count >= static_cast<ssize_t>(skip + size)) return buffer.subspan(skip, size);
      mode_ = IoMode::kBuffered;  // If the fault is not with O_DIRECT, the read below meets it too.
    }
    return ReadCached(offset, buffer.first(size));
  }

  bool IsCached(uint64_t offset, size_t size) override {
    if (mode_ == IoMode::kDirect) return false;
    std::call_once(probed_, [this] {
      in_memory_ = InMemory(file_.get());
      cache_hidden_ = !in_memory_ && CacheIsHidden(file_.get());
    });
    return in_memory_ ||
           (!cache_hidden_ && IsResident(file_.get(), offset + size / 2).value_or(true));
  }

  Bytes ReadCached(uint64_t offset, MutableBytes out) override {
    const ssize_t count = ReadAtLeast(file_.get(), out, out.size(), offset);
    if (count < 0) ThrowErrno("read");
    return out.first(static_cast<size_t>(count));
  }

 private:
  static constexpr size_t kSmallRead = 256 << 10;

  bool WantsDirect(size_t size) {
    const IoMode mode = mode_;
    if (mode == IoMode::kBuffered || (mode == IoMode::kAuto && size < kSmallRead)) return false;
    // The flag belongs to the open file, which the caller shares, so the file is opened again.
    std::call_once(opened_, [this] {
      const std::string path = "/proc/self/fd/" + std::to_string(file_.get());
      direct_ = Descriptor(::open(path.c_str(), O_RDONLY | O_DIRECT | O_CLOEXEC));
    });
    return direct_.get() >= 0;
  }

  Descriptor file_;
  Descriptor direct_;
  std::once_flag opened_;
  std::once_flag probed_;  // On a worker, since a dead mount can block fstat.
  bool in_memory_ = false;
  bool cache_hidden_ = false;
  std::atomic<IoMode> mode_;
};

}  // namespace

std::unique_ptr<Source> OpenFileSource(int fd, IoMode mode) {
  return std::make_unique<FileSource>(fd, mode);
}

}  // namespace ckptfast
