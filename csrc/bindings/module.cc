// The entry point of ckptfast._native. python/ckptfast/_native.pyi describes it for Python.
#include <pybind11/stl.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <system_error>
#include <tuple>
#include <vector>

#include "bindings/bindings.h"
#include "bindings/callbacks.h"
#include "codec/crc32.h"
#include "device/driver.h"
#include "io/mapping.h"
#include "pipeline/mean.h"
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
  bindings::BindHashes(module);
  bindings::BindTiming(module);
  bindings::BindSignals(module);
  // Python ignores what its own exit handlers raise, and has no way to set the status from one.
  module.def("fail_at_exit", [] {
    Py_AtExit([] {
      static_cast<void>(std::fflush(nullptr));
      std::_Exit(1);
    });
  });
  module.def("count_sound", [](const py::buffer& stored, uint64_t offset, const py::buffer& table) {
    const auto bytes = bindings::View<std::byte>(stored);
    const auto rows = bindings::View<ChunkRow>(table);
    const bindings::GilReleased released;
    const auto is_sound = [&](const ChunkRow& row) {
      const uint64_t start = row.offset - offset;
      return start <= bytes.size() && row.stored_size <= bytes.size() - start &&
             SumChunk(row.codec, bytes.subspan(start, row.stored_size)) == row.stored_sum;
    };
    return std::ranges::find_if_not(rows, is_sound) - rows.begin();
  });
  module.def("crc32", [](const py::buffer& buffer, uint32_t crc) {
    const auto bytes = bindings::View<std::byte>(buffer);
    const bindings::GilReleased released;
    return Crc32(bytes, crc);
  });
  module.def("join_crc32", &JoinCrc32);
  using Floats = std::tuple<uint64_t, size_t, uint8_t>;
  module.def(
      "mean",
      [](const std::vector<std::pair<Floats, double>>& weighted, double total, Floats means) {
        std::vector<MeanTerm> terms;
        for (const auto& [floats, weight] : weighted) {
          const auto [address, size, element] = floats;
          terms.push_back({HostMemory(address, size), Element{element}, weight});
        }
        const auto [address, size, element] = means;
        Mean(terms, total, HostMemory(address, size), Element{element});
      },
      bindings::WithoutGil());
  module.def("kernel_name", &KernelName);
  module.def("advise_huge_pages",
             [](uint64_t address, size_t size) { AdviseHugePages(HostMemory(address, size)); });
  module.def(
      "prefault", [](uint64_t address, size_t size) { Prefault(HostMemory(address, size)); },
      bindings::WithoutGil());
}
