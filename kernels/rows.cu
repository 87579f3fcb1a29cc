// Kernels that pass over rows once: checking, measuring, copying and coding them.
#include "coding.cuh"
#include "distance.cuh"

// Compares bits, in which NaN is above infinity. `extremes` starts as zeros, and ends as the
// largest magnitude and the complement of the smallest above zero.
extern "C" __global__ void __launch_bounds__(THREADS)
magnitudes(const float* values, long long count, unsigned* extremes) {
  unsigned largest = 0, complement = ~0x7f800000u;
  for (long long i = thread_number(); i < count; i += (long long)gridDim.x * THREADS) {
    const unsigned bits = __float_as_int(values[i]) & 0x7fffffff;
    largest = max(largest, bits);
    if (bits) complement = max(complement, ~bits);
  }
  const auto greater = [](unsigned a, unsigned b) { return max(a, b); };
  largest = across_lanes(WHOLE_WARP, 16, 1, largest, greater);
  complement = across_lanes(WHOLE_WARP, 16, 1, complement, greater);
  if (threadIdx.x % 32 == 0) atomicMax(extremes, largest), atomicMax(extremes + 1, complement);
}

// One team a row. Writes whichever of `norms` and `units` is given.
extern "C" __global__ void __launch_bounds__(THREADS)
normalise_rows(const float* rows, int count, int dim, float* norms, float* units) {
  const long long row = thread_number() / TEAM;
  if (row >= count) return;
  const float norm = team_norm(rows + row * dim, dim);
  if (norms && threadIdx.x % TEAM == 0) norms[row] = norm;
  for (int i = threadIdx.x % TEAM; units && i < dim; i += TEAM) units[row * dim + i] = divided(rows[row * dim + i], norm);
}

// One warp a row: count the values within its limit. Given `ends`, the running total of those counts, list them.
extern "C" __global__ void __launch_bounds__(THREADS)
list_within(const float* values, int rows, int columns, const float* limits, long long* counts, const long long* ends,
            long long* flat, long long* places) {
  const long long row = thread_number() / 32;
  if (row >= rows) return;
  const int lane = threadIdx.x % 32;
  int before = 0;
  for (int first = 0; first < columns; first += 32) {
    const long long at = row * columns + first + lane;
    const bool passes = first + lane < columns && values[at] <= limits[row];
    const unsigned passing = warp_sum((unsigned)passes << lane);
    const int place = before + __popc(passing & ((1u << lane) - 1));
    if (ends && passes) flat[ends[row] - counts[row] + place] = at, places[ends[row] - counts[row] + place] = place;
    before += __popc(passing);
  }
  if (!ends && lane == 0) counts[row] = before;
}

// One warp a row. Copies bits, so that subnormal values are kept.
extern "C" __global__ void __launch_bounds__(THREADS)
copy_rows(const long long* pages, const int* slots, int count, int dim, int into_store, float* rows) {
  const long long row = thread_number() / 32;
  if (row >= count) return;
  int* stored = reinterpret_cast<int*>(stored_row(pages, slots[row], dim));
  int* loose = reinterpret_cast<int*>(rows + row * dim);
  for (int i = threadIdx.x % 32; i < dim; i += 32) {
    if (into_store) stored[i] = loose[i]; else loose[i] = stored[i];
  }
}

// One warp a row.
extern "C" __global__ void __launch_bounds__(THREADS)
encode_rows(Table table, const int* slots, const int* cells, const int* positions, int count, float* squares) {
  const long long item = thread_number() / 32;
  if (item >= count) return;
  const int slot = slots[item], position = positions[item];
  const float* row = stored_row(table.pages, slot, table.dim);
  const float* origin = table.origins + (long long)cells[item] * table.dim;
  const float norm = table.norms ? table.norms[slot] : 1.0f;
  int* target = words_of(table, position);
  const Coded coded = code_vector(
      table, table.words,
      [&](int i) { return __fsub_rn(table.norms ? divided(row[i], norm) : row[i], origin[i]); },
      [&](int w, int word) { target[w * BLOCK_ROWS] = word; });
  if (threadIdx.x % 32) return;
  int* scalars = target + table.words * BLOCK_ROWS;
  scalars[0] = __float_as_int(coded.scale);
  scalars[BLOCK_ROWS] = __float_as_int(coded.error + table.margin * coded.length);
  scalars[2 * BLOCK_ROWS] = __float_as_int(coded.length + coded.error);
  table.bases[position] = table.key == IP ? 0.0f : (coded.squared + (norm == 0.0f)) * (1.0f - table.margin);
  table.slots[position] = slot;
  squares[item] = coded.squared;
}

// One team a pair of query and centroid.
extern "C" __global__ void __launch_bounds__(THREADS)
all_keys(Table table, const float* queries, int centroids, long long pairs, float* keys) {
  for (long long pair = thread_number() / TEAM; pair < pairs; pair += (long long)gridDim.x * TEAMS) {
    const float key = team_key(table, queries + pair / centroids * table.dim, (int)(pair % centroids));
    if (threadIdx.x % TEAM == 0) keys[pair] = key;
  }
}
