#include "device/copy_streams.h"

#include <exception>
#include <string>
#include <utility>

namespace ckptfast::cuda {
namespace {

template <typename Call>
void Quietly(const Call& call) noexcept {
  try {
    call();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): destructors cannot report.
  }
}

// With blocking sync, a thread that waits sleeps instead of spinning on a core.
Event CreateEvent(const ContextScope& driver, int device) {
  CUevent_st* event = nullptr;
  Check(driver->create_event(&event, kEventBlockingSync | kEventDisableTiming),
        "creating an event");
  return {event, {device}};
}

// Each stream is used in its own context: an event must share that of the stream that records it.
void Order(int device, CUstream_st* first, CUstream_st* second) {
  CUctx_st* const waiting = ContextOf(device, second);
  const ContextScope driver(ContextOf(device, first));
  const Event event = CreateEvent(driver, device);
  Check(driver->record_event(event.get(), first), "recording an event");
  Check(ContextScope(waiting)->stream_wait(second, event.get(), 0), "ordering two streams");
}

CUstream_st* AsStream(uintptr_t handle) { return reinterpret_cast<CUstream_st*>(handle); }

}  // namespace

void Release::operator()(CUstream_st* stream) const {
  Quietly([&] { ContextScope(device)->destroy_stream(stream); });
}

void Release::operator()(CUevent_st* event) const {
  Quietly([&] { ContextScope(device)->destroy_event(event); });
}

void Release::operator()(std::byte* pinned) const {
  Quietly([&] { ContextScope(device)->unregister_host(pinned); });
}

Pin PinMemory(MutableBytes memory, int device) {
  const Status status =
      ContextScope(device)->register_host(memory.data(), memory.size(), kHostRegisterPortable);
  return {status == 0 ? memory.data() : nullptr, {device}};
}

void CopyStreams::WaitForCallers(const CallerStreams& callers) {
  for (const auto& [device, caller] : callers) {
    if (!streams_.contains(device)) {
      CUstream_st* stream = nullptr;
      Check(ContextScope(device)->create_stream(&stream, kStreamNonBlocking), "creating a stream");
      streams_.emplace(device, Stream(stream, {device}));
    }
    Order(device, AsStream(caller), streams_.at(device).get());
  }
}

void CopyStreams::MakeCallersWait(const CallerStreams& callers) const {
  for (const auto& [device, caller] : callers) {
    Order(device, streams_.at(device).get(), AsStream(caller));
  }
}

Copier::~Copier() {
  Quietly([this] { Wait(); });
}

CUstream_st* Copier::Enter(int device) {
  const auto stream = copy_streams_.streams_.find(device);
  if (stream == copy_streams_.streams_.end()) {
    throw DeviceError("no stream was given for device " + std::to_string(device));
  }
  Marker& marker = markers_[device];
  if (!marker.event) marker.event = CreateEvent(ContextScope(device), device);
  marker.pending = true;
  marker.recorded = false;
  return stream->second.get();
}

void Copier::ToHost(int device, uint64_t from, MutableBytes to) {
  CUstream_st* stream = Enter(device);
  Check(ContextScope(device)->copy_to_host(to.data(), from, to.size(), stream),
        "copying from the GPU");
}

void Copier::ToDevice(int device, Bytes from, uint64_t to) {
  CUstream_st* stream = Enter(device);
  Check(ContextScope(device)->copy_to_device(to, from.data(), from.size(), stream),
        "copying to the GPU");
}

Status Copier::Record(int device, Marker& marker) const {
  if (marker.recorded) return 0;
  const Status status = ContextScope(device)->record_event(marker.event.get(),
                                                           copy_streams_.streams_.at(device).get());
  marker.recorded = status == 0;
  return status;
}

void Copier::Mark() {
  for (auto& [device, marker] : markers_) Check(Record(device, marker), "recording an event");
}

void Copier::Wait() {
  Status failure = 0;  // One device's failure must not leave another's copies running.
  for (auto& [device, marker] : markers_) {
    if (!std::exchange(marker.pending, false)) continue;
    Status status = Record(device, marker);
    if (status == 0) status = ContextScope(device)->await_event(marker.event.get());
    if (status != 0) failure = status;
  }
  Check(failure, "waiting for a copy");
}

}  // namespace ckptfast::cuda
