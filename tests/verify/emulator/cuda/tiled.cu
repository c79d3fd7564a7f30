// First kernels, with no tensor cores: their parameters are in BLAS's order, and their blocks have two axes.
constexpr int TILE = 16;

__device__ __forceinline__ void stage(float *tile, float value) {
  tile[threadIdx.y * TILE + threadIdx.x] = value;
}

extern "C" __global__ void tiled(int m, int n, int k, float alpha, const float *a, int lda, const float *b, int ldb,
                                 float *c, int ldc) {
  __shared__ float left[TILE * TILE], right[TILE * TILE];
  int row = blockIdx.y * TILE + threadIdx.y, column = blockIdx.x * TILE + threadIdx.x;
  float sum = 0;
  for (int step = 0; step < k; step += TILE) {
    stage(left, row < m && step + threadIdx.x < k ? a[row * lda + step + threadIdx.x] : 0);
    stage(right, column < n && step + threadIdx.y < k ? b[(step + threadIdx.y) * ldb + column] : 0);
    __syncthreads();
    for (int i = 0; i < TILE; ++i) sum += left[threadIdx.y * TILE + i] * right[i * TILE + threadIdx.x];
#ifndef HASTY
    __syncthreads();
#endif
  }
  if (row < m && column < n) c[row * ldc + column] = alpha * sum;
}

#ifndef COMBINED
#define COMBINED alpha * sum + beta * old
#endif

// Any block will do, and C is updated in place.
extern "C" __global__ void naive(int m, int n, int k, float alpha, const float *a, const float *b, float beta,
                                 const float *bias, float *c) {
  int row = blockIdx.x * blockDim.x + threadIdx.x, column = blockIdx.y * blockDim.y + threadIdx.y;
  if (row >= m || column >= n) return;
  float sum = 0;
  for (int i = 0; i < k; ++i) sum += a[row * k + i] * b[i * n + column];
  float old = c[row * n + column];
  c[row * n + column] = COMBINED + bias[column];
}
