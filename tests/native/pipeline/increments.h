// One step of change, saved against its earlier value and read back, on the host or on a GPU.
#pragma once

#include "pipeline/support.h"

namespace ckptfast::test {

// Three chunks: the first stays the same, the second changes a little, and the third is all new.
struct Step {
  Step() {
    for (size_t at = kChunkSize; at < 2 * kChunkSize; at += 100) after[at] ^= std::byte{1};
    std::ranges::copy(Weights(kChunkSize, 2), after.begin() + 2 * kChunkSize);
  }

  // Saves `region`, which holds `after`.
  void SaveAgain(const Region& region, Compression compression, const CallerStreams& callers = {}) {
    std::vector<Prior> priors;
    for (size_t i = 0; i < 3; ++i) {
      priors.push_back({full.rows[i].raw_hash, AddressOf(previous) + i * kChunkSize, kChunkSize / 4,
                        true, i != 2});
    }
    change = Save({region}, compression, callers, priors);
  }

  [[nodiscard]] bool StoredOnlyTheChange() const {
    return change.rows[0].stored_size == 0 && change.rows[0].raw_hash == full.rows[0].raw_hash &&
           change.rows[1].codec == kDeltaCodec && change.rows[2].codec != kDeltaCodec &&
           change.bytes.size() == change.rows[1].stored_size + change.rows[2].stored_size &&
           previous == after;
  }

  // Fills a chunk with the second one's new value, from the full save or else from what it holds.
  [[nodiscard]] std::vector<Damage> Patch(uint64_t address, int device, bool from_file,
                                          const CallerStreams& callers = {}) const {
    ChunkRow patch = change.rows[1];
    patch.offset += AddressOf(change.bytes);
    const Target target{address, kChunkSize, 1, 0, device};
    const Recipe recipe{0, 1, false};
    std::vector<FileReads> files;
    files.push_back({from_file ? std::make_unique<MemorySource>(full.bytes) : nullptr,
                     full.rows,
                     {&target, 1},
                     {&recipe, 1}});
    Reader reader(kBudget, kBlockSize);
    reader.Submit(std::move(files), callers, {&patch, 1});
    Finish(reader.pool());
    return {reader.damage().begin(), reader.damage().end()};
  }

  static Buffer Second(const Buffer& all) {
    return {all.begin() + kChunkSize, all.begin() + 2 * kChunkSize};
  }

  const Buffer before = Weights(3 * kChunkSize, 1);
  Buffer after = before;
  Buffer previous = before;
  const Saved full = Save({RegionOf(before)});
  Saved change;
};

}  // namespace ckptfast::test
