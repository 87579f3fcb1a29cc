// The table of coded rows, which ivfkit/backend/table.py describes.
#ifndef IVFKIT_TABLE_CUH
#define IVFKIT_TABLE_CUH
#include "threads.cuh"

constexpr int BLOCK_ROWS = 16, PAGE_ROWS = 64;
constexpr int SCALE = 0, ERROR = 1, LENGTH = 2;  // A row's scalars, in the words after its codes.
constexpr int RUN_COMPONENTS = 64, LONGEST_HALF_RUN = 240;
constexpr int L2 = 0, COSINE = 1, IP = 2;
constexpr float ROUNDER = 0x1.8p23f;  // Adding it rounds to an integer, held in the sum's low bits.
constexpr float SMALLEST_SCALE = 0x1p-58f;

struct Table {
  const float* origins;
  const int* starts;
  const int* sizes;
  const int* eligible;
  int* codes;
  float* bases;
  int* slots;
  const unsigned short* hidden;
  const long long* pages;
  const float* norms;
  const long long* ids;
  const float* frame;
  long long more, guard, admitted;  // Addresses on the host.
  int cells, dim, words, codec, key, block_bytes, row_type, slot_count;
  float margin, length_floor;

  // Word w of the block's row r lies at [w * BLOCK_ROWS + r].
  __device__ __forceinline__ int* block(int number) const {
    return reinterpret_cast<int*>(reinterpret_cast<char*>(codes) + (long long)number * block_bytes);
  }

  __device__ __forceinline__ float* scalars(int number, int which) const {
    return reinterpret_cast<float*>(block(number) + (words + which) * BLOCK_ROWS);
  }

  __device__ __forceinline__ bool is_hidden(int number, int row) const { return hidden && hidden[number] >> row & 1; }

  // A length no shorter than the one whose square was computed as `squared`.
  __device__ __forceinline__ float at_least(float squared) const {
    return __fadd_rn(__fmul_rn(sqrtf(squared), 1.0f + margin), length_floor);
  }
};
static_assert(sizeof(Table) == 160, "Table must match DESCRIPTOR in table.py");

#endif
