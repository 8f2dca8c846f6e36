// Queues and memory, and the controls that tests call.
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <thread>
#include <utility>

#include "device/fake_state.h"

namespace fake {

State& state = *new State;  // The engine may still call while the process exits.
thread_local std::vector<CUcontext> current;

namespace {

using std::chrono::steady_clock;

CUstream Callers(int device, uintptr_t stream) {
  const bool has_one = !current.empty() && current.back()->device == device;
  return Resolve(has_one ? current.back() : &state.contexts.at(device),
                 reinterpret_cast<CUstream>(stream));
}

void RunHere(const Clock& clock) {
  for (const auto& [queue, end] : clock) {
    while (queue->done < end) {
      const std::function<void()> work = std::move(queue->work.front());
      queue->work.pop_front();
      ++queue->done;
      work();
    }
  }
}

void RunAll() {
  Clock all;
  for (const auto& [address, memory] : state.memory) {
    for (const Pending& access : memory->pending) all[access.queue] = access.queue->End();
  }
  Run(all);
}

bool Overlap(const Access& a, const Access& b) {
  return a.address < b.address + b.size && b.address < a.address + a.size;
}

bool Precedes(const Pending& access, CUstream stream) {
  const auto found = stream->queue->awaited.find(access.queue);
  return access.queue == stream->queue ||
         (found != stream->queue->awaited.end() && found->second >= access.end);
}

}  // namespace

CUresult Violation(const char* rule) {
  std::fprintf(stderr, "fake driver: %s\n", rule);
  if (const char* log = std::getenv("CKPTFAST_TEST_VIOLATIONS")) {  // Ranks share it.
    std::ofstream(log, std::ios::app) << rule << '\n';
  }
  ++state.counters.violations;
  return CUDA_ERROR_INVALID_VALUE;
}

CUstream Resolve(CUcontext context, CUstream stream) {
  return stream != nullptr ? stream : &context->default_stream;
}

std::pair<uint64_t, std::shared_ptr<Memory>> Find(uint64_t address) {
  auto found = state.memory.upper_bound(address);
  if (found == state.memory.begin()) return {};
  --found;
  if (address >= found->first + found->second->size) return {};
  return *found;
}

std::byte* Bytes(uint64_t address, size_t size) {
  const auto [base, memory] = Find(address);
  return memory && address + size <= base + memory->size ? memory->bytes + (address - base)
                                                         : nullptr;
}

Clock Now(CUstream stream) {
  Clock& awaited = stream->queue->awaited;
  std::erase_if(awaited, [](const auto& item) { return item.first->done >= item.second; });
  Clock clock = awaited;
  clock[stream->queue] = stream->queue->End();
  return clock;
}

void Await(CUstream stream, const Clock& clock) {
  for (const auto& [queue, end] : clock) {
    if (queue == stream->queue) continue;
    size_t& awaited = stream->queue->awaited[queue];
    awaited = std::max(awaited, end);
  }
  stream->queue->work.emplace_back([clock] { RunHere(clock); });
}

void Push(CUstream stream, const std::vector<Access>& accesses, bool by_engine,
          std::function<void()> work) {
  std::vector<std::pair<std::shared_ptr<Memory>, std::list<Pending>::iterator>> notes;
  for (const Access& access : accesses) {
    if (const auto memory = Find(access.address).second) {
      memory->pending.push_front({access, stream->queue, stream->queue->End() + 1, by_engine});
      notes.emplace_back(memory, memory->pending.begin());
    }
  }
  stream->queue->work.emplace_back([notes, work = std::move(work)] {
    work();
    for (const auto& [memory, note] : notes) memory->pending.erase(note);
  });
}

void Run(const Clock& clock) {
  std::thread([&] { RunHere(clock); }).join();
}

bool IsStalled(int stall) {
  return stall == state.stalls && steady_clock::now() < state.stalled_until;
}

void Block(Clock clock, int stall) {
  while (IsStalled(stall)) {
    state.stall_ended.wait_until(state.mutex, steady_clock::time_point(state.stalled_until));
  }
  Run(clock);
}

CUresult Enqueue(CUcontext context, CUstream stream, const std::vector<Access>& accesses,
                 std::function<void()> work) {
  stream = Resolve(context, stream);
  if (stream->context != context) return Violation("a stream of another context");
  while (stream->queue->work.size() >= kQueueDepth) {
    ++state.counters.full_queues;
    Block({{stream->queue, stream->queue->done + kQueueDepth / 8}}, state.stalls);
  }
  for (const Access& access : accesses) {
    if (access.size == 0) continue;
    const auto memory = Find(access.address).second;
    if (!memory || memory->freed) return Violation("not device memory, or freed");
    if (Bytes(access.address, access.size) == nullptr) {
      return Violation("crosses an allocation or a registration");
    }
    if (memory->device >= 0 && memory->device != context->device) {
      return Violation("memory of another device");
    }
    // Such a kernel has computed its result already, so no wrong value would show the race.
    const auto races = [&](const Pending& other) {
      return !other.by_engine && !other.writes && Overlap(access, other) &&
             !Precedes(other, stream);
    };
    if (access.writes && std::ranges::any_of(memory->pending, races)) {
      Violation("overwrites what a kernel has yet to read");
    }
  }
  Push(stream, accesses, true, std::move(work));
  return CUDA_SUCCESS;
}

uint64_t AllocateOn(int device, uintptr_t stream, size_t size) {
  const std::scoped_lock lock(state.mutex);
  // It is never unmapped, so no address is used twice.
  const auto address = reinterpret_cast<uint64_t>(
      ::mmap(nullptr, size + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  auto bytes = std::make_unique_for_overwrite<std::byte[]>(size);
  std::memset(bytes.get(), 0xCD, size);
  state.memory[address] = std::make_shared<Memory>(
      Memory{size, bytes.get(), device, std::move(bytes), Callers(device, stream)});
  return address;
}

std::byte* PinnedBytes(size_t size) {
  auto bytes = std::make_unique_for_overwrite<std::byte[]>(size + 1);
  std::byte* const start = bytes.get();
  std::memset(start, 0xCD, size);
  state.memory[reinterpret_cast<uint64_t>(start)] =
      std::make_shared<Memory>(Memory{size + 1, start, -1, std::move(bytes), Callers(0, 0)});
  return start;
}

std::byte* AllocatePinned(size_t size) {
  const std::scoped_lock lock(state.mutex);
  return PinnedBytes(size);
}

bool IsPinned(uint64_t address) {
  const std::scoped_lock lock(state.mutex);
  return Find(address).second != nullptr;
}

void Free(uint64_t address) {
  const std::scoped_lock lock(state.mutex);
  Memory& memory = *state.memory.at(address);
  memory.freed = true;
  const auto races = [&](const Pending& access) {
    return access.by_engine && !Precedes(access, memory.stream);
  };
  if (!state.broken && std::ranges::any_of(memory.pending, races)) {
    Violation("memory was freed while the engine's work on it was pending");
  }
  Push(memory.stream, {}, false, [address] { state.memory.erase(address); });
}

uint64_t Allocate(int device, const std::vector<std::byte>& content) {
  const uint64_t address = AllocateOn(device, 0, content.size());
  const std::scoped_lock lock(state.mutex);
  std::ranges::copy(content, state.memory.at(address)->bytes);
  return address;
}

std::vector<std::byte> Peek(uint64_t address) {
  const std::scoped_lock lock(state.mutex);
  const Memory& memory = *state.memory.at(address);
  return {memory.bytes, memory.bytes + memory.size};
}

void Read(int device, uintptr_t handle, uint64_t address, size_t size, std::byte* into) {
  const std::scoped_lock lock(state.mutex);
  CUstream stream = Callers(device, handle);
  const Access read{address, size, false};
  Clock needed;
  for (const Pending& other : Find(address).second->pending) {
    if (other.writes && Overlap(read, other) && Precedes(other, stream)) {
      needed[other.queue] = std::max(needed[other.queue], other.end);
    }
  }
  RunHere(needed);
  std::memcpy(into, Bytes(address, size), size);
  Push(stream, {read}, false, [] {});
}

void Write(int device, uintptr_t stream, uint64_t address, size_t size, const std::byte* from) {
  const std::scoped_lock lock(state.mutex);
  Push(Callers(device, stream), {{address, size, true}}, false,
       [to = Bytes(address, size), bytes = std::vector(from, from + size)] {
         std::memcpy(to, bytes.data(), bytes.size());
       });
}

void CopyPinned(int device, uintptr_t stream, uint64_t to, uint64_t from, size_t size) {
  const std::scoped_lock lock(state.mutex);
  Push(Callers(device, stream), {{to, size, true}, {from, size, false}}, false,
       [to = Bytes(to, size), from = Bytes(from, size), size] { std::memcpy(to, from, size); });
}

void Fill(int device, uintptr_t stream, uint64_t address, std::byte value) {
  const std::vector bytes(Peek(address).size(), value);
  Write(device, stream, address, bytes.size(), bytes.data());
}

GreenContext::GreenContext(int device) { current.push_back(&state.green_contexts.at(device)); }

GreenContext::~GreenContext() { current.pop_back(); }

uintptr_t NewStream(int device) {
  const std::scoped_lock lock(state.mutex);
  state.caller_streams.push_back({Callers(device, 0)->context});
  return reinterpret_cast<uintptr_t>(&state.caller_streams.back());
}

void WaitForStream(int device, uintptr_t stream, uintptr_t other) {
  const std::scoped_lock lock(state.mutex);
  Await(Callers(device, stream), Now(Callers(device, other)));
}

bool IsIdle(int device, uintptr_t stream) {
  const std::scoped_lock lock(state.mutex);
  return Callers(device, stream)->queue->work.empty() && !IsStalled(state.stalls);
}

void Synchronize(int device, uintptr_t stream) {
  const std::scoped_lock lock(state.mutex);
  Run(Now(Callers(device, stream)));
  state.stalled_until = {};
  state.stall_ended.notify_all();
}

void Stall(double seconds) {
  const std::scoped_lock lock(state.mutex);
  if (!IsStalled(state.stalls)) ++state.stalls;
  state.stalled_until =
      steady_clock::now() + std::chrono::microseconds(static_cast<int64_t>(seconds * 1e6));
}

bool IsStalling() {
  const std::scoped_lock lock(state.mutex);
  return IsStalled(state.stalls);
}

void Fail(const char* call, int after, bool sticky) {
  const std::scoped_lock lock(state.mutex);
  state.failing = call != nullptr ? call : "";
  state.successes_left = after;
  state.sticky = sticky;
  if (state.broken) RunAll();  // The lost work must leave its queues.
  state.broken = false;
}

void Settle() {
  const std::scoped_lock lock(state.mutex);
  RunAll();
}

void LimitPinning(int64_t at_once, int64_t in_all, int64_t refuse_after) {
  const std::scoped_lock lock(state.mutex);
  state.pin_at_once = at_once;
  state.pin_in_all = in_all;
  state.refuse_after = refuse_after;
}

void HideStreamContexts(bool hide) {
  const std::scoped_lock lock(state.mutex);
  state.hide_stream_contexts = hide;
}

size_t TakeWaitSites(uint64_t* sites, size_t most) {
  const std::scoped_lock lock(state.mutex);
  const size_t count = std::min(most, state.wait_sites.size());
  std::copy_n(state.wait_sites.begin(), count, sites);
  state.wait_sites.clear();
  return count;
}

void DropWaits(uint64_t site) {
  const std::scoped_lock lock(state.mutex);
  state.dropped_site = site;
}

Counters Count() {
  const std::scoped_lock lock(state.mutex);
  return state.counters;
}

}  // namespace fake
