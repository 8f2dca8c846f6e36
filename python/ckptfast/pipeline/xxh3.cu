// XXH3-128 of chunks in GPU memory, with the default secret and no seed.
//
// XXH3 takes a long input in blocks of 16 stripes of 64 bytes. Each block adds a sum to each of
// eight accumulators, which are then scrambled. Only the scrambles depend on each other, so one
// thread block sums 32 blocks of its chunk at a time, while eight threads fold in the previous 32.
//
// NVRTC compiles this file without headers. The test driver compiles it for the host, where it
// supplies its own versions of the first two functions.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#ifdef __CUDA_ARCH__
// Calls `step` with the index of each thread, and waits for them all. A thread keeps nothing from
// one step to the next, and reads nothing that another writes in the same step.
template <typename Step>
__device__ __forceinline__ void ForEachThread(const Step& step) {
  step(threadIdx.x);
  __syncthreads();
}

// Every load from a chunk. The address is aligned to the word, which lies wholly in the chunk.
template <typename Word>
__device__ __forceinline__ Word Load(u64 address) {
  return *static_cast<const Word*>(__cvta_global_to_generic(address));
}
#endif

struct alignas(16) Pair {
  u64 low, high;
};

constexpr u32 kThreads = 256;
constexpr u32 kLanes = 8;
constexpr u32 kStripe = 64;
constexpr u32 kStripesPerBlock = 16;
constexpr u32 kThreadsPerBlock = 8;  // They load two stripes at once, which is one cache line.
constexpr u32 kBlocksPerRound = kThreads / kThreadsPerBlock;
constexpr u32 kLongestShort = 240;

constexpr u64 kSmallPrime1 = 0x9E3779B1, kSmallPrime2 = 0x85EBCA77, kSmallPrime3 = 0xC2B2AE3D;
constexpr u64 kPrime1 = 0x9E3779B185EBCA87, kPrime2 = 0xC2B2AE3D27D4EB4F;
constexpr u64 kPrime3 = 0x165667B19E3779F9, kPrime4 = 0x85EBCA77C2B2AE63;
constexpr u64 kPrime5 = 0x27D4EB2F165667C5;

__device__ const u64 kSecret[24] = {
    0xBE4BA423396CFEB8, 0x1CAD21F72C81017C, 0xDB979083E96DD4DE, 0x1F67B3B7A4A44072,
    0x78E5C0CC4EE679CB, 0x2172FFCC7DD05A82, 0x8E2443F7744608B8, 0x4C263A81E69035E0,
    0xCB00C391BB52283C, 0xA32E531B8B65D088, 0x4EF90DA297486471, 0xD8ACDEA946EF1938,
    0x3F349CE33F76FAA8, 0x1D4F0BC7C7BBDCF9, 0x3159B4CD4BE0518A, 0x647378D9C97E9FC8,
    0xC3EBD33483ACC5EA, 0xEB6313FAFFA081C5, 0x49DAF0B751DD0D17, 0x9E68D429265516D3,
    0xFCA1477D58BE162B, 0xCE31D07AD1B8F88F, 0x280416958F3ACB45, 0x7E404BBBCAFBD7AF};
__device__ const u64 kFirstAccumulators[kLanes] = {
    kSmallPrime3, kPrime1, kPrime2, kPrime3, kPrime4, kSmallPrime2, kPrime5, kSmallPrime1};

// The eight bytes of the secret from this offset.
__device__ inline u64 Secret(u32 offset) {
  const u32 word = offset / 8, bits = offset % 8 * 8;
  return bits == 0 ? kSecret[word] : kSecret[word] >> bits | kSecret[word + 1] << (64 - bits);
}

// `size` bytes as an integer, from an address that is aligned to `Word`.
template <typename Word = u8>
__device__ inline u64 Read(u64 address, u32 size = 8) {
  u64 value = 0;
  for (u32 at = 0; at < size; at += sizeof(Word)) {
    value |= u64{Load<Word>(address + at)} << 8 * at;
  }
  return value;
}

template <typename Word>
__device__ inline Pair ReadPair(u64 address) {
  if constexpr (sizeof(Word) == sizeof(Pair)) {
    return Load<Pair>(address);
  } else {
    return {Read<Word>(address), Read<Word>(address + 8)};
  }
}

__device__ inline u64 ReverseBytes(u64 value) {
  u64 reversed = 0;
  for (u32 bits = 0; bits < 64; bits += 8) reversed = reversed << 8 | (value >> bits & 0xFF);
  return reversed;
}

