// The rotation that `frame_around` in ivfkit/backend/signs.py describes, by one team.
// Lane l touches only components l, l + 8, and so on, so the team never waits for memory that it shares.
#ifndef IVFKIT_ROTATION_CUH
#define IVFKIT_ROTATION_CUH
#include "table.cuh"

constexpr int ROUNDS = 3, FACTOR = 0, FOLDED = 1;

__device__ __forceinline__ void butterfly(float& low, float& high) {
  const float sum = low + high;
  high = low - high, low = sum;
}

// Writes the rotation of `component(i)`, padded with zeros to 32 floats for each word of a code.
template <typename Component>
__device__ __forceinline__ void rotate(const Table& table, Component component, float* vector) {
  const int width = 32 * table.words;
  int span = 32;
  while (2 * span <= width) span *= 2;
  for (int i = team_lane(); i < width; i += TEAM) vector[i] = i < table.dim ? component(i) : 0.0f;
  for (int round = 0; round < ROUNDS; ++round) {
    const int first = round % 2 * (width - span);
    for (int i = team_lane(); i < width; i += TEAM) {
      float value = __fmul_rn(vector[i], table.frame[(1 + round) * width + i]);
      for (int gap = 1; gap < TEAM && first <= i && i < first + span; gap *= 2)
        value = swapped<TEAM>(value, gap) + (i & gap ? -value : value);
      vector[i] = value;
    }
    for (int gap = TEAM; gap < span; gap *= 2)
      for (int n = team_lane(); n < span / 2; n += TEAM)
        butterfly(vector[first + n + (n & -gap)], vector[first + n + (n & -gap) + gap]);
    for (int i = team_lane(); span < width && i < width / 2; i += TEAM) butterfly(vector[i], vector[i + width / 2]);
  }
}

#endif
