// The distance function, which decides every result. ivfkit/backend/cpu/distance.py gives the same bits.
#ifndef IVFKIT_DISTANCE_CUH
#define IVFKIT_DISTANCE_CUH
#include "table.cuh"

// A team of eight neighbouring lanes measures one pair; each lane owns one partial sum.
constexpr int TEAM = 8;
constexpr int TEAMS = THREADS / TEAM;

__device__ __forceinline__ unsigned team_lanes() { return 0xffu << (threadIdx.x & 24); }

__device__ __forceinline__ unsigned team_or(unsigned bits) {
  return across_lanes(team_lanes(), 4, 1, bits, [](unsigned a, unsigned b) { return a | b; });
}

// In double, where no float square overflows or underflows.
__device__ __forceinline__ float team_norm(const float* row, int dim) {
  double sum = 0.0;
  for (int i = threadIdx.x % TEAM; i < dim; i += TEAM) sum += (double)row[i] * row[i];
  const double length = sqrt(across_lanes(team_lanes(), 4, 1, sum, [](double a, double b) { return a + b; }));
  return length >= 0x1p-126 ? (float)length : 0.0f;
}

// A component of a unit vector, or of zeros if the norm is 0.
__device__ __forceinline__ float divided(float value, float norm) { return __fdiv_rn(value, norm == 0.0f ? infinity() : norm); }

__device__ __forceinline__ float team_key(const Table& table, const float* query, int slot) {
  const float* row = stored_row(table.pages, slot, table.dim);
  const int lane = threadIdx.x % TEAM;
  const auto add = [](float a, float b) { return __fadd_rn(a, b); };
  float sum = 0.0f;
  if (table.key == IP) {
    for (int i = lane; i < table.dim; i += TEAM) sum = __fmaf_rn(query[i], row[i], sum);
    return __fsub_rn(0.0f, across_lanes(team_lanes(), 4, 1, sum, add));
  }
  const float norm = table.norms ? table.norms[slot] : 1.0f;
  if (norm == 0.0f) return 2.0f;
  bool has_direction = false;
#pragma unroll 4
  for (int i = lane; i < table.dim; i += TEAM) {
    const float difference = __fsub_rn(query[i], table.norms ? __fdiv_rn(row[i], norm) : row[i]);
    sum = __fmaf_rn(difference, difference, sum);
    has_direction |= query[i] != 0.0f;
  }
  sum = across_lanes(team_lanes(), 4, 1, sum, add);
  if (table.key == L2) return sum;
  return team_or(has_direction) ? fminf(sum, 4.0f) : 2.0f;
}

// Ids compare unsigned, so that -1 follows every real one.
__device__ __forceinline__ bool precedes(float key, long long id, float other_key, long long other_id) {
  return key < other_key || (key == other_key && (unsigned long long)id < (unsigned long long)other_id);
}

#endif