__device__ inline u64 XorShift(u64 value, u32 bits) { return value ^ value >> bits; }
__device__ inline Pair Multiply(u64 a, u64 b) { return {a * b, __umul64hi(a, b)}; }
__device__ inline u64 MultiplyHalves(u64 value) { return u64{u32(value)} * u32(value >> 32); }
__device__ inline u64 Avalanche(u64 value) {
  return XorShift(XorShift(value, 37) * 0x165667919E3779F9, 32);
}
__device__ inline u64 AvalancheOfXxh64(u64 value) {
  return XorShift(XorShift(XorShift(value, 33) * kPrime2, 29) * kPrime3, 32);
}

// Mixes 16 bytes with the 16 bytes of the secret from this offset.
__device__ inline u64 Mix(Pair data, u32 offset) {
  const Pair product = Multiply(data.low ^ Secret(offset), data.high ^ Secret(offset + 8));
  return product.low ^ product.high;
}

__device__ inline Pair HashUpTo16(u64 chunk, u32 size) {
  if (size == 0) {
    return {AvalancheOfXxh64(Secret(64) ^ Secret(72)), AvalancheOfXxh64(Secret(80) ^ Secret(88))};
  }
  if (size <= 3) {
    const u32 low = u32(Read(chunk + size - 1, 1) | size << 8 | Read(chunk, 1) << 16 |
                        Read(chunk + size / 2, 1) << 24);
    const u32 reversed = u32(ReverseBytes(low) >> 32), high = reversed << 13 | reversed >> 19;
    return {AvalancheOfXxh64(low ^ u32(Secret(0) ^ Secret(4))),
            AvalancheOfXxh64(high ^ u32(Secret(8) ^ Secret(12)))};
  }
  if (size <= 8) {
    const u64 ends = Read(chunk, 4) | Read(chunk + size - 4, 4) << 32;
    Pair state = Multiply(ends ^ Secret(16) ^ Secret(24), kPrime1 + 4 * size);
    state.high += 2 * state.low;
    state.low ^= state.high >> 3;
    return {XorShift(XorShift(state.low, 35) * 0x9FB21C651E98DF25, 28), Avalanche(state.high)};
  }
  const u64 last = Read(chunk + size - 8), keyed = last ^ Secret(48) ^ Secret(56);
  Pair state = Multiply(Read(chunk) ^ last ^ Secret(32) ^ Secret(40), kPrime1);
  state.low += u64{size - 1} << 54;
  state.high += keyed + u32(keyed) * (kSmallPrime2 - 1);
  const Pair product = Multiply(state.low ^ ReverseBytes(state.high), kPrime2);
  return {Avalanche(product.low), Avalanche(product.high + state.high * kPrime2)};
}

__device__ inline Pair HashUpTo240(u64 chunk, u32 size) {
  if (size <= 16) return HashUpTo16(chunk, size);
  Pair state = {size * kPrime1, 0};
  const auto absorb = [&](u32 first, u32 second, u32 secret) {
    const Pair a = ReadPair<u8>(chunk + first), b = ReadPair<u8>(chunk + second);
    state = {(state.low + Mix(a, secret)) ^ (b.low + b.high),
             (state.high + Mix(b, secret + 16)) ^ (a.low + a.high)};
  };
  if (size <= 128) {
    for (u32 i = (size + 31) / 32; i-- > 0;) absorb(16 * i, size - 16 * (i + 1), 32 * i);
  } else {
    for (u32 at = 0; at + 32 <= size; at += 32) {
      absorb(at, at + 16, at < 128 ? at : at - 128 + 3);
      if (at + 32 == 128) state = {Avalanche(state.low), Avalanche(state.high)};
    }
    absorb(size - 16, size - 32, 103);
  }
  return {Avalanche(state.low + state.high),
          0 - Avalanche(state.low * kPrime1 + state.high * kPrime4 + size * kPrime2)};
}

