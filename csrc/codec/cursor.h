// Bounds-checked, little-endian reading and writing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace ckptfast::codec {

// Hands out consecutive pieces of a buffer. Once a piece has not fitted, failed() stays true.
template <typename Byte>
class Cursor {
 public:
  Cursor(Byte* begin, size_t size) : next_(begin), left_(size) {}

  // Returns the next `size` bytes, or null.
  Byte* Take(size_t size) {
    failed_ |= size > left_;
    if (failed_) return nullptr;
    Byte* piece = next_;
    next_ += size;
    left_ -= size;
    return piece;
  }

  // Returns zero on failure.
  template <typename T>
  T Read() {
    T value{};
    Byte* piece = next_;
    Take(sizeof(T));
    if (!failed_) std::memcpy(&value, piece, sizeof(T));
    return value;
  }

  template <typename T>
  void Write(T value) {
    Write(&value, sizeof(T));
  }

  void Write(const void* bytes, size_t size) {
    if (Byte* piece = Take(size)) std::memcpy(piece, bytes, size);
  }

  void Fail() { failed_ = true; }

  Byte* next() const { return next_; }
  size_t left() const { return left_; }
  bool failed() const { return failed_; }
  bool finished() const { return !failed_ && left_ == 0; }

 private:
  Byte* next_;
  size_t left_;
  bool failed_ = false;
};

using Reader = Cursor<const uint8_t>;
using Writer = Cursor<uint8_t>;

}  // namespace ckptfast::codec
