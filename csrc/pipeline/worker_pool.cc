#include "pipeline/worker_pool.h"

#include <algorithm>
#include <stdexcept>
#include <system_error>

namespace ckptfast {

WorkerPool::~WorkerPool() {
  cancelled_ = true;
  Join();
}

void WorkerPool::RequireIdle() const {
  if (!threads_.empty() || cancelled_) throw std::logic_error("the transfer is busy or cancelled");
}

void WorkerPool::Start(size_t jobs, size_t workers, const std::function<void(size_t)>& work,
                       const std::function<void()>& clean_up) {
  RequireIdle();
  jobs_ = jobs;
  next_ = 0;
  const auto run = [this, work, clean_up](size_t worker) {
    std::exception_ptr failure;
    try {
      work(worker);
    } catch (const std::exception&) {
      failure = std::current_exception();
      cancelled_ = true;
    }
    std::unique_lock lock(mutex_);
    if (!failure_) failure_ = std::move(failure);
    if (--working_ == 0 && clean_up) {
      lock.unlock();
      clean_up();
      lock.lock();
    }
    --running_;
    changed_.notify_all();
  };
  const std::scoped_lock lock(mutex_);
  for (size_t worker = 0; worker < std::clamp<size_t>(jobs, clean_up ? 1 : 0, workers); ++worker) {
    try {
      threads_.emplace_back(run, worker);
    } catch (const std::system_error&) {
      if (threads_.empty()) throw;
      break;  // Under a limit on threads, fewer will do.
    }
    ++working_;
    ++running_;
  }
}

std::optional<size_t> WorkerPool::Claim() {
  const size_t job = next_++;
  return job < jobs_ && !cancelled_ ? std::optional(job) : std::nullopt;
}

bool WorkerPool::Wait(Seconds timeout) {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, timeout, [this] { return running_ == 0 || failure_; })) return false;
  if (failure_) std::rethrow_exception(failure_);
  lock.unlock();
  Join();
  return true;
}

bool WorkerPool::Stop(Seconds timeout) {
  cancelled_ = true;
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, timeout, [this] { return running_ == 0; })) return false;
  lock.unlock();
  Join();
  return true;
}

void WorkerPool::Join() {
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

}  // namespace ckptfast
