#include "io/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>

namespace ckptfast {
namespace {

MutableBytes AlignToHugePage(MutableBytes memory) {
  const auto address = reinterpret_cast<uintptr_t>(memory.data());
  const size_t skip = RoundUp(address, kHugePageSize) - address;
  return skip < memory.size() ? memory.subspan(skip) : MutableBytes();
}

}  // namespace

void AdviseHugePages(MutableBytes memory) {
  const MutableBytes aligned = AlignToHugePage(memory);
  const size_t size = RoundDown(aligned.size(), kHugePageSize);
  if (size > 0) ::madvise(aligned.data(), size, MADV_HUGEPAGE);
}

Mapping::Mapping(size_t size) : owner_(::getpid()) {
  const size_t reserved = size + kHugePageSize;
  void* base =
      ::mmap(nullptr, reserved, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  ::madvise(base, reserved, MADV_DONTFORK);
  reserved_ = {static_cast<std::byte*>(base), reserved};
  bytes_ = AlignToHugePage(reserved_).first(size);
  AdviseHugePages(bytes_);
}

Mapping::~Mapping() {
  // In a forked child these addresses may belong to something else by now.
  if (!inherited()) ::munmap(reserved_.data(), reserved_.size());
}

bool Mapping::inherited() const { return ::getpid() != owner_; }

}  // namespace ckptfast
