// Selection: one block of threads finds a query's best k, for any k.
//
// Finds that beat the worst so far join a pool. Each time k have joined, the pool is sorted and cut back to k,
// so a find costs about log^2 k steps.
#ifndef IVFKIT_BEST_CUH
#define IVFKIT_BEST_CUH
#include "distance.cuh"

constexpr int MOST_OFFERS = 512;  // Between two calls of `settle`. A pool has room for 2 k + MOST_OFFERS finds.
constexpr int HIGHEST_CUT = 96;   // Beyond this rank, the threads' minima say little about the least values.
constexpr float NO_LIMIT = 3.402823466e38f;  // Finite, so that the infinite bound of an excluded row never passes.

// Places in a shared list. The count only rises, so it needs no barrier to be reset, but one must lie
// between `close` and the next `claim`.
struct Places {
  int* count;
  int closed = 0;

  __device__ __forceinline__ int claim() const { return atomicAdd(count, 1) - closed; }

  // By every thread. How many places were claimed since the last time.
  __device__ __forceinline__ int close() {
    __syncthreads();
    const int claimed = *count - closed;
    closed += claimed;
    return claimed;
  }
};

struct BestMemory {
  float minima[THREADS], cut;
  int queue[THREADS], queued, offered;
  int spare[MOST_OFFERS], spare_count;  // A list for the caller, which starts empty.
};

// Every thread holds its own copy, and all the copies agree.
class Best {
 public:
  // The pool is the added shared memory, unless k is so large that the launch gave `pools`.
  __device__ __forceinline__ Best(int k, long long* pools)
      : memory(shared_memory<BestMemory>()), k_(k), offers_{&memory.offered} {
    const long long room = 2ll * k + MOST_OFFERS;
    ids_ = pools ? pools + blockIdx.x * (room + room / 2) : added_shared_memory<long long>();
    keys_ = reinterpret_cast<float*>(ids_ + room);
    if (threadIdx.x == 0) memory.queued = memory.offered = memory.spare_count = 0;
  }

  // Before `sweep`: start from earlier results, in which id -1 marks an empty place and its key a limit.
  __device__ __forceinline__ void resume(const float* keys, const long long* ids) {
    for (int high = k_; held_ < high;) {
      const int middle = held_ + (high - held_) / 2;
      if (ids[middle] >= 0)
        held_ = middle + 1;
      else
        high = middle;
    }
    for (int i = threadIdx.x; i < held_; i += THREADS) keys_[i] = keys[i], ids_[i] = ids[i];
    sorted_ = held_, worst_key_ = keys[k_ - 1], worst_id_ = ids[k_ - 1];
  }

  // Hands `examine(indices, count, above, up_to)` the values that could matter, which are lower bounds on finds.
  // It offers the finds whose own bounds lie in (above, up_to], and calls `settle` at least once.
  // About the least k values go first, so that the rest meet a limit that is nearly final.
  template <typename Examine>
  __device__ __forceinline__ void sweep(const float* values, int count, Examine examine) {
    float least = infinity();
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += THREADS) least = fminf(least, values[i]);
    Places queue = {&memory.queued};
    float above = -infinity(), up_to = fminf(ranked(least, min(k_, HIGHEST_CUT) - 1), NO_LIMIT);
    for (; above < fminf(worst_key_, NO_LIMIT); above = up_to, up_to = NO_LIMIT) {
      int next = threadIdx.x, claimed;
      do {  // When the queue fills, threads keep their place and go on after it has been examined.
        const float limit = fminf(worst_key_, up_to);
        for (; least <= limit && next < count; next += THREADS) {
          if (!(values[next] <= limit)) continue;
          const int place = queue.claim();
          if (place >= THREADS) break;
          memory.queue[place] = next;
        }
        claimed = queue.close();
        examine(memory.queue, min(claimed, THREADS), above, up_to);
      } while (claimed > THREADS);
      if (held_ > sorted_) trim();
    }
  }

  __device__ __forceinline__ float worst_key() const { return worst_key_; }
  __device__ __forceinline__ long long worst_id() const { return worst_id_; }

  __device__ __forceinline__ void offer(float key, long long id) {
    if (!precedes(key, id, worst_key_, worst_id_)) return;
    const int place = held_ + offers_.claim();
    keys_[place] = key, ids_[place] = id;
  }

  // By every thread, after a round of offers.
  __device__ __forceinline__ void settle() {
    held_ += offers_.close();
    if (held_ - sorted_ >= k_) trim();
  }

  // `keys` may be null. With `pad`, places that were not filled get infinity and -1.
  __device__ __forceinline__ void write(float* keys, long long* ids, bool pad) const {
    for (int i = threadIdx.x; i < (pad ? k_ : held_); i += THREADS) {
      if (keys) keys[i] = i < held_ ? keys_[i] : infinity();
      ids[i] = i < held_ ? ids_[i] : -1;
    }
  }

  BestMemory& memory;

 private:
  // The value that has this rank among the threads' values.
  __device__ __forceinline__ float ranked(float mine, int rank) {
    memory.minima[threadIdx.x] = mine;
    __syncthreads();
#pragma unroll 8
    for (int other = 0; other < THREADS; ++other) rank -= precedes(memory.minima[other], other, mine, threadIdx.x);
    if (rank == 0) memory.cut = mine;
    __syncthreads();
    return memory.cut;
  }

  // A bitonic sort in which every exchange moves the lesser down, so that missing partners count as greatest.
  __device__ __forceinline__ void trim() {
    for (unsigned half = 1; half < (unsigned)held_; half *= 2) {
      for (unsigned gap = half; gap; gap /= 2) {
        for (unsigned n = threadIdx.x;; n += THREADS) {
          const unsigned low = n + (n & ~(gap - 1)), high = low ^ (gap == half ? 2 * half - 1 : gap);
          if (low >= (unsigned)held_) break;
          if (high >= (unsigned)held_) continue;
          const float low_key = keys_[low], high_key = keys_[high];
          const long long low_id = ids_[low], high_id = ids_[high];
          if (precedes(high_key, high_id, low_key, low_id))
            keys_[low] = high_key, ids_[low] = high_id, keys_[high] = low_key, ids_[high] = low_id;
        }
        __syncthreads();
      }
    }
    sorted_ = held_ = min(held_, k_);
    if (held_ == k_) worst_key_ = keys_[k_ - 1], worst_id_ = ids_[k_ - 1];
  }

  const int k_;
  Places offers_;
  float* keys_;
  long long* ids_;
  int held_ = 0, sorted_ = 0;
  float worst_key_ = infinity();
  long long worst_id_ = -1;
};

#endif
