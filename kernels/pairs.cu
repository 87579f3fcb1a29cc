// Getting a batch ready for the tile: choosing each query's cells, coding it for them, and listing the pairs by cell.
#include "best.cuh"
#include "pairing.cuh"

// One team a query, for a table of one cell.
extern "C" __global__ void __launch_bounds__(THREADS)
code_queries(Table table, Pairs pairs, const float* queries) {
  const long long query = thread_number() / TEAM;
  if (query >= pairs.queries) return;
  const Terms terms = code_query(table, queries + query * table.dim, table.origins, pairs.words_of(query),
                                 pairs.coded_words, pairs.sigmas, nullptr);
  if (team_lane() == 0) pairs.terms[query] = terms;
}

extern "C" __global__ void __launch_bounds__(THREADS)
pair_probes(Table table, Pairs pairs, const float* queries) { pair_query(table, pairs, queries); }

// The same, after setting the probes to the cells of least `centroid_keys`.
extern "C" __global__ void __launch_bounds__(THREADS)
pair_nearest(Table table, Pairs pairs, const float* queries, const float* centroid_keys, long long* pools) {
  const float* keys = centroid_keys + (long long)blockIdx.x * table.cells;
  Best best(pairs.width, pools);
  best.sweep(keys, table.cells, [&](const int* cells, int count, float above, float) {
    if ((int)threadIdx.x < count && keys[cells[threadIdx.x]] > above)
      best.offer(keys[cells[threadIdx.x]], cells[threadIdx.x]);
    best.settle();
  });
  best.write(nullptr, pairs.probes + (long long)blockIdx.x * pairs.width, true);
  __syncthreads();
  pair_query(table, pairs, queries);
}
