// Coding rows as bytes or floats, one warp each.
#include "coding.cuh"

// Writes the codes, scalars and base of `residual(i)` at `position`, and returns its squared length.
template <typename Residual>
__device__ __forceinline__ float code_row(const Table& table, int position, bool is_zero, Residual residual) {
  const int lane = threadIdx.x % WARP, block = position / BLOCK_ROWS, row = position % BLOCK_ROWS;
  const Extent extent(table.dim, residual);
  const float squared = extent.squared;
  int* words = table.block(block) + row;
  float scale = 1.0f, missed = 0.0f;
  if constexpr (DENSE) {
    for (int i = lane; i < table.dim; i += WARP) words[i * BLOCK_ROWS] = __float_as_int(residual(i));
  } else {
    scale = extent.scale<127, LONGEST_HALF_RUN>();
    missed = quantise(table, scale, residual, [&](int i, signed char code) {
      reinterpret_cast<unsigned char*>(words + i / 4 * BLOCK_ROWS)[i % 4] = code + 128;
    });
  }
  if (lane == 0) {
    const float error = table.at_least(missed), length = table.at_least(squared);
    table.scalars(block, SCALE)[row] = scale;
    table.scalars(block, ERROR)[row] = error + __fmul_rn(table.margin, length);
    table.scalars(block, LENGTH)[row] = length + error;
    table.bases[position] = KEY == IP ? 0.0f : (squared + is_zero) * (1.0f - table.margin);
  }
  return squared;
}

extern "C" __global__ void __launch_bounds__(THREADS, 8)
encode_rows(Table table, const int* slots, const int* cells, const int* positions, int count, float* squares) {
  const long long item = thread_number() / WARP;
  if (item >= count) return;
  const float* origin = table.origins + (long long)cells[item] * table.dim;
  const StoredRow row(table, slots[item]);
  const float squared = code_row(table, positions[item], row.is_zero(), [&](int i) { return row[i] - origin[i]; });
  if (threadIdx.x % WARP == 0) squares[item] = squared, row.take_position(positions[item]);
}

// Puts all the centroids in each cell of a table whose memory was not cleared. Also clears the round's tally.
extern "C" __global__ void __launch_bounds__(THREADS)
encode_centroids(Table table, const float* centroids, int count, long long* tally, long long tally_length) {
  clear(tally, tally_length);
  const int position = thread_number() / WARP, room = pieces_in(count, BLOCK_ROWS) * BLOCK_ROWS;
  const float* row = centroids + (long long)min(position % room, count - 1) * table.dim;
  const float* origin = table.origins + (long long)(position / room) * table.dim;
  code_row(table, position, false, [&](int i) { return row[i] - origin[i]; });
  if (position % room >= count && threadIdx.x % WARP == 0) table.bases[position] = infinity();
}
static_assert(BLOCK_ROWS % WARPS == 0, "encode_centroids has no surplus warps");
