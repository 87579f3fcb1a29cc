// Coding rows as signs, one team each. ivfkit/backend/cpu/signs/coding.py gives the same bits, so there are sixteen
// partial sums, of which a lane holds two.
#include "coding.cuh"
#include "rotation.cuh"

// `scratch` has room for two rotated vectors a row.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
encode_signs(Table table, const int* slots, const int* cells, const int* positions, int count, float* squares,
             float* scratch) {
  const long long item = thread_number() / TEAM;
  if (item >= count) return;
  const int position = positions[item], block = position / BLOCK_ROWS, row = position % BLOCK_ROWS;
  const float* origin = table.origins + (long long)cells[item] * table.dim;
  const StoredRow stored(table, slots[item]);
  float *residual = scratch + item * 64 * table.words, *offset = residual + 32 * table.words;
  rotate(table, [&](int i) { return stored[i] - origin[i]; }, residual);
  rotate(table, [&](int i) { return origin[i] - table.frame[i]; }, offset);

  float squared[2] = {}, magnitudes[2] = {}, product[2] = {};
  for (int first = 0; first < 4 * table.words; first += 2) {
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const float value = residual[TEAM * (first + e) + team_lane()], shift = offset[TEAM * (first + e) + team_lane()];
      squared[e] = __fmaf_rn(value, value, squared[e]), magnitudes[e] += fabsf(value);
      product[e] += value > 0.0f ? shift : -shift;
      const int signs = sum_over<TEAM>((value > 0.0f) << team_lane());
      if (team_lane() == 0)
        reinterpret_cast<unsigned char*>(table.block(block))[(first + e) * BLOCK_ROWS + row] = signs;
    }
  }
  const auto total = [](const float (&sums)[2]) { return sum_over<TEAM>(sums[0] + sums[1]); };
  const float square = total(squared), factor = row_factor(square, total(magnitudes));
  const float base = square + stored.is_zero(), folded = base + __fmul_rn(factor + factor, total(product));
  if (team_lane()) return;
  table.scalars(block, FACTOR)[row] = factor, table.scalars(block, FOLDED)[row] = KEY == IP ? 0.0f : folded;
  table.bases[position] = KEY == IP ? 0.0f : base, squares[item] = square;
  stored.take_position(position);
}
