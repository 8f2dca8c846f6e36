#include <unistd.h>

#include <memory>
#include <tuple>
#include <utility>

#include "bindings/bindings.h"
#include "device/hasher.h"

namespace ckptfast::bindings {
namespace {

// Owns a launch for Python, and the objects whose memory it reads. Both are leaked while the kernel
// may be running, and in a forked child, which must not call the driver.
class Launch {
 public:
  Launch(const cuda::HashKernel& kernel, py::object owners)
      : owners_(std::move(owners)), hasher_(std::make_unique<cuda::Hasher>(kernel)) {}
  ~Launch() {
    if (!hasher_ || (::getpid() == process_ && !hasher_->running())) return;
    std::ignore = hasher_.release();
    owners_.release();
  }
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  [[nodiscard]] bool Wait(double seconds) const {
    cuda::Hasher& hasher = this->hasher();
    const GilReleased released;
    return hasher.Wait(std::chrono::duration<double>(seconds));
  }

  bool Close(double seconds) {
    try {
      if (hasher_ && (::getpid() != process_ || !Wait(seconds))) return false;
    } catch (const cuda::DeviceError&) {
      if (hasher_->running()) return false;
    }
    hasher_.reset();
    owners_ = py::object();
    return true;
  }

  [[nodiscard]] cuda::Hasher& hasher() const {
    if (!hasher_ || ::getpid() != process_) throw std::logic_error("the launch is closed");
    return *hasher_;
  }

 private:
  py::object owners_;
  std::unique_ptr<cuda::Hasher> hasher_;
  const pid_t process_ = ::getpid();
};

}  // namespace

void BindHashes(py::module_& module) {
  module.def("compute_capability", &cuda::ComputeCapability);
  py::class_<cuda::HashKernel>(module, "HashKernel")
      .def(py::init([](int device, const std::string& image) {
        const GilReleased released;
        return cuda::HashKernel(device, image);
      }));
  py::class_<Launch>(module, "Hasher")
      .def(py::init<const cuda::HashKernel&, py::object>())
      .def("launch",
           [](Launch& self, const py::buffer& chunks, uintptr_t stream) {
             const auto view = View<cuda::DeviceChunk>(chunks);
             cuda::Hasher& hasher = self.hasher();
             const GilReleased released;
             hasher.Launch(view, stream);
           })
      .def("wait", &Launch::Wait)
      .def("close", &Launch::Close)
      .def("progress", [](Launch&) { return 0; })
      .def("hashes", [](Launch& self) {
        const auto hashes = self.hasher().hashes();
        return py::bytes(reinterpret_cast<const char*>(hashes.data()), hashes.size_bytes());
      });
}

}  // namespace ckptfast::bindings
