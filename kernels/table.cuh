// Shared layout and constants. ivfkit/backend/table.py describes the table.
#ifndef IVFKIT_TABLE_CUH
#define IVFKIT_TABLE_CUH

constexpr int THREADS = 128;        // In every block.
constexpr int WARPS = THREADS / 32;
constexpr int SHARED_BYTES = 8192;  // Given to every block.
constexpr int BLOCK_ROWS = 16;
constexpr int PAGE_ROWS = 64;
constexpr int L2 = 0, COSINE = 1, IP = 2;
constexpr unsigned WHOLE_WARP = 0xffffffffu;

// Finite, so that the infinite bound of an absent or excluded row never passes.
constexpr float NO_THRESHOLD = 3.402823466e38f;

struct Table {
  const float* origins;
  const int* starts;
  const int* sizes;
  const int* eligible;
  int* codes;
  float* bases;
  int* slots;
  const long long* pages;
  const float* norms;
  const long long* ids;
  int cells, dim, words, dense, key, block_bytes;
  float margin, length_floor;
};
static_assert(sizeof(Table) == 112, "Table must match DESCRIPTOR in table.py");

__device__ __forceinline__ float infinity() { return __int_as_float(0x7f800000); }

__device__ __forceinline__ long long thread_number() { return (long long)blockIdx.x * THREADS + threadIdx.x; }

__device__ __forceinline__ float* stored_row(const long long* pages, int slot, int dim) {
  return reinterpret_cast<float*>(pages[slot / PAGE_ROWS]) + (long long)(slot % PAGE_ROWS) * dim;
}

// Word 0 of a position; its word w lies w * BLOCK_ROWS further on.
__device__ __forceinline__ int* words_of(const Table& table, int position) {
  return table.codes + (long long)(position / BLOCK_ROWS) * (table.block_bytes / 4) + position % BLOCK_ROWS;
}

// Combines a value over the lanes whose numbers differ only in the bits from `low` to `high`.
template <typename Value, typename Combine>
__device__ __forceinline__ Value across_lanes(unsigned lanes, int high, int low, Value value, Combine combine) {
#pragma unroll
  for (int bit = high; bit >= low; bit /= 2) value = combine(value, __shfl_xor_sync(lanes, value, bit));
  return value;
}

template <typename Value>
__device__ __forceinline__ Value warp_sum(Value value) {
  return across_lanes(WHOLE_WARP, 16, 1, value, [](Value a, Value b) { return a + b; });
}

__device__ __forceinline__ float warp_max(float value) {
  return across_lanes(WHOLE_WARP, 16, 1, value, [](float a, float b) { return fmaxf(a, b); });
}

#endif
