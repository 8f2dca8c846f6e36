#include "pipeline/snapshot.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>

#include "pipeline/strided.h"

namespace ckptfast {
namespace {

constexpr size_t kJobSize = 8 << 20;

// The arena is read again only much later. Stores that bypass the cache spare reading it in first,
// and leave the cache to the training step.
void CopyPastCache(Bytes from, MutableBytes to) {
  size_t done = 0;
#if defined(__SSE2__)
  constexpr size_t kLine = 64;
  if (from.size() >= kBlockSize && reinterpret_cast<uintptr_t>(to.data()) % kLine == 0) {
    const auto* source = reinterpret_cast<const __m128i*>(from.data());
    auto* target = reinterpret_cast<__m128i*>(to.data());
    done = RoundDown(from.size(), kLine);
    for (size_t i = 0; i < done / sizeof(__m128i); i += 4) {
      for (size_t j = i; j < i + 4; ++j) _mm_stream_si128(target + j, _mm_loadu_si128(source + j));
    }
    _mm_sfence();
  }
#endif
  std::memcpy(to.data() + done, from.data() + done, from.size() - done);
}

std::byte* EndOf(MutableBytes bytes) { return bytes.data() + bytes.size(); }

}  // namespace

void Snapshot::Submit(std::span<const Region> regions, std::span<const uint64_t> offsets,
                      const CallerStreams& callers) {
  pool_.RequireIdle();
  device_copies_.clear();
  host_copies_.clear();
  job_ends_.assign(1, 0);  // Job 0 queues the copies from GPUs.
  const MutableBytes arena = arena_.bytes();
  size_t job_size = kJobSize;
  for (size_t i = 0; i < regions.size(); ++i) {
    Region rest = regions[i];
    if (i >= offsets.size() || offsets[i] > arena.size() || rest.size > arena.size() - offsets[i]) {
      throw std::invalid_argument("a region does not fit in the arena");
    }
    if (rest.device != kHost) {
      for (size_t at = offsets[i], end = at + rest.size; at < end;) {
        const size_t size = std::min({end, RoundUp(at + 1, kRangeSize), arena_.PieceEnd(at)}) - at;
        device_copies_.push_back({rest, arena.subspan(at, size)});
        rest.address += size;
        at += size;
      }
      continue;
    }
    for (MutableBytes to = arena.subspan(offsets[i], rest.size); !to.empty();) {
      if (job_size >= kJobSize) {
        job_ends_.push_back(0);
        job_size = 0;
      }
      const size_t size = std::min(to.size(), kJobSize);
      host_copies_.push_back({rest, to.first(size)});
      job_ends_.back() = host_copies_.size();
      job_size += size;
      rest.address += size;
      to = to.subspan(size);
    }
  }
  copy_streams_.WaitForCallers(callers);
  pool_.Start(job_ends_.size(), threads_, [this](size_t) { Work(); });
}

void Snapshot::Work() {
  while (const auto job = pool_.Claim()) {
    if (*job == 0) {
      QueueOnDevices();
    } else {
      CopyOnHost(std::span(host_copies_).first(job_ends_[*job]).subspan(job_ends_[*job - 1]));
    }
  }
}

// The driver blocks here when its queue is full, which is why a worker does it.
void Snapshot::QueueOnDevices() {
  cuda::Copier* last = nullptr;
  for (const auto& [from, to] : device_copies_) {
    const size_t range =
        RoundDown(static_cast<size_t>(to.data() - arena_.bytes().data()), kRangeSize);
    cuda::Copier& copier = copiers_.try_emplace(range, copy_streams_).first->second;
    if (last != nullptr && last != &copier) last->Mark();
    last = &copier;
    copier.ToHost(from.device, from.address, to);
    pool_.Advance(to.size());
  }
  if (last != nullptr) last->Mark();
}

void Snapshot::CopyOnHost(std::span<const Copy> copies) {
  while (!copies.empty()) {
    // Neighbours in the arena get their pages together, since each may be too small for that.
    size_t count = 1;
    while (count < copies.size() && copies[count].to.data() >= EndOf(copies[count - 1].to) &&
           copies[count].to.data() - EndOf(copies[count - 1].to) < ptrdiff_t{kBlockSize}) {
      ++count;
    }
    Prefault({copies.front().to.data(), EndOf(copies[count - 1].to)});
    for (const auto& [from, to] : copies.first(count)) {
      if (from.strided != nullptr) {
        Gather(*from.strided, from.address, to);
      } else {
        CopyPastCache(HostMemory(from.address, to.size()), to);
      }
      pool_.Advance(to.size());
    }
    copies = copies.subspan(count);
  }
}

void Snapshot::WaitForCopies(size_t end) {
  pool_.Start(copiers_.empty() ? 0 : 1, 1, [this, end](size_t) {
    while (!copiers_.empty() && copiers_.begin()->first < end) {
      copiers_.begin()->second.Wait();
      copiers_.erase(copiers_.begin());
      pool_.Advance(kRangeSize);
    }
  });
}

uint64_t Sample(Bytes memory) {
  constexpr size_t kWidth = 32;
  constexpr size_t kMostPlaces = 32;
  constexpr size_t kLeastStride = 64 << 10;
  if (memory.size() <= 2 * kWidth) return HashRaw(memory).low;
  const size_t places = std::clamp<size_t>(memory.size() / kLeastStride, 2, kMostPlaces);
  std::array<std::byte, kMostPlaces * kWidth> gathered;
  for (size_t i = 0; i < places; ++i) {
    const size_t at = (memory.size() - kWidth) * i / (places - 1);
    std::memcpy(&gathered[i * kWidth], &memory[at], kWidth);
  }
  return HashRaw(std::span(gathered).first(places * kWidth)).low;
}

void PinArena(HostBuffer& arena, int device, size_t threads, size_t end) {
  end = std::min(end, arena.bytes().size());
  if (end <= arena.pin_end()) return;
  const MutableBytes bytes = arena.bytes().first(end).subspan(arena.pin_end());
  WorkerPool pool;
  pool.Start(RoundUp(bytes.size(), kJobSize) / kJobSize, threads, [&](size_t) {
    while (const auto job = pool.Claim()) {
      const MutableBytes rest = bytes.subspan(*job * kJobSize);
      Prefault(rest.first(std::min(rest.size(), kJobSize)));
    }
  });
  while (!pool.Wait(Seconds(1))) {
  }
  arena.Pin(device, end);
}

}  // namespace ckptfast
