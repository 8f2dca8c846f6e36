// Chooses between huge and small pages for new memory, by what each has just cost.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace ckptfast {

// Huge pages are usually ten times as quick to get. But a virtual machine with free page reporting
// gives its free huge blocks back to the hypervisor, and they are then ten times as slow as the
// small pages that it has kept. Either supply can run out in the middle of a load, so the kind that
// is not in use is tried again whenever that adds only a small share to the time.
//
// Any thread may call it. It has no lock, which a fork could leave held: a lost update is harmless.
class PageChooser {
 public:
  enum Kind : uint8_t { kSmall, kHuge };

  [[nodiscard]] Kind Next() const {
    const Kind best = Best();
    const Kind other = best == kHuge ? kSmall : kHuge;
    if (costs_[kHuge] == 0) return kHuge;  // The system may have none.
    return since_trial_ >= kTrialEvery * costs_[other] ? other : best;
  }

  // Getting `share` of a huge page's size, in pages of this kind, took so many CPU seconds.
  void Observe(Kind kind, double share, double seconds) {
    since_trial_ = kind == Best() ? since_trial_ + seconds : 0;
    // One slow fault among quick ones says little.
    const double cost = seconds / share;
    const double last = last_[kind].exchange(cost);
    costs_[kind] = last == 0 ? cost : std::min(cost, last);
  }

 private:
  static constexpr double kTrialEvery = 16;
  static constexpr double kHugeBonus = 1.5;  // They are also quicker to use and to free.

  [[nodiscard]] Kind Best() const {
    return costs_[kSmall] == 0 || costs_[kHuge] <= kHugeBonus * costs_[kSmall] ? kHuge : kSmall;
  }

  std::array<std::atomic<double>, 2> costs_{};  // Seconds for a huge page's size, or 0 if unknown.
  std::array<std::atomic<double>, 2> last_{};
  std::atomic<double> since_trial_ = 0;
};

}  // namespace ckptfast
