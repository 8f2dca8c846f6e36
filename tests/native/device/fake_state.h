// The state of the test-only driver, which its lock guards.
#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "device/fake_work.h"

namespace fake {

struct Queue;

// For each queue, how many of its items come first.
using Clock = std::map<std::shared_ptr<Queue>, size_t>;

struct Queue {
  std::deque<std::function<void()>> work;
  size_t done = 0;
  Clock awaited;  // What new work waits for in other queues.

  size_t End() const { return done + work.size(); }
};

// An access by work that has not run yet.
struct Pending : Access {
  std::shared_ptr<Queue> queue;
  size_t end;  // It has run once so many items of the queue have.
  bool by_engine;
};

// An allocation on a device, or a pinned range of the host.
struct Memory {
  size_t size;
  std::byte* bytes;
  int device = -1;
  std::unique_ptr<std::byte[]> owned{};
  CUstream stream = nullptr;
  bool freed = false;
  std::list<Pending> pending{};
};

}  // namespace fake

struct CUstream_st {
  CUcontext context;
  std::shared_ptr<fake::Queue> queue = std::make_shared<fake::Queue>();
};

struct CUctx_st {
  int device;
  CUstream_st default_stream{this};
};

struct CUevent_st {
  CUcontext context;
  fake::Clock recorded{};  // If it is not recorded, there is nothing to wait for.
  int stall = 0;           // The number of stalls that had begun by then.
  bool queried = false;
};

namespace fake {

struct State {
  std::mutex mutex;
  std::array<CUctx_st, kDevices> contexts{{{0}, {1}}};
  std::array<CUctx_st, kDevices> green_contexts{{{0}, {1}}};
  std::list<CUstream_st> caller_streams;
  std::map<uint64_t, std::shared_ptr<Memory>> memory;
  Counters counters{};

  int stalls = 0;
  std::chrono::steady_clock::time_point stalled_until;
  std::condition_variable_any stall_ended;

  std::string failing;
  int successes_left = 0;
  bool sticky = false;
  bool broken = false;  // By a sticky error.
  int64_t pin_at_once = -1;
  int64_t pin_in_all = -1;
  int64_t refuse_after = -1;
  bool hide_stream_contexts = false;
  std::set<uint64_t> wait_sites;
  uint64_t dropped_site = 0;
};

extern State& state;
extern thread_local std::vector<CUcontext> current;

CUstream Resolve(CUcontext context, CUstream stream);

// The memory that holds `address`, if any, with the address at which it starts.
std::pair<uint64_t, std::shared_ptr<Memory>> Find(uint64_t address);

// All that work queued on `stream` now would wait for.
Clock Now(CUstream stream);
void Await(CUstream stream, const Clock& clock);
void Push(CUstream stream, const std::vector<Access>& accesses, bool by_engine,
          std::function<void()> work);
void Run(const Clock& clock);
bool IsStalled(int stall);

// Blocks a call of the engine's until that work has run. It lets go of the lock during a stall.
void Block(Clock clock, int stall);

}  // namespace fake
