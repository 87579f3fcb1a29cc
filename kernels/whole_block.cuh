// Combining a value from every thread of a block.
#ifndef IVFKIT_WHOLE_BLOCK_CUH
#define IVFKIT_WHOLE_BLOCK_CUH
#include "threads.cuh"

// Every thread gets the result. Only for combinations whose order does not matter.
template <typename Value, typename Combine>
__device__ __forceinline__ Value over_block(Value value, Combine combine) {
  Value* by_warp = shared_memory<Value[WARPS]>();
  value = combined<WARP>(value, combine);
  __syncthreads();
  if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  return combine(combine(by_warp[0], by_warp[1]), combine(by_warp[2], by_warp[3]));
}

#endif
