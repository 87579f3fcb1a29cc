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

// One team a row, in double, where no float square overflows or underflows.
extern "C" __global__ void __launch_bounds__(THREADS) row_norms(const float* rows, int count, int dim, float* norms) {
  const long long row = thread_number() / TEAM;
  if (row >= count) return;
  double sum = 0.0;
  for (int i = threadIdx.x % TEAM; i < dim; i += TEAM) sum += (double)rows[row * dim + i] * rows[row * dim + i];
  const double length = sqrt(across_lanes(team_lanes(), 4, 1, sum, [](double a, double b) { return a + b; }));
  if (threadIdx.x % TEAM == 0) norms[row] = length >= 0x1p-126 ? (float)length : 0.0f;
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
      [&](int i) { return __fsub_rn(!table.norms ? row[i] : norm == 0.0f ? 0.0f : __fdiv_rn(row[i], norm), origin[i]); },
      [&](int w, int word) { target[w * BLOCK_ROWS] = word; });
  if (threadIdx.x % 32) return;
  int* scalars = target + table.words * BLOCK_ROWS;
  scalars[0] = __float_as_int(coded.scale);
  scalars[BLOCK_ROWS] = __float_as_int(coded.error + table.margin * coded.length);
  scalars[2 * BLOCK_ROWS] = __float_as_int(coded.length + coded.error);
  table.bases[position] = table.metric == IP ? 0.0f : (coded.squared + (norm == 0.0f)) * (1.0f - table.margin);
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
