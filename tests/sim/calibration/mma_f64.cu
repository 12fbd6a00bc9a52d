// c[32, 16] = a[32, 24] @ b[24, 16] in f64, all row-major, by one warp. CuTe chooses what each lane holds.
// mma_f64.ptx is this file, made as dependent_launch.ptx is.

#include <cute/tensor.hpp>

using namespace cute;

template <class Atom>
__device__ void multiply(const double *a, const double *b, double *c) {
  auto left = make_tensor(make_gmem_ptr(a), Layout<Shape<_32, _24>, Stride<_24, _1>>{});
  auto right = make_tensor(make_gmem_ptr(b), Layout<Shape<_16, _24>, Stride<_1, _16>>{});
  auto result = make_tensor(make_gmem_ptr(c), Layout<Shape<_32, _16>, Stride<_16, _1>>{});
  auto mma = make_tiled_mma(Atom{});
  auto lane = mma.get_slice(threadIdx.x);
  auto rows = lane.partition_fragment_A(left);
  auto columns = lane.partition_fragment_B(right);
  auto totals = lane.partition_fragment_C(result);
  copy(lane.partition_A(left), rows);
  copy(lane.partition_B(right), columns);
  clear(totals);
  gemm(mma, rows, columns, totals);
  copy(totals, lane.partition_C(result));
}

#define KERNEL(name, Atom) \
  extern "C" __global__ void name(const double *a, const double *b, double *c) { multiply<Atom>(a, b, c); }

KERNEL(m8n8k4, SM80_8x8x4_F64F64F64F64_TN)
KERNEL(m16n8k4, SM90_16x8x4_F64F64F64F64_TN)
KERNEL(m16n8k8, SM90_16x8x8_F64F64F64F64_TN)
