// The threads of one transfer.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace ckptfast {

using Seconds = std::chrono::duration<double>;

// Runs rounds of numbered jobs on worker threads. Threads live for one round only, so that nothing
// is left to go wrong at a fork or at exit. One thread drives it; Grow, Claim, Advance and
// cancelled are for its workers.
class WorkerPool {
 public:
  WorkerPool() = default;
  ~WorkerPool();  // Cancels, and waits for the workers.
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;

  // Calls work(i) on thread i, for as many threads as there are jobs, up to `workers`. The last
  // of them then calls `clean_up`, whatever happened; it must not throw.
  void Start(size_t jobs, size_t workers, const std::function<void(size_t)>& work,
             const std::function<void()>& clean_up = nullptr);

  // For a worker that is about to wait: adds a thread if there are jobs left, and fewer than
  // `most`.
  void Grow(size_t most);

  // The next job, in order. Nothing once they are all taken, or after a failure or Cancel.
  std::optional<size_t> Claim();

  // Whether the round ended in time. A worker's exception is thrown here as soon as it happens,
  // since the others may be stuck; call Stop before freeing anything that they use.
  bool Wait(Seconds timeout);

  // Cancels for good, and returns whether the workers ended in time. Does not throw.
  bool Stop(Seconds timeout);

  // Throws unless the last round has been waited for.
  void RequireIdle() const;

  void Advance(uint64_t bytes) { progress_ += bytes; }
  [[nodiscard]] uint64_t progress() const { return progress_; }
  [[nodiscard]] bool cancelled() const { return cancelled_; }

 private:
  void AddThread();
  void Run(size_t worker);
  void Join();

  std::function<void(size_t)> work_;
  std::function<void()> clean_up_;
  std::vector<std::thread> threads_;
  size_t jobs_ = 0;
  std::atomic<size_t> next_ = 0;
  std::atomic<uint64_t> progress_ = 0;
  std::atomic<bool> cancelled_ = false;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  size_t working_ = 0;
  size_t running_ = 0;  // Includes one that is cleaning up.
  std::exception_ptr failure_;
};

// Limits how many workers compute at once. There are more workers than cores, so that some can wait
// for storage or for a GPU while the others keep every core busy.
class Cores {
 public:
  // Gives up a core that is held, for a scope in which the worker waits.
  class Released {
   public:
    explicit Released(Cores& held) : cores_(held) { cores_.unlock(); }
    ~Released() { cores_.lock(); }
    Released(const Released&) = delete;
    Released& operator=(const Released&) = delete;

   private:
    Cores& cores_;
  };

  explicit Cores(size_t count) : free_(count) {}

  // Only while no core is held.
  void Reset(size_t count) { free_ = count; }

  void lock() {
    std::unique_lock guard(mutex_);
    freed_.wait(guard, [this] { return free_ > 0; });
    --free_;
  }

  void unlock() {
    const std::scoped_lock guard(mutex_);
    ++free_;
    freed_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  size_t free_;
};

}  // namespace ckptfast
