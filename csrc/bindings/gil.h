// Taking the GIL on a thread that may outlive the interpreter.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

namespace ckptfast::bindings {

// Before 3.14, Python ends a thread that asks for the GIL during its exit by unwinding the stack.
// That aborts in a destructor, and elsewhere frees Python objects without the GIL. Such a thread is
// parked here instead, as 3.14 does. `call` must throw nothing and own nothing.
template <typename Call>
auto ParkingAtExit(const Call& call) {
  try {
    return call();
  } catch (...) {
    for (;;) ::pause();
  }
}

class GilReleased {
 public:
  GilReleased() : state_(PyEval_SaveThread()) {}
  ~GilReleased() {
    ParkingAtExit([this] { PyEval_RestoreThread(state_); });
  }
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;

 private:
  PyThreadState* state_;
};

}  // namespace ckptfast::bindings
