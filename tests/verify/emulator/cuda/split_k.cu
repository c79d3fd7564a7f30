// Scalar kernels that split K over gridDim.z and add the parts in three ways. C is 8 x 16, row by row.
__device__ __noinline__ float partial(const float *a, const float *b, int k) {
  float sums[3] = {};  // indexed at run time, so it lives in local memory
  for (int i = blockIdx.z; i < k; i += gridDim.z)
    sums[i % 3] += a[threadIdx.x / 16 * k + i] * b[threadIdx.x % 16 * k + i];
  return sums[0] + sums[1] + sums[2];
}

// Each CTA waits for the one after it, so all of them must be resident.
__device__ int turn;
template <class Wait> __device__ void add_in_turn(const float *a, const float *b, float *c, int k, Wait wait) {
  float sum = partial(a, b, k);
  int place = gridDim.z - 1 - blockIdx.z;
  if (threadIdx.x == 0) {
    wait(place);
    __threadfence();
  }
  __syncthreads();
  c[threadIdx.x] = place ? c[threadIdx.x] + sum : sum;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(&turn, 1);
}

extern "C" __global__ void in_turn(const float *a, const float *b, float *c, int n, int k) {
  add_in_turn(a, b, c, k, [](int place) {
    while (atomicAdd(&turn, 0) != place) __nanosleep(20);
  });
}

__device__ bool comes_in_time(int place) {
  for (int tries = 0; tries < 1000000; ++tries)
    if (*static_cast<volatile int *>(&turn) == place) return true;
  return false;
}

extern "C" __global__ void patient(const float *a, const float *b, float *c, int n, int k) {
  add_in_turn(a, b, c, k, [](int place) {
    if (!comes_in_time(place)) __trap();
  });
}

// Wrong: it goes on when its time is up.
extern "C" __global__ void impatient(const float *a, const float *b, float *c, int n, int k) {
  add_in_turn(a, b, c, k, [](int place) { comes_in_time(place); });
}

// Waits that report their progress, so that no try can be skipped.
__device__ int progress[4];
__device__ bool comes_while_reporting(int place) {
  for (int tries = 0; tries < 500; ++tries) {
    if (*static_cast<volatile int *>(&turn) == place) return true;
    *static_cast<volatile int *>(progress + place) = tries;
  }
  return false;
}

extern "C" __global__ void busy_and_patient(const float *a, const float *b, float *c, int n, int k) {
  add_in_turn(a, b, c, k, [](int place) {
    if (!comes_while_reporting(place)) __trap();
  });
}

// Wrong, as `impatient` is.
extern "C" __global__ void busy_and_impatient(const float *a, const float *b, float *c, int n, int k) {
  add_in_turn(a, b, c, k, [](int place) { comes_while_reporting(place); });
}

// One thread looks, and the whole CTA votes, as with CUTLASS's semaphore.
extern "C" __global__ void by_vote(const float *a, const float *b, float *c, int n, int k) {
  int place = gridDim.z - 1 - blockIdx.z, seen = -1;
  for (long long start = clock64(); __syncthreads_and(seen != place);) {
    if (threadIdx.x == 0) seen = *static_cast<volatile int *>(&turn);
    if (clock64() - start > 2000000000) __trap();
  }
  add_in_turn(a, b, c, k, [](int) {});
}

__device__ float totals[128];
__device__ unsigned finished;
extern "C" __global__ void last_one_out(const float *a, const float *b, float *c, int n, int k) {
  atomicAdd(totals + threadIdx.x, partial(a, b, k));
  __threadfence();
  __syncthreads();
  if (__syncthreads_or(threadIdx.x == 0 && atomicInc(&finished, ~0u) == gridDim.z - 1))
    c[threadIdx.x] = __ldcg(totals + threadIdx.x);
}

// Wrong: any CTA may be the last.
extern "C" __global__ void highest_is_last(const float *a, const float *b, float *c, int n, int k) {
  atomicAdd(totals + threadIdx.x, partial(a, b, k));
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) atomicInc(&finished, ~0u);
  __syncthreads();
  if (blockIdx.z == gridDim.z - 1) c[threadIdx.x] = __ldcg(totals + threadIdx.x);
}

__device__ void cluster_sync() {
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
}

extern "C" __global__ void in_cluster(const float *a, const float *b, float *c, int n, int k) {
  __shared__ float parts[128];
  parts[threadIdx.x] = partial(a, b, k);
  cluster_sync();
  if (blockIdx.z == 0) {
    float sum = 0;
    for (int rank = 0; rank < gridDim.z; ++rank)
      sum += static_cast<float *>(__cluster_map_shared_rank(parts, rank))[threadIdx.x];
    c[threadIdx.x] = sum;
  }
  cluster_sync();
}
