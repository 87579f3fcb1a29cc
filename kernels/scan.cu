// The screen: each cell against 32 coded queries at a time, under thresholds that stay frozen
// for the launch, leaving one survivor bit a row.
#include "plan.cuh"

// The block's share of the tiles of the probes `from` to `to`: `splits` blocks divide the chunks of each tile.
struct Share {
  int group = 0, cell = 0, first_rank = 0, members = 0, first_entry = 0, first_chunk = 0;

  __device__ __forceinline__ Share(const Table& table, Plan plan, const int* tile_groups, int from, int to, int splits) {
    const int tile = plan.first_tile(groups_in(table, from)) + blockIdx.x / splits;
    if (tile >= plan.first_tile(groups_in(table, to))) return;  // A surplus block has no members.
    group = tile_groups[tile], cell = group % table.cells;
    first_rank = (tile - plan.first_tile(group)) * TILE_QUERIES;
    first_entry = plan.first_entry(group) + first_rank;
    members = min(TILE_QUERIES, plan.first_entry(group + 1) - first_entry);
    first_chunk = blockIdx.x % splits * WARPS + threadIdx.x / 32;
  }
};

// From each query's first cell, `buckets[query][32 splits]` get the upper bounds of distinct rows.
extern "C" __global__ void __launch_bounds__(THREADS)
seed_buckets(Table table, const long long* totals, int* words, float* terms, const int* owners, const int* tile_groups,
             int pairs, int splits, float* buckets) {
  const Share share(table, Plan{totals}, tile_groups, 0, 1, splits);
  if (!share.members) return;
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
screen_cells(Table table, const long long* totals, int* words, float* terms, const int* owners, const int* tile_groups,
             int pairs, int from, int to, int splits, const float* seeds, int k, const float* keys, unsigned* masks) {
  const Plan plan = {totals};
  const Share share(table, plan, tile_groups, from, to, splits);
  if (!share.members) return;
  const Tile tile(table, {words, terms, pairs}, share.first_entry, share.members, share.cell);
  float limits[LANE_QUERIES];
#pragma unroll
  for (int i = 0; i < LANE_QUERIES; ++i) {
    const long long query = owners[tile.entry(i)];
    limits[i] = fminf(keys[query * k + k - 1], seeds ? seeds[query] : NO_THRESHOLD);
  }
  const int member = tile_member(threadIdx.x % 32 / 4);
  const long long first_mask = plan.first_mask(share.group, share.first_rank + member, tile.chunks());
  for (int chunk = share.first_chunk; chunk < tile.chunks(); chunk += splits * WARPS) {
    unsigned bits = 0;
    tile.bound(chunk, [&](int i, int r, float lower) { bits |= lower <= limits[i] ? 1u << (LANE_ROWS * i + r) : 0u; });
    bits = transpose_nibbles(bits);
    if (member < share.members) masks[first_mask + chunk] = bits;
  }
}
