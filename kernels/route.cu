// The keys that the stopping rule goes by, from the table of the centroids. ivfkit/backend/cpu/routing.py says how.
#include "coding.cuh"
#include "distance.cuh"
#include "whole_block.cuh"

constexpr int QUERY_LIMIT = 63, QUERY_HALF_RUN = 136;  // `Avx2` in cpu/dot.py.
constexpr int ROUTE_WORDS = 5;                         // A coded query is a `Route`, and then its codes.

struct Route {
  float gain, own, on_error, on_length;
  int start;
};
static_assert(sizeof(Route) == 4 * ROUTE_WORDS, "the codes follow");

// One warp a query. Given `units`, codes the queries' unit vectors and leaves them there. Also clears `counts`.
extern "C" __global__ void __launch_bounds__(THREADS)
code_routes(Table table, const float* queries, int count, int* coded, float* units, int* counts, int counts_length) {
  clear(counts, counts_length);
  const long long number = thread_number() / WARP;
  if (number >= count) return;
  const float *query = queries + number * table.dim, norm = units ? team_norm(query, table.dim) : 1.0f;
  for (int i = threadIdx.x % WARP; units && i < table.dim; i += WARP)
    units[number * table.dim + i] = divided(query[i], norm);
  const auto residual = [&](int i) { return KEY == IP ? query[i] : divided(query[i], norm) - table.origins[i]; };

  int *record = coded + number * (ROUTE_WORDS + table.words), sum = 0;
  const Extent extent(table.dim, residual);
  const float scale = extent.scale<QUERY_LIMIT, QUERY_HALF_RUN>(), factor = KEY == IP ? -1.0f : -2.0f;
  const float missed = quantise(table, scale, residual, [&](int i, signed char code) {
    reinterpret_cast<signed char*>(record + ROUTE_WORDS)[i] = code, sum += code;
  });
  const float own = KEY == IP ? team_key(query, table.dim, [&](int i) { return table.origins[i]; }) : extent.squared;
  const Route route = {factor * scale, own, factor * table.at_least(extent.squared), factor * table.at_least(missed),
                       -128 * sum_over<WARP>(sum)};
  if (threadIdx.x % WARP == 0) *reinterpret_cast<Route*>(record) = route;
}

// One block a query. Each thread reads back only the keys that it wrote.
extern "C" __global__ void __launch_bounds__(THREADS, 5)
route_queries(Table table, const float* queries, const int* coded, float* all_keys) {
  const int cells = table.sizes[0], *record = coded + (long long)blockIdx.x * (ROUTE_WORDS + table.words);
  const Route route = *reinterpret_cast<const Route*>(record);
  const float* query = queries + (long long)blockIdx.x * table.dim;
  float *keys = all_keys + (long long)blockIdx.x * cells, least = infinity();
  const auto scalar = [&](int cell, int which) { return table.scalars(cell / BLOCK_ROWS, which)[cell % BLOCK_ROWS]; };
  for (int cell = threadIdx.x; cell < cells; cell += THREADS) {
    const int* words = table.block(cell / BLOCK_ROWS) + cell % BLOCK_ROWS;
    int dot = route.start;
#pragma unroll 4
    for (int w = 0; w < table.words; ++w) dot = dot_bytes(record[ROUTE_WORDS + w], words[w * BLOCK_ROWS], dot);
    keys[cell] = __fmaf_rn(__fmul_rn((float)dot, scalar(cell, SCALE)), route.gain, table.bases[cell] + route.own);
    least = fminf(least, keys[cell]);
  }
  least = over_block(least, [](float a, float b) { return fminf(a, b); });

  const bool is_zero = is_zero_query(query, table.dim);
  for (int first = TEAM * team_number(); first < cells; first += THREADS) {
    const int cell = min(first + team_lane(), cells - 1);
    const bool is_mine = first + team_lane() < cells;
    float key = is_mine ? keys[cell] : infinity();
    const float lower =
        __fmaf_rn(scalar(cell, ERROR), route.on_error, __fmaf_rn(scalar(cell, LENGTH), route.on_length, key));
    const int in_doubt = sum_over<TEAM>((is_mine && lower <= least) << team_lane());
    for (int lane = 0; in_doubt >> lane; ++lane) {
      if (!(in_doubt >> lane & 1)) continue;
      const float* centroid = reinterpret_cast<const float*>(table.pages[0]) + (long long)(first + lane) * table.dim;
      const float measured = team_key(query, table.dim, [&](int i) { return centroid[i]; });
      if (lane == team_lane()) key = measured;
    }
    if (is_mine) keys[cell] = is_zero ? ZERO_VECTOR_KEY : KEY == COSINE ? fminf(key, 4.0f) : key;
  }
}
