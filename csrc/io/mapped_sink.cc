#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "io/descriptor.h"
#include "io/file.h"
#include "io/mapping.h"

namespace ckptfast {
namespace {

class MappedSink final : public Sink {
 public:
  MappedSink(int fd, MutableBytes memory, size_t ready)
      : file_(Descriptor::Duplicate(fd)), memory_(memory), ready_(ready) {}

  std::optional<Place> AppendInPlace(size_t size) override {
    uint64_t offset = position_;
    do {
      if (offset + size > memory_.size()) return std::nullopt;
    } while (!position_.compare_exchange_weak(offset, offset + size));
    const MutableBytes bytes = memory_.subspan(offset, size);
    if (size > 0 && offset + size > ready_) {
      Allocate(offset, size);
      PrefaultShared(bytes);
    }
    return Place{offset, bytes};
  }

  uint64_t Append(MutableBytes buffer, size_t size) override { return Put(buffer.first(size)); }
  void AppendExactly(Bytes bytes) override { Put(bytes); }

  void Close() override {
    while (::ftruncate(file_.get(), static_cast<off_t>(position_.load())) != 0) {
      if (errno != EINTR) ThrowErrno("truncate");
    }
    file_.Close();
  }

  [[nodiscard]] uint64_t position() const override { return position_; }

 private:
  uint64_t Put(Bytes bytes) {
    if (const auto place = AppendInPlace(bytes.size())) {
      std::ranges::copy(bytes, place->bytes.begin());
      return place->offset;
    }
    const uint64_t offset = position_.fetch_add(bytes.size());
    WriteOrThrow(file_.get(), bytes, offset);
    return offset;
  }

  // Touching a page for which tmpfs has no room raises SIGBUS. ramfs has no limit, and no
  // fallocate.
  void Allocate(uint64_t offset, size_t size) const {
    while (::fallocate(file_.get(), 0, static_cast<off_t>(offset), static_cast<off_t>(size)) != 0) {
      if (errno == EOPNOTSUPP) return;
      if (errno != EINTR) ThrowErrno("allocate");
    }
  }

  Descriptor file_;
  const MutableBytes memory_;
  const size_t ready_;
  std::atomic<uint64_t> position_ = 0;
};

}  // namespace

std::unique_ptr<Sink> OpenMappedSink(int fd, MutableBytes memory, size_t ready) {
  return std::make_unique<MappedSink>(fd, memory, ready);
}

}  // namespace ckptfast
