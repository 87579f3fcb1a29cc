// Selection: first thresholds, and merging verified survivors into the best k, for any k.
#include "distance.cuh"
#include "plan.cuh"

// One warp a query: its seed is the k-th least of its buckets, found bit by bit.
extern "C" __global__ void __launch_bounds__(THREADS)
seed_thresholds(const float* buckets, const int* ranks, int queries, int width, int count, int k, float* seeds) {
  const long long query = thread_number() / 32;
  if (query >= queries) return;
  const int filled = ranks[query * width] < 0 ? 0 : count;
  const auto flip = [](unsigned bits, bool negative) { return negative ? ~bits : bits ^ 0x80000000u; };
  unsigned kth = 0xffffffffu;  // In an encoding that orders like the floats.
  for (int bit = 31; bit >= 8; --bit) {  // The last bits stay high, which only loosens the threshold.
    const unsigned trial = kth ^ 1u << bit;
    int below = 0;
    for (int i = threadIdx.x % 32; i < filled; i += 32) {
      const int bits = __float_as_int(buckets[query * count + i]);
      below += flip(bits, bits < 0) <= trial;
    }
    if (warp_sum(below) >= k) kth = trial;
  }
  const float found = __int_as_float(flip(kth, kth < 0x80000000u));  // NaN if it is infinite.
  if (threadIdx.x % 32 == 0) seeds[query] = found < NO_THRESHOLD ? found : NO_THRESHOLD;
}

constexpr int QUEUE = 256;

struct MergeMemory {
  long long ids[QUEUE];
  float keys[QUEUE];
  int positions[QUEUE], places[QUEUE];
  int queued, kept;
};
static_assert(sizeof(MergeMemory) <= SHARED_BYTES, "too much shared memory");

__device__ __forceinline__ int finds_before(const MergeMemory& memory, float key, long long id) {
  int count = 0;
  for (int i = 0; i < memory.kept; ++i) count += precedes(memory.keys[i], memory.ids[i], key, id);
  return count;
}

// Each element's new place is the number of elements before it, old and new.
__device__ __forceinline__ void merge_finds(MergeMemory& memory, float* keys, long long* ids, int k) {
  for (int i = threadIdx.x; i < memory.kept; i += THREADS) {
    int low = 0, high = k;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (precedes(keys[middle], ids[middle], memory.keys[i], memory.ids[i])) low = middle + 1; else high = middle;
    }
    memory.places[i] = low + finds_before(memory, memory.keys[i], memory.ids[i]);
  }
  for (int first = (k - 1) / THREADS * THREADS; first >= 0; first -= THREADS) {  // Elements only move back.
    const int from = first + threadIdx.x;
    const float key = from < k ? keys[from] : 0.0f;
    const long long id = from < k ? ids[from] : -1;
    const int to = id < 0 ? k : from + finds_before(memory, key, id);
    __syncthreads();
    if (to < k) keys[to] = key, ids[to] = id;
  }
  for (int i = threadIdx.x; i < memory.kept; i += THREADS)
    if (memory.places[i] < k) keys[memory.places[i]] = memory.keys[i], ids[memory.places[i]] = memory.ids[i];
}

// One block a query. Warps take its probes `from` to `to`, and lanes their mask words. When the
// queue fills, threads keep their place and go on after it has been merged.
extern "C" __global__ void __launch_bounds__(THREADS)
merge_survivors(Table table, const float* queries, const long long* probes, const int* ranks, int width,
                const long long* totals, int from, int to, const unsigned* masks, int k, float* all_keys,
                long long* all_ids) {
  MergeMemory& memory = shared_memory<MergeMemory>();
  const Plan plan = {totals};
  const long long query = blockIdx.x;
  float* keys = all_keys + query * k;
  long long* ids = all_ids + query * k;

  const int sharers = to - from >= WARPS ? 32 : THREADS;  // Threads to a cell.
  int column = from + (int)threadIdx.x / sharers - THREADS / sharers, chunk = 0, chunks = 0, start = 0;
  const unsigned* words = masks;
  unsigned bits = 0;
  bool overflowed;
  do {
    if (threadIdx.x == 0) memory.queued = memory.kept = 0;
    __syncthreads();
    while (column < to) {
      if (bits) {
        const int at = atomicAdd(&memory.queued, 1);
        if (at >= QUEUE) break;
        memory.positions[at] = start + chunk * CHUNK_ROWS + row_of_bit(__ffs(bits) - 1);
        bits &= bits - 1;
        continue;
      }
      chunk += sharers;
      if (chunk >= chunks) {
        column += THREADS / sharers, chunk = threadIdx.x % sharers, chunks = 0;
        if (column >= to || ranks[query * width + column] < 0) continue;
        const int cell = cell_of(probes, query * width + column);
        chunks = chunks_in(table.sizes[cell]), start = table.starts[cell] * BLOCK_ROWS;
        words = masks + plan.first_mask(group_of(table, column, cell), ranks[query * width + column], chunks);
      }
      if (chunk < chunks) bits = words[chunk];
    }
    __syncthreads();

    overflowed = memory.queued > QUEUE;
    for (int i = threadIdx.x / TEAM; i < min(memory.queued, QUEUE); i += TEAMS) {
      const int slot = table.slots[memory.positions[i]];
      const float key = team_key(table, queries + query * table.dim, slot);
      if (threadIdx.x % TEAM == 0 && precedes(key, table.ids[slot], keys[k - 1], ids[k - 1])) {
        const int at = atomicAdd(&memory.kept, 1);
        memory.keys[at] = key, memory.ids[at] = table.ids[slot];
      }
    }
    __syncthreads();
    if (memory.kept) merge_finds(memory, keys, ids, k);
    __syncthreads();
  } while (overflowed);
}
