// Fused assignment: code 32 rows, screen every centroid once, verify the few that remain.
//
// Each lane sees one class of centroids and keeps, for each of its rows, the two lowest bounds.
// If only the lowest passes the threshold, that centroid is verified; if both do, the whole class
// is. So nothing can overflow, and no rows-by-centroids matrix exists.
#include "distance.cuh"
#include "tile.cuh"

constexpr int CLASSES = WARPS * 8;
constexpr int NO_CENTROID = -1, WHOLE_CLASS = -2;

struct AssignMemory {
  float thresholds[WARPS][TILE_QUERIES];
  int candidates[TILE_QUERIES][CLASSES];
};
static_assert(sizeof(AssignMemory) <= SHARED_BYTES, "too much shared memory");

__device__ __forceinline__ void verify_classes(const Table& table, const float* row, const int* candidates, float* key, int* label) {
  unsigned pending = 0;
  for (int c = threadIdx.x % TEAM; c < CLASSES; c += TEAM) pending |= (unsigned)(candidates[c] != NO_CENTROID) << c;
  float best_key = infinity();
  int best = NO_CENTROID;
  const auto consider = [&](int centroid) {
    const float found = team_key(table, row, centroid);
    if (precedes(found, centroid, best_key, best)) best_key = found, best = centroid;
  };
  for (pending = team_or(pending); pending; pending &= pending - 1) {
    const int c = __ffs(pending) - 1;
    if (candidates[c] != WHOLE_CLASS) {
      consider(candidates[c]);
      continue;
    }
    for (int n = 0;; ++n) {
      const int centroid = (c / 8 + n / LANE_ROWS * WARPS) * CHUNK_ROWS + chunk_row(c % 8, n % LANE_ROWS);
      if (centroid >= table.sizes[0]) break;
      consider(centroid);
    }
  }
  if (threadIdx.x % TEAM == 0) *key = best_key, *label = best;
}

extern "C" __global__ void __launch_bounds__(THREADS)
assign_rows(Table table, const float* rows, int count, int* words, float* terms, float* keys, int* labels) {
  AssignMemory& memory = shared_memory<AssignMemory>();
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4;
  const int first = blockIdx.x * TILE_QUERIES, members = min(TILE_QUERIES, count - first);
  const Entries entries = {words, terms, count};
  for (int m = warp; m < members; m += WARPS) code_query(table, rows + (long long)(first + m) * table.dim, 0, entries, first + m);
  __syncthreads();

  const Tile tile(table, entries, first, members, 0);
  float lowest[LANE_QUERIES], second[LANE_QUERIES];
  int lowest_at[LANE_QUERIES];
#pragma unroll
  for (int i = 0; i < LANE_QUERIES; ++i) lowest[i] = second[i] = infinity(), lowest_at[i] = 0;
  for (int chunk = warp; chunk < tile.chunks(); chunk += WARPS) {
    tile.bound(chunk, [&](int i, int r, float lower) {
      second[i] = fminf(second[i], fmaxf(lowest[i], lower));
      lowest_at[i] = lower < lowest[i] ? tile.position(chunk, r) : lowest_at[i];
      lowest[i] = fminf(lowest[i], lower);
    });
  }
#pragma unroll
  for (int i = 0; i < LANE_QUERIES; ++i) {
    const float upper = tile.upper_bound(i, lowest_at[i], lowest[i]);
    const float least = across_lanes(WHOLE_WARP, 16, 4, upper, [](float a, float b) { return fminf(a, b); });
    if (g == 0) memory.thresholds[warp][tile_member(i)] = least;
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < LANE_QUERIES; ++i) {
    float threshold = NO_THRESHOLD;
    for (int w = 0; w < WARPS; ++w) threshold = fminf(threshold, memory.thresholds[w][tile_member(i)]);
    memory.candidates[tile_member(i)][warp * 8 + g] =
        second[i] <= threshold ? WHOLE_CLASS : lowest[i] <= threshold ? lowest_at[i] : NO_CENTROID;
  }
  __syncthreads();

  for (int m = threadIdx.x / TEAM; m < members; m += TEAMS)
    verify_classes(table, rows + (long long)(first + m) * table.dim, memory.candidates[m], keys + first + m, labels + first + m);
}
