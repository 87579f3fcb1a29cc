// Where one round's (query, cell) pairs lie once they are grouped by cell.
#ifndef IVFKIT_PLAN_CUH
#define IVFKIT_PLAN_CUH
#include "tile.cuh"

// Three running totals over the cells, each of `cells + 1` values that start at zero.
struct Plan {
  const long long* totals;
  int cells;

  __device__ __forceinline__ int first_entry(int cell) const { return (int)totals[cell]; }
  __device__ __forceinline__ int first_tile(int cell) const { return (int)totals[cells + 1 + cell]; }

  // A pair has one word of survivor bits for each chunk of its cell.
  __device__ __forceinline__ long long first_mask(const Table& table, int cell, int rank) const {
    return totals[2 * (cells + 1) + cell] + (long long)rank * chunks_in(table.sizes[cell]);
  }

  __device__ __forceinline__ int cell_of_tile(int tile) const {
    int low = 0, high = cells;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (first_tile(middle) <= tile) low = middle; else high = middle;
    }
    return low;
  }
};

// Bit 4 g + r of a mask word stands for `chunk_row(g, r)`.
__device__ __forceinline__ int row_of_bit(int bit) { return chunk_row(bit / LANE_ROWS, bit % LANE_ROWS); }

#endif
