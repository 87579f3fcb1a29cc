// The grouped scan. A round groups its pairs by cell, codes them, and screens each cell for 32
// queries at a time against thresholds that stay frozen, leaving one survivor bit a row.
#include "plan.cuh"

// One thread a pair: its rank among its cell's pairs, or -1 if there is nothing to scan.
extern "C" __global__ void __launch_bounds__(THREADS)
rank_pairs(Table table, const long long* probes, int pairs, int* counts, int* ranks) {
  const long long pair = thread_number();
  if (pair >= pairs) return;
  const long long cell = probes[pair];
  ranks[pair] = cell >= 0 && table.eligible[cell] ? atomicAdd(counts + cell, 1) : -1;
}

struct PlanMemory {
  long long sums[3][THREADS];
};
static_assert(sizeof(PlanMemory) <= SHARED_BYTES, "too much shared memory");

// One block. Each thread totals a stretch of cells, then writes it after the stretches before.
extern "C" __global__ void __launch_bounds__(THREADS) plan_round(Table table, const int* counts, long long* totals) {
  PlanMemory& memory = shared_memory<PlanMemory>();
  const int me = threadIdx.x, stretch = (table.cells + THREADS) / THREADS;
  const int first = me * stretch, last = min(first + stretch, table.cells + 1);
  const auto amount = [&](int kind, int cell) -> long long {
    if (cell == table.cells) return 0;
    if (kind == 2) return (long long)counts[cell] * chunks_in(table.sizes[cell]);
    return kind == 1 ? (counts[cell] + TILE_QUERIES - 1) / TILE_QUERIES : counts[cell];
  };
  for (int kind = 0; kind < 3; ++kind) {
    long long sum = 0;
    for (int cell = first; cell < last; ++cell) sum += amount(kind, cell);
    memory.sums[kind][me] = sum;
  }
  __syncthreads();
  for (int kind = 0; kind < 3 && first < last; ++kind) {
    long long sum = 0;
    for (int before = 0; before < me; ++before) sum += memory.sums[kind][before];
    for (int cell = first; cell < last; ++cell) {
      totals[(long long)kind * (table.cells + 1) + cell] = sum;
      sum += amount(kind, cell);
    }
  }
}

// One warp a pair.
extern "C" __global__ void __launch_bounds__(THREADS)
code_pairs(Table table, const float* queries, const long long* probes, const int* ranks, int pairs, int width,
           const long long* totals, int* words, float* terms, int* owners) {
  const long long pair = thread_number() / 32;
  if (pair >= pairs || ranks[pair] < 0) return;
  const int cell = (int)probes[pair], query = (int)(pair / width);
  const int entry = Plan{totals, table.cells}.first_entry(cell) + ranks[pair];
  code_query(table, queries + (long long)query * table.dim, cell, {words, terms, pairs}, entry);
  if (threadIdx.x % 32 == 0) owners[entry] = query;
}

// The block's share of the work: `splits` blocks divide the chunks of each tile.
struct Share {
  int cell, first_rank, members, first_entry, first_chunk;

  __device__ __forceinline__ Share(Plan plan, int splits) {
    const int tile = blockIdx.x / splits;
    cell = plan.cell_of_tile(tile);
    first_rank = (tile - plan.first_tile(cell)) * TILE_QUERIES;
    first_entry = plan.first_entry(cell) + first_rank;
    members = min(TILE_QUERIES, plan.first_entry(cell + 1) - first_entry);  // None for a surplus block.
    first_chunk = blockIdx.x % splits * WARPS + threadIdx.x / 32;
  }
};

// For a round of one cell a query: `buckets[query][32 splits]` get the upper bounds of distinct rows.
extern "C" __global__ void __launch_bounds__(THREADS)
seed_buckets(Table table, const long long* totals, int* words, float* terms, const int* owners, int pairs, int splits,
             float* buckets) {
  const Share share(Plan{totals, table.cells}, splits);
  if (share.members <= 0) return;
  const Tile tile(table, {words, terms, pairs}, share.first_entry, share.members, share.cell);
  float lowest[LANE_QUERIES];
  int lowest_at[LANE_QUERIES];
#pragma unroll
  for (int i = 0; i < LANE_QUERIES; ++i) lowest[i] = infinity(), lowest_at[i] = 0;
  for (int chunk = share.first_chunk; chunk < tile.chunks(); chunk += splits * WARPS) {
    tile.bound(chunk, [&](int i, int r, float lower) {
      lowest_at[i] = lower < lowest[i] ? tile.position(chunk, r) : lowest_at[i];
      lowest[i] = fminf(lowest[i], lower);
    });
  }
#pragma unroll
  for (int i = 0; i < LANE_QUERIES; ++i) {
    const long long bucket = ((long long)owners[tile.entry(i)] * splits * WARPS + share.first_chunk) * 8 + threadIdx.x % 32 / 4;
    if (tile_member(i) < share.members) buckets[bucket] = tile.upper_bound(i, lowest_at[i], lowest[i]);
  }
}

// Turns each lane's nibbles, one a query, into one query's nibbles, one a lane: lane g gets query g.
__device__ __forceinline__ unsigned transpose_nibbles(unsigned bits) {
#pragma unroll
  for (int span = 4; span >= 1; span /= 2) {
    const unsigned low = span == 4 ? 0x0000ffffu : span == 2 ? 0x00ff00ffu : 0x0f0f0f0fu;
    const unsigned other = __shfl_xor_sync(WHOLE_WARP, bits, 4 * span);
    bits = threadIdx.x & (4 * span) ? (bits & ~low) | (other >> 4 * span & low) : (bits & low) | (other & low) << 4 * span;
  }
  return bits;
}

extern "C" __global__ void __launch_bounds__(THREADS)
screen_cells(Table table, const long long* totals, int* words, float* terms, const int* owners, int pairs, int splits,
             const float* thresholds, unsigned* masks) {
  const Plan plan = {totals, table.cells};
  const Share share(plan, splits);
  if (share.members <= 0) return;
  const Tile tile(table, {words, terms, pairs}, share.first_entry, share.members, share.cell);
  float limits[LANE_QUERIES];
#pragma unroll
  for (int i = 0; i < LANE_QUERIES; ++i) limits[i] = fminf(thresholds[owners[tile.entry(i)]], NO_THRESHOLD);
  const int member = tile_member(threadIdx.x % 32 / 4);
  const long long first_mask = plan.first_mask(table, share.cell, share.first_rank + member);
  for (int chunk = share.first_chunk; chunk < tile.chunks(); chunk += splits * WARPS) {
    unsigned bits = 0;
    tile.bound(chunk, [&](int i, int r, float lower) { bits |= lower <= limits[i] ? 1u << (LANE_ROWS * i + r) : 0u; });
    bits = transpose_nibbles(bits);
    if (member < share.members) masks[first_mask + chunk] = bits;
  }
}
