// The last step of a scan, one block a query: open the blocks whose bounds matter, and measure the rows that pass.
#include "best.cuh"
#include "pairs.cuh"

constexpr int BLOCKS_AT_ONCE = MOST_OFFERS / BLOCK_ROWS / (1 + SIGNS);  // Survivors' floors share their list.
constexpr int FLOORS_AT = MOST_OFFERS / 2;
constexpr int REFUSED = -1;

// By one warp: the eligible rows in a query's cells, or REFUSED if `given` holds NaN or a magnitude above `largest`.
__device__ __forceinline__ long long rows_scanned(const Table& table, const Pairs& pairs, const float* given,
                                                  float largest) {
  long long rows = 0;
  int refused = 0;
  for (int column = threadIdx.x; column < pairs.width; column += WARP) {
    const int cell = pairs.cell(blockIdx.x * pairs.width + column);
    rows += cell < 0 ? 0 : table.eligible[cell];
  }
  for (int i = threadIdx.x; given && i < table.dim; i += WARP)
    refused |= !(fabsf(given[(long long)blockIdx.x * table.dim + i]) <= largest);
  return max_over<WARP>(refused) ? REFUSED : sum_over<WARP>(rows);
}

// A whole search passes the caller's own queries as `given`, and its results start empty. A scan passes null,
// and merges into the results that it finds. Earlier kernels survive a query that is refused here.
//
// Signs take two launches. The first has `is_cutting`, ranks rows by the greater of floor and key, and writes only the
// k-th's value and id, to `cuts`. The second ranks the rows within that cut by key.
extern "C" __global__ void __launch_bounds__(THREADS, 5)
merge_blocks(Table table, Pairs pairs, const float* queries, const float* given, float largest, int k, long long* pools,
             float* all_keys, long long* all_ids, long long* scanned, long long* cuts, int is_cutting) {
  const int number = blockIdx.x;
  const float *query = queries + (long long)number * table.dim, *bounds = pairs.bounds + number * pairs.stride;
  float* keys = all_keys + (long long)number * k;
  long long* ids = all_ids + (long long)number * k;
  if (scanned && threadIdx.x < WARP) {
    const long long rows = rows_scanned(table, pairs, given, largest);
    if (threadIdx.x == 0) scanned[number] = rows;
  }

  Best best(k, pools);
  if (!given) best.resume(keys, ids);
  Places survivors = {&best.memory.spare_count};
  const bool is_zero = is_zero_query(query, table.dim);

  const bool is_cut = SIGNS && !is_cutting;
  const float cut = is_cut ? __int_as_float((int)cuts[2 * number]) : infinity();

  const auto open_block = [&](int index, float above, float up_to) {
    if (SIGNS && bounds[index] > cut) return;
    const int pair = pairs.pair_at(number, index), cell = pairs.cell(pair);
    const int in_cell = number * pairs.stride + index - pairs.first_bound(pair), block = table.starts[cell] + in_cell;
    const float2 two = bound_rows(table, block, pairs.words_of(pair), pairs.terms[pair]);
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      // The tile may round otherwise. No row may come due before its block does, or it would never be seen.
      const float bound = fmaxf(e ? two.y : two.x, bounds[index]);
      const int row = 2 * team_lane() + e, position = block * BLOCK_ROWS + row;
      if (above < bound && bound <= up_to && in_cell * BLOCK_ROWS + row < table.sizes[cell] &&
          !table.is_hidden(block, row)) {
        const int place = survivors.claim();
        best.memory.spare[place] = table.slots[position];
        if (SIGNS) best.memory.spare[FLOORS_AT + place] = __float_as_int(bound);
      }
    }
  };

  best.sweep(bounds, pairs.bounds_of(number), [&](const int* indices, int count, float above, float up_to) {
    int first = 0;
    do {
      for (int i = first + team_number(); i < min(first + BLOCKS_AT_ONCE, count); i += TEAMS)
        open_block(indices[i], above, fminf(fminf(up_to, cut), best.worst_key()));
      const int passed = survivors.close();
      for (int i = team_number(); i < passed; i += TEAMS) {
        const int slot = best.memory.spare[i];
        const long long id = table.ids[slot];
        const float key = is_zero ? ZERO_VECTOR_KEY : stored_key(table, query, slot);
        const float raised = SIGNS ? fmaxf(key, __int_as_float(best.memory.spare[FLOORS_AT + i])) : key;
        if (team_lane() == 0 && !(is_cut && precedes(cut, cuts[2 * number + 1], raised, id)))
          best.offer(is_cut ? key : raised, id);
      }
      best.settle();
    } while ((first += BLOCKS_AT_ONCE) < count);
  });
  if (!SIGNS || is_cut) return best.write(keys, ids, given);
  if (threadIdx.x == 0) cuts[2 * number] = __float_as_int(best.worst_key()), cuts[2 * number + 1] = best.worst_id();
}
