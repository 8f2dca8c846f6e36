// What the files of the extension share.
#pragma once

#include <pybind11/pybind11.h>

#include <span>
#include <stdexcept>

#include "bindings/gil.h"

namespace ckptfast::bindings {

namespace py = pybind11;

using WithoutGil = py::call_guard<GilReleased>;

void BindTransfers(py::module_& module);
void BindHashes(py::module_& module);
void BindTiming(py::module_& module);
void BindSignals(py::module_& module);

// The records in a contiguous one-dimensional buffer. Valid while its owner lives.
template <typename Record>
std::span<const Record> View(const py::buffer& buffer) {
  const py::buffer_info info = buffer.request();
  if (info.size == 0) return {};
  if (info.ndim != 1 || info.itemsize != sizeof(Record) ||
      (info.size > 1 && info.strides[0] != info.itemsize)) {
    throw std::invalid_argument("not a contiguous array of the right records");
  }
  return {static_cast<const Record*>(info.ptr), static_cast<size_t>(info.size)};
}

}  // namespace ckptfast::bindings
