#include <pybind11/stl.h>
#include <unistd.h>

#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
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

// Owns a transfer for Python, and a reference to every Python object whose memory or function its
// workers may use. Destroying a transfer joins its workers, so it is leaked instead, with those
// references, where that could hang: in a forked child, which has no workers, and while a worker is
// stuck. Every method is called with the GIL.
template <typename Transfer>
class Owner {
 public:
  // `file` is referenced until the transfer is closed.
  template <typename... Arguments>
  explicit Owner(py::object file, Arguments&&... arguments)
      : file_(std::move(file)),
        transfer_(std::make_unique<Transfer>(std::forward<Arguments>(arguments)...)) {}
  ~Owner() {
    if (Stop(0)) return;
    std::ignore = transfer_.release();
    file_.release();
    buffers_.release();
  }
  Owner(const Owner&) = delete;
  Owner& operator=(const Owner&) = delete;

  // The transfer, for a round that uses the memory of `buffers`.
  Transfer& Using(py::object buffers) {
    (*this)->pool().RequireIdle();
    buffers_ = std::move(buffers);
    return *operator->();
  }

  bool Wait(double seconds) {
    {
      const GilReleased released;
      if (!(*this)->pool().Wait(Seconds(seconds))) return false;
    }
    // A snapshot's copies from GPUs outlast the round that queues them.
    if constexpr (!std::is_same_v<Transfer, Snapshot>) buffers_ = py::object();
    return true;
  }

  bool Close(double seconds) {
    {
      const GilReleased released;
      if (!Stop(seconds)) return false;
    }
    file_ = buffers_ = py::object();
    return true;
  }

  Transfer* operator->() const {
    if (!transfer_ || ::getpid() != process_) throw std::logic_error("the transfer is closed");
    return transfer_.get();
  }

 private:
  bool Stop(double seconds) {
    if (transfer_ && ::getpid() == process_ && transfer_->pool().Stop(Seconds(seconds))) {
      transfer_.reset();
    }
    return !transfer_;
  }

  py::object file_;
  py::object buffers_;
  std::unique_ptr<Transfer> transfer_;
  const pid_t process_ = ::getpid();
};

template <typename Transfer>
py::class_<Owner<Transfer>> BindTransfer(py::module_& module, const char* name) {
  using Self = Owner<Transfer>;
  return py::class_<Self>(module, name)
      .def("wait", &Self::Wait)
      .def("close", &Self::Close)
      .def("progress", [](Self& self) { return self->pool().progress(); });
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
        return std::make_unique<Self>(file, MakeSink(file, mode, expected_size), compression,
                                      budget);
      }))
      .def(
          "submit",
          [](Self& self, const py::object& owners, const py::buffer& regions,
             const CallerStreams& callers, const py::buffer& priors) {
            const auto view = View<Region>(regions);
            const auto earlier = View<Prior>(priors);
            Writer& writer = self.Using(owners);
            const GilReleased released;
            writer.Submit(view, callers, earlier);
          },
          py::arg(), py::arg(), py::arg(), py::arg() = py::bytes())
      .def("set_header",
           [](Self& self, const py::buffer& bytes) { self->SetHeader(View<std::byte>(bytes)); })
      .def("submit_last",
           [](Self& self, const py::buffer& bytes) { self->SubmitLast(View<std::byte>(bytes)); })
      .def("rows",
           [](Self& self) {
             const auto rows = self->rows();
             return py::bytes(reinterpret_cast<const char*>(rows.data()), rows.size_bytes());
           })
      .def("set_cores", [](Self& self, size_t cores) { self->SetCores(cores); })
      .def("position", [](Self& self) { return self->position(); })
      .def("pin_refused", [](Self& self) { return self->pin_refused(); });
}

void BindReader(py::module_& module) {
  using Self = Owner<Reader>;
  using File = std::tuple<py::object, std::optional<py::buffer>, py::buffer>;
  module.attr("OVERFLOW") = kOverflow;
  BindTransfer<Reader>(module, "Reader")
      .def(py::init([](Budget budget, size_t gap, bool sums) {
             return std::make_unique<Self>(py::none(), budget, gap, sums);
           }),
           py::arg(), py::arg(), py::arg() = false)
      .def(
          "submit",
          [](Self& self, const py::object& owners, const std::vector<File>& files, IoMode mode,
             const CallerStreams& callers, const std::vector<py::buffer>& recipes,
             const py::buffer& patches, const py::buffer& conversions) {
            std::vector<FileReads> reads;
            reads.reserve(files.size());
            for (const auto& [file, rows, targets] : files) {
              const auto table = rows ? View<ChunkRow>(*rows) : std::span<const ChunkRow>();
              reads.push_back({MakeSource(file, mode), table, View<Target>(targets), {}, !rows});
            }
            for (size_t i = 0; i < recipes.size(); ++i)
              reads.at(i).recipes = View<Recipe>(recipes[i]);
            const auto view = View<ChunkRow>(patches);
            const auto converted = View<Conversion>(conversions);
            Reader& reader = self.Using(py::make_tuple(owners, files));
            const GilReleased released;
            reader.Submit(std::move(reads), callers, view, converted);
          },
          py::arg(), py::arg(), py::arg(), py::arg(), py::arg() = py::list(),
          py::arg() = py::bytes(), py::arg() = py::bytes())
      .def("crcs", [](Self& self, size_t file) { return self->Crcs(file); })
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
  py::class_<HostBuffer>(module, "Arena", py::buffer_protocol())
      .def(py::init<size_t>())
      .def_buffer([](HostBuffer& self) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(self.bytes().data()),
                               static_cast<ssize_t>(self.bytes().size()));
      })
      .def("pin", &PinArena, WithoutGil())
      .def("pin_end", &HostBuffer::pin_end)
      .def("pin_refused", &HostBuffer::pin_refused);

  module.def("sample", [](const py::buffer& regions) {
    std::vector<uint64_t> samples;
    for (const Region& region : View<Region>(regions)) {
      samples.push_back(Sample(HostMemory(region.address, region.size)));
    }
    return py::bytes(reinterpret_cast<const char*>(samples.data()),
                     std::span(samples).size_bytes());
  });

  using Self = Owner<Snapshot>;
  BindTransfer<Snapshot>(module, "Snapshot")
      .def(py::init([](const py::object& arena, size_t threads) {
        return std::make_unique<Self>(arena, arena.cast<HostBuffer&>(), threads);
      }))
      .def("submit",
           [](Self& self, const py::object& owners, const py::buffer& regions,
              const py::buffer& offsets, const CallerStreams& callers) {
             self.Using(owners).Submit(View<Region>(regions), View<uint64_t>(offsets), callers);
           })
      .def("fence", [](Self& self, const CallerStreams& callers) { self->Fence(callers); })
      .def("wait_for_copies", [](Self& self, size_t end) { self->WaitForCopies(end); });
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
