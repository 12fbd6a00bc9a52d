// out[32, 32] = 0, 1, 2, ... in s32, by four TMA stores of 8 rows from two buffers in turn.
// tma_store.ptx is this file, made as dependent_launch.ptx is.

#include <cute/tensor.hpp>

extern "C" __global__ void tma_store(const __grid_constant__ cute::TmaDescriptor map) {
  __shared__ alignas(128) int buffers[2][256];
#pragma unroll 1
  for (int chunk = 0; chunk < 4; chunk++) {
    if (threadIdx.x == 0) cute::tma_store_wait<1>();
    __syncthreads();
    buffers[chunk % 2][threadIdx.x] = 256 * chunk + threadIdx.x;
    cute::tma_store_fence();
    __syncthreads();
    if (threadIdx.x == 0) {
      cute::SM90_TMA_STORE_2D::copy(&map, buffers[chunk % 2], 0, 8 * chunk);
      cute::tma_store_arrive();
    }
  }
  if (threadIdx.x == 0) cute::tma_store_wait<0>();
}
