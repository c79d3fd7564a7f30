// CuTe kernels: f16 in, f32 out, A row-major, B column-major, 64 x 64 x 64 tiles.
#include <cute/tensor.hpp>
#include <cutlass/arch/reg_reconfig.h>
#include <cutlass/pipeline/sm90_pipeline.hpp>
using namespace cute;

constexpr int STAGES = 2;
using Stages = decltype(tile_to_shape(GMMA::Layout_K_SW128_Atom<half_t>{}, Shape<_64, _64, Int<STAGES>>{}));
using Pipeline = cutlass::PipelineTmaAsync<STAGES>;
struct Shared {
  alignas(1024) half_t a[cosize_v<Stages>], b[cosize_v<Stages>];
  Pipeline::SharedStorage barriers;
};
extern __shared__ __align__(1024) char storage[];

template <class T> __device__ auto tile(T *matrix, int pitch, int row, int column) {
  return make_tensor(make_gmem_ptr(matrix + (row * pitch + column) * 64), Shape<_64, _64>{}, make_stride(pitch, _1{}));
}

extern "C" __global__ void ampere(const half_t *a, const half_t *b, float *c, int n, int k) {
  auto &shared = *reinterpret_cast<Shared *>(storage);
  auto sa = make_tensor(make_smem_ptr(shared.a), Stages{}), sb = make_tensor(make_smem_ptr(shared.b), Stages{});
  auto copier = make_tiled_copy(Copy_Atom<SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>, half_t>{},
                                Layout<Shape<_16, _8>, Stride<_8, _1>>{}, Layout<Shape<_1, _8>>{});
  auto mine = copier.get_slice(threadIdx.x);
  auto mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN{}, Layout<Shape<_2, _2>>{}, Tile<_32, _32, _16>{});
  auto thread = mma.get_slice(threadIdx.x);
  auto out = thread.partition_C(tile(c, n, blockIdx.x, blockIdx.y));
  auto sum = thread.make_fragment_C(out);
  auto x = thread.partition_fragment_A(sa(_, _, 0));
  auto y = thread.partition_fragment_B(sb(_, _, 0));
  auto load_a = make_tiled_copy_A(Copy_Atom<SM75_U32x4_LDSM_N, half_t>{}, mma);
  auto load_b = make_tiled_copy_B(Copy_Atom<SM75_U32x4_LDSM_N, half_t>{}, mma);
  auto my_a = load_a.get_slice(threadIdx.x);
  auto my_b = load_b.get_slice(threadIdx.x);
  clear(sum);
  for (int step = 0; step <= k / 64; ++step) {
    if (step < k / 64) {
      copy(copier, mine.partition_S(tile(a, k, blockIdx.x, step)), mine.partition_D(sa)(_, _, _, step % 2));
      copy(copier, mine.partition_S(tile(b, k, blockIdx.y, step)), mine.partition_D(sb)(_, _, _, step % 2));
    }
    cp_async_fence();
    if (step == 0) continue;
    cp_async_wait<1>();
    __syncthreads();
    copy(load_a, my_a.partition_S(sa)(_, _, _, (step - 1) % 2), my_a.retile_D(x));
    copy(load_b, my_b.partition_S(sb)(_, _, _, (step - 1) % 2), my_b.retile_D(y));
    __syncthreads();
    gemm(mma, x, y, sum);
  }
  copy(sum, out);
}

// Clusters of two along M. Each CTA loads half of B's tile for both, through CUTLASS's own pipeline.
extern "C" __global__ __launch_bounds__(256, 2) __cluster_dims__(2, 1, 1) void hopper(
    const __grid_constant__ TmaDescriptor a, const __grid_constant__ TmaDescriptor b, float *c, int n, int k) {
  auto &shared = *reinterpret_cast<Shared *>(storage);
  auto sa = make_tensor(make_smem_ptr(shared.a), Stages{}), sb = make_tensor(make_smem_ptr(shared.b), Stages{});
  bool produces = cutlass::canonical_warp_group_idx() == 0;
  Pipeline::Params params;
  params.transaction_bytes = 2 * 64 * 64 * sizeof(half_t);
  params.role = produces ? Pipeline::ThreadCategory::Producer : Pipeline::ThreadCategory::Consumer;
  params.is_leader = threadIdx.x % 128 == 0;
  params.num_consumers = 128;
  Pipeline pipeline(shared.barriers, params, Shape<_2, _1, _1>{});
  cluster_arrive_relaxed();
  cluster_wait();
  if (produces) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (cutlass::canonical_warp_idx_sync() == 0 && elect_one_sync()) {
      prefetch_tma_descriptor(&a);
      auto state = cutlass::make_producer_start_state<Pipeline>();
      auto hint = uint64_t(TMA::CacheHintSm90::EVICT_NORMAL);
      for (int half = block_rank_in_cluster() * 32, step = 0; step < k; step += 64, ++state) {
        pipeline.producer_acquire(state);
        auto *full = pipeline.producer_get_barrier(state);
        SM90_TMA_LOAD_2D::copy(&a, full, hint, shared.a + state.index() * 4096, step, blockIdx.x * 64);
        SM90_TMA_LOAD_MULTICAST_2D::copy(&b, full, 3, hint, shared.b + state.index() * 4096 + half * 64, step,
                                         blockIdx.y * 64 + half);
      }
      pipeline.producer_tail(state);
    }
    return;
  }
  cutlass::arch::warpgroup_reg_alloc<216>();
  auto mma = make_tiled_mma(SM90_64x64x16_F32F16F16_SS<GMMA::Major::K, GMMA::Major::K>{});
  auto thread = mma.get_slice(threadIdx.x - 128);
  auto out = thread.partition_C(tile(c, n, blockIdx.x, blockIdx.y));
  auto sum = thread.make_fragment_C(out);
  auto x = thread.make_fragment_A(thread.partition_A(sa));
  auto y = thread.make_fragment_B(thread.partition_B(sb));
  clear(sum);
  Pipeline::PipelineState state, released;
  for (int step = 0; step < k; step += 64, ++state) {
    pipeline.consumer_wait(state, pipeline.consumer_try_wait(state));
    warpgroup_fence_operand(sum);
    warpgroup_arrive();
    gemm(mma, x(_, _, _, state.index()), y(_, _, _, state.index()), sum);
    warpgroup_commit_batch();
    warpgroup_wait<1>();
    warpgroup_fence_operand(sum);
    if (step) pipeline.consumer_release(released), ++released;
  }
  warpgroup_wait<0>();
  pipeline.consumer_release(released);
  copy(sum, out);
}
