// The two rounds of the stopping rule, one block a query. Its arithmetic comes from ivfkit/backend/stopping.py.
#include "pairing.cuh"
#include "whole_block.cuh"

struct Rule {
  const float* spreads;
  long long first_rows, limit;
  double softness, lean, wariness, core, sigmas;
};
static_assert(sizeof(Rule) == 64, "Rule must match RULE in stopping.py");

constexpr int TOO_WIDE = -2;  // In place of the rows scanned, for a query that wants more cells than it has room for.

// The least or the sum of `term(cell)` over the cells that hold eligible rows.
template <typename Term>
__device__ __forceinline__ float least_of_cells(const Table& table, Term term) {
  float found = infinity();
  for (int cell = threadIdx.x; cell < table.cells; cell += THREADS)
    if (table.eligible[cell]) found = fminf(found, term(cell));
  return over_block(found, [](float a, float b) { return fminf(a, b); });
}

template <typename Term>
__device__ __forceinline__ long long sum_of_cells(const Table& table, Term term) {
  long long total = 0;
  for (int cell = threadIdx.x; cell < table.cells; cell += THREADS)
    if (table.eligible[cell]) total += term(cell, (long long)table.eligible[cell]);
  return over_block(total, [](long long a, long long b) { return a + b; });
}

// Lists the wanted cells as the query's probes, as far as there is room, and tells the first warp how many there are.
template <typename Wanted>
__device__ __forceinline__ int list_cells(const Table& table, const Pairs& pairs, Wanted wanted) {
  long long* probes = pairs.probes + (long long)blockIdx.x * pairs.width;
  int listed = 0;
  if (threadIdx.x < WARP) {
    for (int first = 0; first < table.cells; first += WARP) {
      const int cell = first + threadIdx.x, is_wanted = cell < table.cells && table.eligible[cell] && wanted(cell);
      int count = is_wanted;
      const int place = listed + sum_before<WARP>(count);
      if (is_wanted && place < pairs.width) probes[place] = cell;
      listed += count;
    }
    for (int place = listed + threadIdx.x; place < pairs.width; place += WARP) probes[place] = -1;
  }
  __syncthreads();
  return listed;
}

// `reached` takes the key of the last cell, or NaN if the cells do not fit. A query of NaN reaches none.
extern "C" __global__ void __launch_bounds__(THREADS, 5)
pair_first_round(Table table, Pairs pairs, Rule rule, const float* queries, const float* centroid_keys,
                 float* reached) {
  const float* keys = centroid_keys + (long long)blockIdx.x * table.cells;
  float last = -infinity();
  for (long long rows = 0; rows < rule.first_rows && last < infinity();) {
    last = least_of_cells(table, [&](int cell) { return keys[cell] > last ? keys[cell] : infinity(); });
    rows += sum_of_cells(table, [&](int cell, long long size) { return keys[cell] == last ? size : 0; });
  }
  const int count = list_cells(table, pairs, [&](int cell) { return keys[cell] <= last; });
  if (threadIdx.x == 0) reached[blockIdx.x] = count > pairs.width ? __int_as_float(0x7fc00000) : last;
  pair_query(table, pairs, queries, keys);
}

extern "C" __global__ void __launch_bounds__(THREADS, 5)
pair_second_round(Table table, Pairs pairs, Rule rule, const float* queries, const float* centroid_keys,
                  const float* reached, int k, const float* found_keys, long long* scanned) {
  const float *keys = centroid_keys + (long long)blockIdx.x * table.cells, *spreads = rule.spreads;
  const float last = reached[blockIdx.x], worst = found_keys[(blockIdx.x + 1ll) * k - 1];
  const float spread = least_of_cells(table, [&](int cell) { return keys[cell] == last ? spreads[cell] : infinity(); });
  const double length = KEY == IP ? team_norm(queries + (long long)blockIdx.x * table.dim, table.dim) : 1.0f;
  const double factor = times(strangeness(last, spread, rule.wariness), inwardness(last, rule.core));
  const double scale = KEY == IP ? product_scale(worst, last, times(length, (double)spread))
                                 : times(distance_scale(worst, last, spread), factor);
  const float sharp = sharpness(scale, rule.softness), lean = times(KEY == IP ? -length : length, rule.lean);

  const auto own = [&](int cell) { return standing(keys[cell], spreads[cell], lean); };
  const float best = least_of_cells(table, [&](int cell) { return keys[cell] >= last ? own(cell) : infinity(); });
  const float leader = mark(best, worst, KEY == IP ? last : (double)last + spread);
  const auto steps = [&](int cell) { return steps_behind(own(cell), leader, sharp); };
  const long long chances = sum_of_cells(table, [&](int cell, long long size) { return size * chance(steps(cell)); });
  const long long flat = flatness(chances, sum_of_cells(table, [](int, long long size) { return size; }));
  const auto wanted = [&](int cell) { return keys[cell] > last && score(steps(cell), flat) <= rule.limit; };

  const long long rows = sum_of_cells(table, [&](int cell, long long size) { return wanted(cell) ? size : 0; });
  const bool fits = list_cells(table, pairs, wanted) <= pairs.width && last == last;
  if (threadIdx.x == 0 && !table.more && scanned[blockIdx.x] >= 0)
    scanned[blockIdx.x] = fits ? scanned[blockIdx.x] + rows : TOO_WIDE;
  pair_query(table, pairs, queries, keys);
}
