// One warpgroup stages A for the other, behind cuda::barrier.
#include <cuda/barrier>

extern "C" __global__ void staged(const float *a, const float *b, float *c, int n, int k) {
  __shared__ float rows[8 * 32];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> ready;
  if (threadIdx.x == 0) init(&ready, 256);
  __syncthreads();
  if (threadIdx.x < 128) {
    for (int i = threadIdx.x; i < 8 * k; i += 128) rows[i] = a[i];
    (void)ready.arrive();
    return;
  }
#ifdef GIVE_UP
  (void)ready.try_wait_for(ready.arrive(), cuda::std::chrono::seconds(1));
#else
  ready.arrive_and_wait();
#endif
  int mine = threadIdx.x - 128;
  float sum = 0;
  for (int i = 0; i < k; ++i) sum += rows[mine / 16 * k + i] * b[mine % 16 * k + i];
  c[mine] = sum;
}
