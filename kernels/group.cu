// Getting a scan ready: its queries are admitted, and its pairs grouped by cell and coded.
#include "distance.cuh"
#include "plan.cuh"

constexpr long long FAR_BELOW_ZERO = -(1ll << 62);

// One team a query: copy it, as a unit vector if `spherical`, and empty its probes and results.
// A query with NaN or a magnitude above `largest` becomes zeros, and its count of rows stays negative.
extern "C" __global__ void __launch_bounds__(THREADS)
admit_queries(const float* given, int count, int dim, int spherical, float largest, float* queries,
              int nprobe, float* probe_keys, long long* probes, int k, float* keys, long long* ids, long long* scanned) {
  const long long query = thread_number() / TEAM;
  if (query >= count) return;
  const int lane = threadIdx.x % TEAM;
  const float* row = given + query * dim;
  unsigned refused = 0;
  for (int i = lane; i < dim; i += TEAM) refused |= !(fabsf(row[i]) <= largest);
  refused = team_or(refused);
  const float norm = spherical ? team_norm(row, dim) : 1.0f;
  for (int i = lane; i < dim; i += TEAM) queries[query * dim + i] = refused ? 0.0f : spherical ? divided(row[i], norm) : row[i];
  for (int i = lane; i < nprobe; i += TEAM) probe_keys[query * nprobe + i] = infinity(), probes[query * nprobe + i] = -1;
  for (int i = lane; i < k; i += TEAM) keys[query * k + i] = infinity(), ids[query * k + i] = -1;
  if (lane == 0) scanned[query] = refused ? FAR_BELOW_ZERO : 0;
}

// One thread a pair: its rank in its group, or -1 if there is nothing to scan. Adds to `scanned`, if given.
extern "C" __global__ void __launch_bounds__(THREADS)
rank_pairs(Table table, const long long* probes, int pairs, int width, int* counts, int* ranks, long long* scanned) {
  const long long pair = thread_number();
  if (pair >= pairs) return;
  const int cell = cell_of(probes, pair), rows = cell < 0 ? 0 : table.eligible[cell];
  ranks[pair] = rows ? atomicAdd(counts + group_of(table, pair % width, cell), 1) : -1;
  if (rows && scanned) atomicAdd(reinterpret_cast<unsigned long long*>(scanned) + pair / width, (unsigned long long)rows);
}

struct PlanMemory {
  long long sums[THREADS];
};
static_assert(sizeof(PlanMemory) <= SHARED_BYTES, "too much shared memory");

// One block for each kind of total. A thread adds up a stretch of groups, then writes it after the stretches before.
extern "C" __global__ void __launch_bounds__(THREADS) plan_groups(Table table, int width, const int* counts, long long* totals) {
  PlanMemory& memory = shared_memory<PlanMemory>();
  const int kind = blockIdx.x, groups = groups_in(table, width), me = threadIdx.x, stretch = groups / THREADS + 1;
  const int first = me * stretch, last = min(first + stretch, groups + 1);
  const auto amount = [&](int group) -> long long {
    if (group == groups) return 0;
    if (kind == MASK_TOTALS) return (long long)counts[group] * chunks_in(table.sizes[group % table.cells]);
    return kind == TILE_TOTALS ? (counts[group] + TILE_QUERIES - 1) / TILE_QUERIES : counts[group];
  };
  long long sum = 0;
  for (int group = first; group < last; ++group) sum += amount(group);
  memory.sums[me] = sum;
  __syncthreads();
  sum = 0;
  for (int before = 0; before < me; ++before) sum += memory.sums[before];
  for (int group = first; group < last; ++group) {
    totals[TOTALS * group + kind] = sum;
    sum += amount(group);
  }
}

// One warp a pair. Also records each entry's query and each tile's group.
extern "C" __global__ void __launch_bounds__(THREADS)
code_pairs(Table table, const float* queries, const long long* probes, const int* ranks, int width,
           const long long* totals, int* words, float* terms, int* owners, int* tile_groups, int pairs) {
  const long long pair = thread_number() / 32;
  if (pair >= pairs || ranks[pair] < 0) return;
  const Plan plan = {totals};
  const int cell = cell_of(probes, pair), query = (int)(pair / width), group = group_of(table, pair % width, cell);
  const int entry = plan.first_entry(group) + ranks[pair];
  code_query(table, queries + (long long)query * table.dim, cell, {words, terms, pairs}, entry);
  if (threadIdx.x % 32) return;
  owners[entry] = query;
  if (ranks[pair] % TILE_QUERIES == 0) tile_groups[plan.first_tile(group) + ranks[pair] / TILE_QUERIES] = group;
}
