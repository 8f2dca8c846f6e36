#include "pipeline/crew.h"

#include <algorithm>
#include <stdexcept>
#include <system_error>

namespace ckptfast {

Crew::~Crew() {
  cancelled_ = true;
  Join();
}

void Crew::RequireIdle() const {
  if (!threads_.empty() || cancelled_) throw std::logic_error("the transfer is busy or cancelled");
}

void Crew::Start(size_t jobs, size_t workers, const std::function<void(size_t)>& work,
                 const std::function<void()>& tidy) {
  RequireIdle();
  jobs_ = jobs;
  next_ = 0;
  const auto run = [this, work, tidy](size_t worker) {
    std::exception_ptr failure;
    try {
      work(worker);
    } catch (const std::exception&) {
      failure = std::current_exception();
      cancelled_ = true;
    }
    std::unique_lock lock(mutex_);
    if (!failure_) failure_ = std::move(failure);
    if (--working_ == 0 && tidy) {
      lock.unlock();
      tidy();
      lock.lock();
    }
    --running_;
    changed_.notify_all();
  };
  const std::scoped_lock lock(mutex_);
  for (size_t worker = 0; worker < std::clamp<size_t>(jobs, tidy ? 1 : 0, workers); ++worker) {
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

std::optional<size_t> Crew::Claim() {
  const size_t job = next_++;
  return job < jobs_ && !cancelled_ ? std::optional(job) : std::nullopt;
}

bool Crew::Wait(Seconds timeout) {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, timeout, [this] { return running_ == 0 || failure_; })) return false;
  if (failure_) std::rethrow_exception(failure_);
  lock.unlock();
  Join();
  return true;
}

bool Crew::Stop(Seconds timeout) {
  cancelled_ = true;
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, timeout, [this] { return running_ == 0; })) return false;
  lock.unlock();
  Join();
  return true;
}

void Crew::Join() {
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

}  // namespace ckptfast
