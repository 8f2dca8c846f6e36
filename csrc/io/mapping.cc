#include "io/mapping.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <new>

#include "io/page_chooser.h"

namespace ckptfast {
namespace {

// MADV_POPULATE_*, which older headers lack. Kernels before 5.14 reject them, with no harm.
constexpr int kPopulateRead = 22;
constexpr int kPopulateWrite = 23;

constexpr size_t kFewPages = 16;

// The whole pages within `memory`.
MutableBytes WholePages(MutableBytes memory, size_t page) {
  const auto address = reinterpret_cast<uintptr_t>(memory.data());
  const size_t skip = RoundUp(address, page) - address;
  if (skip > memory.size()) return {};
  return memory.subspan(skip, RoundDown(memory.size() - skip, page));
}

int64_t PageFaults() {
  rusage usage{};
  ::getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_minflt;
}

// `pages` lie within one huge page. The number of faults tells which kind the kernel gave.
void Populate(MutableBytes pages, size_t page) {
  static PageChooser chooser;
  const bool is_small = chooser.Next() == PageChooser::kSmall;
  if (is_small) ::madvise(pages.data(), pages.size(), MADV_NOHUGEPAGE);
  const int64_t before = PageFaults();
  const double began = CpuSeconds();
  ::madvise(pages.data(), pages.size(), kPopulateWrite);
  const double seconds = CpuSeconds() - began;
  const auto faults = static_cast<size_t>(PageFaults() - before);
  // Each change of advice splits the mapping, and a process may have only so many pieces.
  if (is_small) ::madvise(pages.data(), pages.size(), MADV_HUGEPAGE);
  if (pages.size() < kFewPages * page) return;
  if (faults == 1) {
    chooser.Observe(PageChooser::kHuge, 1, seconds);
  } else if (faults >= kFewPages) {
    chooser.Observe(PageChooser::kSmall, static_cast<double>(faults * page) / kHugePageSize,
                    seconds);
  }
}

}  // namespace

double CpuSeconds() {
  timespec now{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

void AdviseHugePages(MutableBytes memory) {
  const MutableBytes pages = WholePages(memory, kHugePageSize);
  if (!pages.empty()) ::madvise(pages.data(), pages.size(), MADV_HUGEPAGE);
}

void Prefault(MutableBytes memory) {
  static const auto page = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  if (memory.size() < kFewPages * page) return;
  const auto address = reinterpret_cast<uintptr_t>(memory.data());
  const uint64_t end = RoundUp(address + memory.size(), page);
  for (uint64_t at = RoundDown(address, page); at < end;) {
    const size_t size = std::min(end, RoundUp(at + 1, kHugePageSize)) - at;
    const MutableBytes pages(reinterpret_cast<std::byte*>(at), size);
    unsigned char resident = 1;  // Of a page in the middle: a neighbour may share the outer ones.
    ::mincore(&pages[RoundDown(size / 2, page)], page, &resident);
    if ((resident & 1) == 0) Populate(pages, page);
    at += size;
  }
}

// On tmpfs a read maps a page for writing too, and its neighbours with it.
void PrefaultShared(MutableBytes memory) {
  static const auto page = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  const MutableBytes pages = WholePages(memory, page);
  if (!pages.empty()) ::madvise(pages.data(), pages.size(), kPopulateRead);
}

Mapping::Mapping(size_t size) : owner_(::getpid()) {
  const size_t reserved = RoundUp(size, kHugePageSize) + kHugePageSize;
  void* base =
      ::mmap(nullptr, reserved, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  ::madvise(base, reserved, MADV_DONTFORK);
  reserved_ = {static_cast<std::byte*>(base), reserved};
  bytes_ = WholePages(reserved_, kHugePageSize).first(size);
  AdviseHugePages(bytes_);
}

Mapping::~Mapping() {
  // In a forked child these addresses may belong to something else by now.
  if (!inherited()) ::munmap(reserved_.data(), reserved_.size());
}

bool Mapping::inherited() const { return ::getpid() != owner_; }

}  // namespace ckptfast
