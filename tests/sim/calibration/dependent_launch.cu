// Kernels for chains under programmatic dependent launch. Each sets out[i] = in[i] * weights[i].
// dependent_launch.ptx is this file from nvcc 13.0 and the headers of CUTLASS 4.2, less comments and unused variables:
//   nvcc -arch=sm_90a -std=c++17 --expt-relaxed-constexpr -I$CUTLASS_INCLUDE -ptx dependent_launch.cu

#define CUTLASS_ENABLE_GDC_FOR_SM90
#include <cute/tensor.hpp>
#include <cutlass/arch/grid_dependency_control.h>

using cutlass::arch::launch_dependent_grids;
using cutlass::arch::wait_on_dependent_grids;

#define KERNEL(name) extern "C" __global__ void name(const int *in, const int *weights, int *out)
#define I (blockIdx.x * blockDim.x + threadIdx.x)

KERNEL(wait_then_release) {
  int weight = weights[I];
  wait_on_dependent_grids();
  launch_dependent_grids();
  out[I] = in[I] * weight;
}

KERNEL(release_then_wait) {
  launch_dependent_grids();
  int weight = weights[I];
  wait_on_dependent_grids();
  out[I] = in[I] * weight;
}

KERNEL(one_thread_waits) {
  if (threadIdx.x == 0) wait_on_dependent_grids();
  __syncthreads();
  out[I] = in[I] * weights[I];
}

KERNEL(first_warp_waits) {
  if (threadIdx.x < 32) wait_on_dependent_grids();
  out[I] = in[I] * weights[I];
}

KERNEL(first_block_waits) {
  if (blockIdx.x == 0) wait_on_dependent_grids();
  out[I] = in[I] * weights[I];
}

KERNEL(never_waits) { out[I] = in[I] * weights[I]; }

KERNEL(cached_load) {
  wait_on_dependent_grids();
  out[I] = __ldg(&in[I]) * weights[I];
}

extern "C" __global__ void prefetches(const int *in, const int *weights, int *out,
                                      const __grid_constant__ cute::TmaDescriptor map) {
  cute::prefetch_tma_descriptor(&map);
  cute::prefetch(&in[I]);
  wait_on_dependent_grids();
  out[I] = in[I] * weights[I];
}
