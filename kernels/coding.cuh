// What the coders share. ivfkit/backend/cpu/coding.py gives the same bits, so its order of additions is kept:
// lane l of a warp takes components l, l + 32, and so on.
#ifndef IVFKIT_CODING_CUH
#define IVFKIT_CODING_CUH
#include "norms.cuh"
#include "stored.cuh"

// A row that is to be coded, as the key takes it.
class StoredRow {
 public:
  __device__ __forceinline__ StoredRow(const Table& table, int slot)
      : table_(table), slot_(slot), divide_(KEY == COSINE && table.norms), norm_(divide_ ? table.norms[slot] : 1.0f) {}

  __device__ __forceinline__ bool is_zero() const { return norm_ == 0.0f; }

  __device__ __forceinline__ float operator[](int i) const {
    const float value =
        with_row(table_.pages, table_.row_type, slot_, table_.dim, [&](const auto* row) { return (float)row[i]; });
    return divide_ ? divided(value, norm_) : value;
  }

  __device__ __forceinline__ void take_position(int position) const { table_.slots[position] = slot_; }

 private:
  const Table& table_;
  const int slot_;
  const bool divide_;
  const float norm_;
};

// By one warp.
struct Extent {
  float squared = 0.0f, largest = 0.0f, longest = 0.0f;  // The last is the most squared length of half a run.

  template <typename Residual>
  __device__ __forceinline__ Extent(int dim, Residual residual) {
    for (int first = 0; first < dim; first += RUN_COMPONENTS) {
      float half = 0.0f;
      for (int i = first + threadIdx.x % WARP; i < min(first + RUN_COMPONENTS, dim); i += WARP) {
        const float value = residual(i);
        largest = fmaxf(largest, fabsf(value)), half = __fmaf_rn(value, value, half);
      }
#pragma unroll
      for (int bit = WARP / 2; bit; bit /= 2)
        half += bit == 2 ? 0.0f : swapped<WARP>(half, bit);  // Bit 2 tells the halves apart.
      squared += half, longest = fmaxf(longest, half);
    }
    squared += swapped<WARP>(squared, 2);
  }

  // The least that keeps each code within LIMIT, and each half of a run within a length of HALF_RUN.
  template <int LIMIT, int HALF_RUN>
  __device__ __forceinline__ float scale() const {
    const float by_largest = fmaxf(max_over<WARP>(largest) * (float)(1.0 / LIMIT), SMALLEST_SCALE);
    return fmaxf(by_largest, sqrtf(max_over<WARP>(longest)) * (float)(1.0 / (HALF_RUN - 4)));
  }
};

// One warp calls `write(i, code)` for whole words, and returns the squared error.
template <typename Residual, typename Write>
__device__ __forceinline__ float quantise(const Table& table, float scale, Residual residual, Write write) {
  const float inverse = 1.0f / scale;
  float missed = 0.0f;
  for (int i = threadIdx.x % WARP; i < 4 * table.words; i += WARP) {
    const float value = i < table.dim ? residual(i) : 0.0f, rounded = __fmaf_rn(value, inverse, ROUNDER);
    const float left = __fmaf_rn(rounded - ROUNDER, -scale, value);
    missed = __fmaf_rn(left, left, missed);
    write(i, (signed char)__float_as_int(rounded));
  }
  return sum_over<WARP>(missed);
}

#endif
