// Coding a query for each of its probes, and listing those pairs by cell.
#ifndef IVFKIT_PAIRING_CUH
#define IVFKIT_PAIRING_CUH
#include "pairs.cuh"

// One block a query. `pairs.counts` starts as zeros.
__device__ __forceinline__ void pair_query(const Table& table, const Pairs& pairs, const float* queries,
                                           const float* routing_keys = nullptr) {
  const int query = blockIdx.x, first_pair = query * pairs.width;
  const auto blocks_in = [&](int column) {
    const int cell = column < pairs.width ? pairs.cell(first_pair + column) : -1;
    return cell >= 0 && table.eligible[cell] ? pieces_in(table.sizes[cell], BLOCK_ROWS) : 0;
  };
  if (threadIdx.x < WARP) {
    int next = query * pairs.stride;
    for (int first = 0; first < pairs.width; first += WARP) {
      const int column = first + threadIdx.x;
      int blocks = blocks_in(column);
      const int before = sum_before<WARP>(blocks);
      if (column < pairs.width) pairs.firsts[first_pair + column] = next + before;
      next += blocks;
    }
    if (threadIdx.x == 0) pairs.ends[query] = next;
  }
  for (int column = team_number(); column < pairs.width; column += TEAMS) {
    if (!blocks_in(column)) continue;
    const int pair = first_pair + column, cell = pairs.cell(pair);
    const float* origin = table.origins + (long long)cell * table.dim;
    const Terms terms = code_query(table, queries + (long long)query * table.dim, origin, pairs.words_of(pair),
                                   pairs.coded_words, pairs.sigmas, routing_keys ? routing_keys + cell : nullptr);
    if (team_lane()) continue;
    const int rank = atomicAdd(pairs.counts + cell, 1);
    pairs.terms[pair] = terms, pairs.members[(long long)cell * pairs.queries + rank] = pair;
    if (rank % TILE_QUERIES == 0) pairs.tiles[atomicAdd(pairs.counts + table.cells, 1)] = {cell, rank};
  }
}

#endif
