#include <pybind11/stl.h>
#include <unistd.h>

#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings/bindings.h"
#include "bindings/callbacks.h"
#include "io/file.h"
#include "pipeline/reader.h"
#include "pipeline/snapshot.h"
#include "pipeline/writer.h"

namespace ckptfast::bindings {
namespace {

// Owns a transfer for Python. Destroying one joins its workers, so it is leaked instead where that
// could hang: in a forked child, which has no workers, and while a worker is stuck.
template <typename Transfer>
class Owner {
 public:
  template <typename... Arguments>
  explicit Owner(Arguments&&... arguments)
      : transfer_(std::make_unique<Transfer>(std::forward<Arguments>(arguments)...)) {}
  ~Owner() {
    if (!Close(0)) std::ignore = transfer_.release();
  }
  Owner(const Owner&) = delete;
  Owner& operator=(const Owner&) = delete;

  bool Close(double seconds) {
    if (transfer_ && ::getpid() == process_ && transfer_->crew().Stop(Seconds(seconds))) {
      transfer_.reset();
    }
    return !transfer_;
  }

  Transfer* operator->() const {
    if (!transfer_ || ::getpid() != process_) throw std::logic_error("the transfer is closed");
    return transfer_.get();
  }

 private:
  std::unique_ptr<Transfer> transfer_;
  const pid_t process_ = ::getpid();
};

template <typename Transfer>
py::class_<Owner<Transfer>> BindTransfer(py::module_& module, const char* name) {
  using Self = Owner<Transfer>;
  return py::class_<Self>(module, name)
      .def(
          "wait", [](Self& self, double seconds) { return self->crew().Wait(Seconds(seconds)); },
          WithoutGil())
      .def("close", &Self::Close, WithoutGil())
      .def("progress", [](Self& self) { return self->crew().progress(); });
}

// `file` is a descriptor, a function, or the arguments of OpenMappedSink.
std::unique_ptr<Sink> MakeSink(const py::object& file, IoMode mode, uint64_t expected_size) {
  if (py::isinstance<py::tuple>(file)) {
    const auto [fd, buffer, ready] = file.cast<std::tuple<int, py::buffer, size_t>>();
    const py::buffer_info memory = buffer.request(true);
    return OpenMappedSink(
        fd, {static_cast<std::byte*>(memory.ptr), static_cast<size_t>(memory.size)}, ready);
  }
  if (!py::isinstance<py::int_>(file)) return std::make_unique<CallbackSink>(file);
  const int fd = file.cast<int>();
  const GilReleased released;
  return OpenFileSink(fd, mode, expected_size);
}

std::unique_ptr<Source> MakeSource(const py::object& file, IoMode mode) {
  if (file.is_none()) return nullptr;
  if (!py::isinstance<py::int_>(file)) return std::make_unique<CallbackSource>(file);
  return OpenFileSource(file.cast<int>(), mode);
}

void BindWriter(py::module_& module) {
  using Self = Owner<Writer>;
  BindTransfer<Writer>(module, "Writer")
      .def(py::init([](const py::object& file, IoMode mode, uint64_t expected_size,
                       Compression compression, Budget budget) {
        return std::make_unique<Self>(MakeSink(file, mode, expected_size), compression, budget);
      }))
      .def(
          "submit",
          [](Self& self, const py::buffer& regions, const CallerStreams& callers,
             const py::buffer& priors) {
            const auto view = View<Region>(regions);
            const auto earlier = View<Prior>(priors);
            const GilReleased released;
            self->Submit(view, callers, earlier);
          },
          py::arg(), py::arg(), py::arg() = py::bytes())
      .def("submit_bytes", [](Self& self, const py::buffer& bytes,
                              bool last) { self->SubmitBytes(View<std::byte>(bytes), last); })
      .def("rows",
           [](Self& self) {
             const auto rows = self->rows();
             return py::bytes(reinterpret_cast<const char*>(rows.data()), rows.size_bytes());
           })
      .def("position", [](Self& self) { return self->position(); })
      .def("pin_refused", [](Self& self) { return self->pin_refused(); });
}

void BindReader(py::module_& module) {
  using Self = Owner<Reader>;
  using File = std::tuple<py::object, py::buffer, py::buffer>;
  BindTransfer<Reader>(module, "Reader")
      .def(py::init<Budget, size_t>())
      .def(
          "submit",
          [](Self& self, const std::vector<File>& files, IoMode mode, const CallerStreams& callers,
             const std::vector<py::buffer>& recipes, const py::buffer& patches) {
            std::vector<FileReads> reads;
            reads.reserve(files.size());
            for (const auto& [file, rows, targets] : files) {
              reads.push_back(
                  {MakeSource(file, mode), View<ChunkRow>(rows), View<Target>(targets), {}});
            }
            for (size_t i = 0; i < recipes.size(); ++i)
              reads.at(i).recipes = View<Recipe>(recipes[i]);
            const auto view = View<ChunkRow>(patches);
            const GilReleased released;
            self->Submit(std::move(reads), callers, view);
          },
          py::arg(), py::arg(), py::arg(), py::arg() = py::list(), py::arg() = py::bytes())
      .def("damage",
           [](Self& self) {
             py::list all;
             for (const auto& [file, target, offset, cause] : self->damage()) {
               all.append(py::make_tuple(file, target, offset, cause));
             }
             return all;
           })
      .def("pin_refused", [](Self& self) { return self->pin_refused(); });
}

void BindSnapshot(py::module_& module) {
  py::class_<Slab>(module, "Arena", py::buffer_protocol())
      .def(py::init<size_t>())
      .def_buffer([](Slab& self) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(self.bytes().data()),
                               static_cast<ssize_t>(self.bytes().size()));
      })
      .def("pin", &PinArena, WithoutGil())
      .def("pin_refused", &Slab::pin_refused);

  using Self = Owner<Snapshot>;
  BindTransfer<Snapshot>(module, "Snapshot")
      .def(py::init<Slab&, size_t>(), py::keep_alive<1, 2>())
      .def("submit",
           [](Self& self, const py::buffer& regions, const py::buffer& offsets,
              const CallerStreams& callers) {
             self->Submit(View<Region>(regions), View<uint64_t>(offsets), callers);
           })
      .def("fence", [](Self& self, const CallerStreams& callers) { self->Fence(callers); })
      .def("settle", [](Self& self) { self->Settle(); });
}

}  // namespace

void BindTransfers(py::module_& module) {
  py::enum_<IoMode>(module, "IoMode")
      .value("auto", IoMode::kAuto)
      .value("buffered", IoMode::kBuffered)
      .value("direct", IoMode::kDirect);
  py::enum_<Compression>(module, "Compression")
      .value("auto", Compression::kAuto)
      .value("none", Compression::kNone)
      .value("fast", Compression::kFast)
      .value("max", Compression::kMax);
  py::class_<Budget>(module, "Budget")
      .def(py::init([](size_t cores, size_t workers, size_t job_size) {
        if (cores == 0 || workers == 0 || job_size < kChunkSize) {
          throw std::invalid_argument("the budget is too small");
        }
        return Budget{cores, workers, job_size};
      }));
  BindWriter(module);
  BindReader(module);
  BindSnapshot(module);
}

}  // namespace ckptfast::bindings