// What one thread's share of a block adds to two neighbouring accumulators. It takes 16 bytes of
// every other stripe before the stripe `end`, and starts all its loads before it uses any.
template <typename Word>
__device__ inline Pair SumShare(u64 chunk, u32 block, u32 share, u32 end) {
  constexpr u32 kLoads = kStripesPerBlock / 2;
  const u32 first = block * kStripesPerBlock + share / 4;
  Pair data[kLoads] = {}, sum = {};
#pragma unroll
  for (u32 i = 0; i < kLoads; ++i) {
    const u32 stripe = first + 2 * i;
    if (stripe < end) data[i] = ReadPair<Word>(chunk + u64{stripe} * kStripe + share % 4 * 16);
  }
#pragma unroll
  for (u32 i = 0; i < kLoads; ++i) {
    const u64* key = &kSecret[share / 4 + 2 * i + share % 4 * 2];
    const u64 low = data[i].high + MultiplyHalves(data[i].low ^ key[0]);
    const u64 high = data[i].low + MultiplyHalves(data[i].high ^ key[1]);
    if (first + 2 * i < end) sum = {sum.low + low, sum.high + high};
  }
  return sum;
}

struct Shared {
  Pair chunk;
  u64 accumulators[kLanes];
  // Of this round and the last: for each block, a sum for each lane of the even and the odd
  // stripes.
  alignas(16) u64 sums[2][kBlocksPerRound][2 * kLanes];
};

// Accumulates the first `stripes` stripes of a chunk that is aligned to `Word`.
template <typename Word>
__device__ inline void Accumulate(u64 chunk, u32 stripes, Shared& shared) {
  const u32 whole_blocks = stripes / kStripesPerBlock, rounds = whole_blocks / kBlocksPerRound + 1;
  for (u32 round = 0; round <= rounds; ++round) {
    ForEachThread([&](u32 thread) {
      if (round < rounds) {
        const u32 block = thread / kThreadsPerBlock, share = thread % kThreadsPerBlock;
        const Pair sum = SumShare<Word>(chunk, round * kBlocksPerRound + block, share, stripes);
        u64* into = &shared.sums[round % 2][block][2 * share];
        into[0] = sum.low;
        into[1] = sum.high;
      }
      if (round == 0 || thread >= kLanes) return;
      const u64 key = kSecret[16 + thread];
      u64 value = shared.accumulators[thread];
#pragma unroll 8
      for (u32 block = 0; block < kBlocksPerRound; ++block) {
        const u64* sums = shared.sums[(round - 1) % 2][block];
        value += sums[thread] + sums[kLanes + thread];
        if ((round - 1) * kBlocksPerRound + block < whole_blocks) {
          value = (XorShift(value, 47) ^ key) * kSmallPrime1;
        }
      }
      shared.accumulators[thread] = value;
    });
  }
}

// Adds the stripe that ends a long chunk, which may overlap the one before, and merges the lanes.
__device__ inline Pair Finish(u64 chunk, u32 size, const u64* accumulators) {
  Pair hash = {size * kPrime1, ~(size * kPrime2)};
  for (u32 lane = 0; lane < kLanes; lane += 2) {
    const u32 at = 8 * lane;
    const Pair data = ReadPair<u8>(chunk + size - kStripe + at);
    const Pair lanes = {
        accumulators[lane] + data.high + MultiplyHalves(data.low ^ Secret(121 + at)),
        accumulators[lane + 1] + data.low + MultiplyHalves(data.high ^ Secret(129 + at))};
    hash = {hash.low + Mix(lanes, 11 + at), hash.high + Mix(lanes, 117 + at)};
  }
  return {Avalanche(hash.low), Avalanche(hash.high)};
}

// Each thread block replaces one record, a chunk's address and its size below 4 GiB, by its hash.
extern "C" __global__ void __launch_bounds__(kThreads, 2) HashChunks(Pair* records) {
  __shared__ Shared shared;
  ForEachThread([&](u32 thread) {
    if (thread == 0) shared.chunk = records[blockIdx.x];
    if (thread < kLanes) shared.accumulators[thread] = kFirstAccumulators[thread];
  });
  const u64 chunk = shared.chunk.low;
  const u32 size = u32(shared.chunk.high);
  const bool is_long = size > kLongestShort;
  if (is_long) {
    const u32 stripes = (size - 1) / kStripe;
    if (chunk % 16 == 0) {
      Accumulate<Pair>(chunk, stripes, shared);
    } else if (chunk % 4 == 0) {
      Accumulate<u32>(chunk, stripes, shared);
    } else if (chunk % 2 == 0) {
      Accumulate<u16>(chunk, stripes, shared);
    } else {
      Accumulate<u8>(chunk, stripes, shared);
    }
  }
  ForEachThread([&](u32 thread) {
    if (thread != 0) return;
    records[blockIdx.x] =
        is_long ? Finish(chunk, size, shared.accumulators) : HashUpTo240(chunk, size);
  });
}
