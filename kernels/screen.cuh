// The screen: a coded query, and the lower bound that it gives on each row's key. docs/exactness.md has the proof.
//
//   8-bit rows   key >= floor + base + gain * scale * (start + query codes . row bytes)
//   float rows   key >= floor + base + gain * (query . row) + on_length * length
//
// Every row's scale keeps its codes' length and error under fixed limits, so `start` can allow for both.
#ifndef IVFKIT_SCREEN_CUH
#define IVFKIT_SCREEN_CUH
#include "distance.cuh"

struct alignas(16) Terms {
  float gain, floor, on_length;
  int start;
};

// Components 4 w to 4 w + 3, with zeros past the end.
__device__ __forceinline__ void load_four(const float* vector, int w, int dim, float (&values)[4]) {
  if ((reinterpret_cast<unsigned long long>(vector) | 4 * dim) % 16 == 0 && 4 * w < dim) {
    const float4 four = reinterpret_cast<const float4*>(vector)[w];
    values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
    return;
  }
#pragma unroll
  for (int e = 0; e < 4; ++e) values[e] = 4 * w + e < dim ? vector[4 * w + e] : 0.0f;
}

// One team codes a query for the cell at `origin`, into `length` words that end in zeros.
__device__ __forceinline__ Terms code_query(const Table& table, const float* query, const float* origin, int* words,
                                            int length, float = 0.0f, const float* = nullptr) {
  float from[4], to[4];
  const auto load = [&](int w) { load_four(query, w, table.dim, to), load_four(origin, w, table.dim, from); };
  const auto residual = [&](int e) { return KEY == IP ? to[e] : to[e] - from[e]; };

  float largest = 0.0f, squared = 0.0f, absolute = 0.0f, product = 0.0f, magnitude = 0.0f;
  for (int w = team_lane(); 4 * w < table.dim; w += TEAM) {
    load(w);
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const float value = residual(e);
      largest = fmaxf(largest, fabsf(value)), squared = __fmaf_rn(value, value, squared), absolute += fabsf(value);
      product -= to[e] * from[e], magnitude += fabsf(to[e] * from[e]);
      if (DENSE) words[4 * w + e] = __float_as_int(value);
    }
  }
  squared = sum_over<TEAM>(squared);
  const float own = KEY == IP ? sum_over<TEAM>(product) : squared + is_zero_query(query, table.dim);
  const float rounding =
      table.margin * (KEY == IP ? sum_over<TEAM>(magnitude) : own) + table.length_floor * table.length_floor;
  const float factor = KEY == IP ? -1.0f : -2.0f, on_length = KEY == IP ? table.margin * table.at_least(squared) : 0.0f;
  if (DENSE) return {factor, own - rounding, -on_length, 0};

  const float scale = fmaxf(max_over<TEAM>(largest) / 127.0f, SMALLEST_SCALE), inverse = 1.0f / scale;
  float missed = 0.0f;
  int sum = 0;
  for (int w = team_lane(); w < length; w += TEAM) {
    load(w);
    unsigned packed = 0;
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const float rounded = __fmaf_rn(residual(e), inverse, ROUNDER),
                  left = __fmaf_rn(rounded - ROUNDER, -scale, residual(e));
      missed = __fmaf_rn(left, left, missed);
      packed |= (__float_as_int(rounded) & 0xffu) << 8 * e;
    }
    words[w] = packed, sum = dot_bytes(packed, 0x01010101, sum);
  }
  // In units of a row's scale: the longest that its codes can be, and how far the true dot product can be from theirs.
  const float longest = LONGEST_HALF_RUN * sqrtf(2.0f * pieces_in(table.dim, RUN_COMPONENTS));
  const float unknown = 0.501f * (1.0f + table.margin) * sum_over<TEAM>(absolute) +
                        (table.at_least(sum_over<TEAM>(missed)) + 2.0f * on_length) * longest;
  const int allowance = (int)fminf(unknown * inverse, 0x1p28f) + 3;  // The cap only meets queries that will be refused.
  return {factor * scale, own - rounding, 0.0f, allowance - 128 * sum_over<TEAM>(sum)};
}

// One team bounds a block's rows. Lane l gets those of rows 2 l and 2 l + 1.
__device__ __forceinline__ float2 bound_rows(const Table& table, int block, const int* query, Terms terms) {
  static_assert(BLOCK_ROWS == 2 * TEAM, "a lane takes two rows");
  const int2* rows = reinterpret_cast<const int2*>(table.block(block)) + team_lane();
  int2 sums = {terms.start, terms.start};
  const auto add = [](int query, int row, int sum) {
    return DENSE ? __float_as_int(__fmaf_rn(__int_as_float(query), __int_as_float(row), __int_as_float(sum)))
                 : dot_bytes(query, row, sum);
  };
#pragma unroll 2
  for (int w = 0; w < table.words; w += 4) {  // Past the last word, the query's zeros meet the rows' scalars.
    const int4 four = *reinterpret_cast<const int4*>(query + w);
    const int words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const int2 two = rows[(w + e) * TEAM];
      sums = {add(words[e], two.x, sums.x), add(words[e], two.y, sums.y)};
    }
  }
  const float2 scalars = reinterpret_cast<const float2*>(table.scalars(block, DENSE ? LENGTH : SCALE))[team_lane()];
  const float2 bases = reinterpret_cast<const float2*>(table.bases)[(long long)block * TEAM + team_lane()];
  const auto bound = [&](int sum, float scalar, float base) {
    if (DENSE)
      return __fmaf_rn(__int_as_float(sum), terms.gain, __fmaf_rn(scalar, terms.on_length, base)) + terms.floor;
    return __fmaf_rn((float)sum * scalar, terms.gain, base) + terms.floor;
  };
  return {bound(sums.x, scalars.x, bases.x), bound(sums.y, scalars.y, bases.y)};
}

#endif
