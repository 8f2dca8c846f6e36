// A sink and a source over Python functions, for file objects and object stores.
//
// They do not own their function, which the transfer's Owner keeps alive, so that destroying them
// needs no GIL. The function reports failure by returning false; it keeps the exception for its own
// thread to raise.
#pragma once

#include <stdexcept>

#include "bindings/bindings.h"
#include "io/sink.h"
#include "io/source.h"

namespace ckptfast::bindings {

class CallbackError : public std::runtime_error {
 public:
  CallbackError() : std::runtime_error("a Python callback failed") {}
};

// Calls function(offset, view), where the view is valid only during the call.
inline void Call(py::handle function, uint64_t offset, Bytes bytes, bool readonly) {
  const auto call = [&] {
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyObject* view = PyMemoryView_FromMemory(
        reinterpret_cast<char*>(const_cast<std::byte*>(bytes.data())),
        static_cast<Py_ssize_t>(bytes.size()), readonly ? PyBUF_READ : PyBUF_WRITE);
    PyObject* result =
        PyObject_CallFunction(function.ptr(), "KN", static_cast<unsigned long long>(offset), view);
    const bool succeeded = result == Py_True;
    if (result == nullptr) PyErr_WriteUnraisable(function.ptr());
    Py_XDECREF(result);
    PyGILState_Release(gil);
    return succeeded;
  };
  if (Py_IsInitialized() == 0 || !ParkingAtExit(call)) throw CallbackError();
}

class CallbackSink final : public SequentialSink {
 public:
  explicit CallbackSink(py::handle write) : write_(write) {}

  // An uploader takes several parts before it makes its caller wait.
  [[nodiscard]] uint64_t cache_size() const override { return uint64_t{512} << 20; }

 private:
  void Write(Bytes bytes) override {
    if (failed_) throw CallbackError();  // Nothing may follow a hole in the stream.
    failed_ = true;
    Call(write_, position(), bytes, true);
    failed_ = false;
  }

  py::handle write_;
  bool failed_ = false;
};

class CallbackSource final : public Source {
 public:
  explicit CallbackSource(py::handle read) : read_(read) {}

  Bytes Read(uint64_t offset, size_t size, MutableBytes buffer) override {
    Call(read_, offset, buffer.first(size), false);
    return buffer.first(size);
  }

 private:
  py::handle read_;
};

}  // namespace ckptfast::bindings
