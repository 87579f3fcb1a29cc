// The screen of one bit a dimension, in place of screen.cuh. ivfkit/backend/signs.py describes it.
// Unlike those of 8-bit codes, its floors decide answers, so they have the CPU's bits.
#ifndef IVFKIT_SIGNS_CUH
#define IVFKIT_SIGNS_CUH
#include "distance.cuh"
#include "rotation.cuh"

constexpr float LOWEST_FLOOR = -3.402823466e38f;

struct alignas(16) Terms {
  float gain, key, allowance;
  int sum : 31;  // Of the query's codes.
  unsigned is_folded : 1;
};

// One team codes a query for the cell at `origin`, whose key it measures unless that is `known`.
// `words` takes a byte a component, and then has room to rotate in.
__device__ __forceinline__ Terms code_query(const Table& table, const float* query, const float* origin, int* words,
                                            int, float sigmas, const float* known) {
  const int width = 32 * table.words;
  float* rotated = reinterpret_cast<float*>(words) + width / 4;
  const auto scale_against = [&](const float* point) {
    rotate(table, [&](int i) { return KEY == IP ? query[i] : query[i] - point[i]; }, rotated);
    float largest = 0.0f;
    for (int i = team_lane(); i < width; i += TEAM) largest = fmaxf(largest, fabsf(rotated[i]));
    return query_scale(max_over<TEAM>(largest));
  };
  const float key = known                             ? *known
                    : is_zero_query(query, table.dim) ? ZERO_VECTOR_KEY
                                                      : team_key(query, table.dim, [&](int i) { return origin[i]; });
  float scale = scale_against(table.frame);
  const bool is_own = KEY != IP && key < least_key_served(query_noise(scale, width));
  if (is_own) scale = scale_against(origin);

  const float inverse = 1.0f / scale;
  int sum = 0, squares = 0;
  for (int i = team_lane(); i < width; i += TEAM) {
    const signed char code = __float_as_int(__fmaf_rn(rotated[i], inverse, ROUNDER));
    reinterpret_cast<signed char*>(words)[i] = code, sum += code, squares += code * code;
  }
  const float squared = KEY == IP ? __fmul_rn(__fmul_rn(scale, scale), (float)sum_over<TEAM>(squares)) : key;
  const float factor = KEY == IP ? 1.0f : 2.0f;
  return {-factor * scale, key, allowance(squared, query_noise(scale, width), factor * sigmas), sum_over<TEAM>(sum),
          !is_own};
}

// One team finds the floors of a block's rows. Lane l gets those of rows 2 l and 2 l + 1.
__device__ __forceinline__ float2 bound_rows(const Table& table, int block, const int* query, Terms terms) {
  const unsigned short* bytes = reinterpret_cast<const unsigned short*>(table.block(block)) + team_lane();
  const auto as_bytes = [](unsigned bits) { return (bits & 15) * 0x00204081u & 0x01010101u; };
  int2 sums = {0, 0};
#pragma unroll 4
  for (int b = 0; b < 4 * table.words; ++b) {
    const unsigned two = bytes[b * TEAM];
    const int2 codes = reinterpret_cast<const int2*>(query)[b];
    sums.x = dot_bytes(codes.x, as_bytes(two), dot_bytes(codes.y, as_bytes(two >> 4), sums.x));
    sums.y = dot_bytes(codes.x, as_bytes(two >> 8), dot_bytes(codes.y, as_bytes(two >> 12), sums.y));
  }
  const auto floor_of = [&](int sum, int row) {
    const float base = table.bases[(long long)block * BLOCK_ROWS + row];
    const float constant = (terms.is_folded ? table.scalars(block, FOLDED)[row] : base) + terms.key;
    const float scaled = __fmaf_rn((float)(2 * sum - terms.sum), terms.gain, -terms.allowance);
    const float floor = fmaxf(__fmaf_rn(table.scalars(block, FACTOR)[row], scaled, constant), LOWEST_FLOOR);
    return base < infinity() ? floor : infinity();
  };
  return {floor_of(sums.x, 2 * team_lane()), floor_of(sums.y, 2 * team_lane() + 1)};
}

#endif
