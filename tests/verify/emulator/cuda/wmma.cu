// The wmma API. A is row-major and B is column-major; each warp owns one fragment of C.
#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda;

template <class Fragment, class Stored, class Acc, int M, int N, int K>
__device__ void gemm(const Stored *a, const Stored *b, Acc *c, int n, int k) {
  constexpr int PITCH = K + 16 / sizeof(Stored);
  __shared__ __align__(32) Stored tile[2 * M * PITCH];
  int warp = threadIdx.x / 32, row = blockIdx.x * 2 * M, column = (blockIdx.y * 2 + warp % 2) * N;
  wmma::fragment<wmma::matrix_a, M, N, K, Fragment, wmma::row_major> x;
  wmma::fragment<wmma::matrix_b, M, N, K, Fragment, wmma::col_major> y;
  wmma::fragment<wmma::accumulator, M, N, K, Acc> sum;
  wmma::fill_fragment(sum, Acc(0));
  for (int step = 0; step < k; step += K) {
    for (int i = threadIdx.x; i < 2 * M * K; i += blockDim.x)
      tile[i / K * PITCH + i % K] = a[(row + i / K) * k + step + i % K];
    __syncthreads();
    wmma::load_matrix_sync(x, tile + warp / 2 * M * PITCH, PITCH);
    wmma::load_matrix_sync(y, b + column * k + step, k);
    wmma::mma_sync(sum, x, y, sum);
    __syncthreads();
  }
  wmma::store_matrix_sync(c + (row + warp / 2 * M) * n + column, sum, n, wmma::mem_row_major);
}

#define KERNEL(name, Fragment, Stored, Acc, M, N, K)                                    \
  extern "C" __global__ void name(const Stored *a, const Stored *b, Acc *c, int n, int k) { \
    gemm<Fragment, Stored, Acc, M, N, K>(a, b, c, n, k);                                \
  }

KERNEL(f16_f32_16x16, half, half, float, 16, 16, 16)
KERNEL(f16_f16_32x8, half, half, half, 32, 8, 16)
KERNEL(f16_f32_8x32, half, half, float, 8, 32, 16)
KERNEL(bf16_f32_8x32, __nv_bfloat16, __nv_bfloat16, float, 8, 32, 16)
KERNEL(s8_s32_32x8, signed char, signed char, int, 32, 8, 16)
KERNEL(tf32_f32_16x16, wmma::precision::tf32, float, float, 16, 16, 8)
KERNEL(f64_f64_8x8, double, double, double, 8, 8, 4)
