// Where a scan's (query, cell) pairs lie once they are grouped.
//
// A query's probes fall into stages: its first cell, the next three, and the rest. A group is the
// pairs of one stage and one cell, so that earlier stages can tighten the thresholds of later ones.
#ifndef IVFKIT_PLAN_CUH
#define IVFKIT_PLAN_CUH
#include "tile.cuh"

constexpr int LAST_STAGE_FROM = 4;
constexpr int ENTRY_TOTALS = 0, TILE_TOTALS = 1, MASK_TOTALS = 2, TOTALS = 3;

__device__ __forceinline__ int stage_of(int column) { return (column > 0) + (column >= LAST_STAGE_FROM); }

// With no probes, every query scans cell 0.
__device__ __forceinline__ int cell_of(const long long* probes, long long pair) { return probes ? (int)probes[pair] : 0; }

__device__ __forceinline__ int group_of(const Table& table, int column, int cell) {
  return stage_of(column) * table.cells + cell;
}

// The groups that hold the first `columns` probes.
__device__ __forceinline__ int groups_in(const Table& table, int columns) {
  return columns ? (stage_of(columns - 1) + 1) * table.cells : 0;
}

// Running totals over the groups, interleaved, that start at zero and end with the grand totals.
struct Plan {
  const long long* totals;

  __device__ __forceinline__ int first_entry(int group) const { return (int)totals[TOTALS * group + ENTRY_TOTALS]; }
  __device__ __forceinline__ int first_tile(int group) const { return (int)totals[TOTALS * group + TILE_TOTALS]; }

  // A pair has one word of survivor bits for each chunk of its cell.
  __device__ __forceinline__ long long first_mask(int group, int rank, int chunks) const {
    return totals[TOTALS * group + MASK_TOTALS] + (long long)rank * chunks;
  }
};

// Bit 4 g + r of a mask word stands for `chunk_row(g, r)`.
__device__ __forceinline__ int row_of_bit(int bit) { return chunk_row(bit / LANE_ROWS, bit % LANE_ROWS); }

#endif
