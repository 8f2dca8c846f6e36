// Owns a file descriptor, and turns errno into exceptions.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace ckptfast {

[[noreturn]] inline void ThrowErrno(const char* call, int code = errno) {
  throw std::system_error(code, std::generic_category(), call);
}

class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) ::close(fd_);
  }

  // A worker that is stuck in the kernel can outlive its caller's descriptor, so it gets its own.
  static Descriptor Duplicate(int fd) {
    const int copy = ::fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) ThrowErrno("dup");
    return Descriptor(copy);
  }

  // Network file systems report failed writes at whichever close comes first.
  void Close() {
    if (::close(std::exchange(fd_, -1)) != 0 && errno != EINTR) ThrowErrno("close");
  }

  [[nodiscard]] int get() const { return fd_; }

 private:
  int fd_;
};

}  // namespace ckptfast
