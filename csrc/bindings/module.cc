// The entry point of ckptfast._native. python/ckptfast/_native.pyi describes it for Python.
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <system_error>

#include "bindings/bindings.h"
#include "bindings/callbacks.h"
#include "device/driver.h"
#include "io/mapping.h"
#include "pipeline/records.h"

PYBIND11_MODULE(_native, module) {
  namespace py = pybind11;
  using namespace ckptfast;

  py::register_local_exception<cuda::DeviceError>(module, "DeviceError");
  py::register_local_exception<bindings::CallbackError>(module, "CallbackError");
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature.
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      py::set_error(PyExc_OSError, py::make_tuple(error.code().value(), error.what()));
    }
  });

  bindings::BindTransfers(module);
  bindings::BindTiming(module);
  // Python ignores what its own exit handlers raise, and has no way to set the status from one.
  module.def("fail_at_exit", [] {
    Py_AtExit([] {
      static_cast<void>(std::fflush(nullptr));
      std::_Exit(1);
    });
  });
  module.def("kernel_name", &KernelName);
  module.def("advise_huge_pages",
             [](uint64_t address, size_t size) { AdviseHugePages(HostMemory(address, size)); });
}
