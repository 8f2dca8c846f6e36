#include "io/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>

namespace ckptfast {
namespace {

// MADV_POPULATE_*, which older headers lack. Kernels before 5.14 reject them, with no harm.
constexpr int kPopulateRead = 22;
constexpr int kPopulateWrite = 23;

// The whole pages within `memory`.
MutableBytes WholePages(MutableBytes memory, size_t page) {
  const auto address = reinterpret_cast<uintptr_t>(memory.data());
  const size_t skip = RoundUp(address, page) - address;
  if (skip > memory.size()) return {};
  return memory.subspan(skip, RoundDown(memory.size() - skip, page));
}

}  // namespace

void AdviseHugePages(MutableBytes memory) {
  const MutableBytes pages = WholePages(memory, kHugePageSize);
  if (!pages.empty()) ::madvise(pages.data(), pages.size(), MADV_HUGEPAGE);
}

void Prefault(MutableBytes memory) {
  static const auto page = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  if (memory.size() < 16 * page) return;
  const MutableBytes pages = WholePages(memory, page);
  unsigned char resident = 1;
  ::mincore(pages.last(page).data(), page, &resident);
  if ((resident & 1) == 0) ::madvise(pages.data(), pages.size(), kPopulateWrite);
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
