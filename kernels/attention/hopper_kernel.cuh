// What the Hopper kernels share. One CTA for each SM follows a worker's chain of items.
//
// Warpgroup 0 loads (hopper_loader.cuh). Warpgroups 1 and 2 consume, and each owns 64 rows. docs/kernels.md
// derives the design.
#pragma once

#include "kernels/attention/hopper_loader.cuh"
#include "kernels/attention/hopper_transposer.cuh"
#include "kernels/attention/kernels.cuh"
#include "kernels/attention/output.cuh"

namespace kernrt::attention {

inline constexpr int kHopperThreads = (kProducerWarps + kConsumerWarps) * kWarpSize;

// A consumer warp's place among the items and the blocks of K.
template <class Storage>
class ConsumerBase {
 protected:
  using Head = Storage::Head;
  static constexpr int kKeys = Storage::kKeys;

  __device__ ConsumerBase(const RunParams& params, Storage& storage, int warp)
      : params_(params), storage_(storage), warp_(warp) {}

  __device__ const WorkItem& item(uint32_t turn) const {
    return storage_.items[turn % Storage::kItemSlots][warp_ / 4];
  }

  // While a product runs, and the warp would otherwise be idle.
  __device__ __forceinline__ void end_rows(const WorkItem& ended, const RowTotal& total,
                                           float correction = 1.f) const {
    const float factor = correction * end_long_row(params_, ended, 16 * warp_, total);
    const int lane = lane_id_afresh();
    float2& pair = storage_.factors[warp_][lane / 4];
    if (lane % 4 < 2) (&pair.x)[lane % 4] = factor;
  }

  __device__ float2 ended_factors() const {
    __syncwarp();
    const float2 factors = storage_.factors[warp_][lane_id_afresh() / 4];
    __syncwarp();
    return factors;
  }

  __device__ Storage::QTurn q_turn() const { return Storage::QTurn::after(item_turn_); }
  __device__ auto& q_ring() const { return storage_.q_rings[warp_ / 4]; }
  __device__ uint32_t q_address() const { return shared_address(storage_.q[warp_ / 4]); }
  __device__ uint32_t k_address() const { return shared_address(storage_.k[k_turn_.stage()]); }

  __device__ hopper::SharedMatrix q_matrix(uint32_t stage) const {
    return hopper::SharedMatrix(q_address(), 8 * Line::kRowBytes, kQueryLineBytes)
        .following(stage, Storage::kQBytes);
  }
  __device__ hopper::SharedMatrix k_matrix(uint32_t stage) const {
    return hopper::SharedMatrix(shared_address(storage_.k), 8 * Head::KeyTile::kRowBytes, kLineStride)
        .following(stage, Storage::kKBytes);
  }

  __device__ KeyRange noted_unmasked() const {
    return storage_.unmasked[item_turn_ % Storage::kItemSlots][warp_];
  }

  // While the item's first product runs.
  __device__ __forceinline__ void read_item() {
    const WorkItem& opened = item(item_turn_);
    key_ = uniform(opened.key_begin);
    key_end_ = uniform(opened.key_end);
    const KeyRange unmasked = noted_unmasked();
    unmasked_ = {uniform(unmasked.begin), uniform(unmasked.end)};
  }

  const RunParams& params_;
  Storage& storage_;
  const int warp_;
  uint32_t item_turn_ = 0;
  Storage::KTurn k_turn_;
  int key_, key_end_;
  KeyRange unmasked_;
};

template <class Storage, template <class> class Consumer>
__global__ void __launch_bounds__(kHopperThreads, 1)
    long_queries_sm90(const __grid_constant__ KernelParams params, const __grid_constant__ TensorMaps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Head = Storage::Head;
  constexpr int kLoaderWarps = Storage::kLoaderWarps;
  constexpr int kProducerRegisters = Head::kGeneral && !Head::kFp8 ? 56 : 40;
  constexpr int kConsumerRegisters = (504 - kProducerRegisters) / 2;
  extern __shared__ __align__(1024) char shared[];
  auto& storage = *reinterpret_cast<Storage*>(shared);
  const int warp = warp_id(), consumer_warps = Storage::consumers(params) * kConsumerWarps / 2;
  if (threadIdx.x == 0) {
    for (auto& ring : storage.q_rings) ring.init(Head::kFp8 ? kWarpSize : 1, kConsumerWarps / 2);
    storage.k_ring.init(kLoaderWarps, consumer_warps);
    storage.v_ring.init(kLoaderWarps, Head::kFp8 ? Storage::kTransposerWarps : consumer_warps);
    if constexpr (Head::kFp8) storage.transposed_ring.init(Storage::kTransposerWarps, consumer_warps);

    hopper::fence_for_wgmma();
    if (maps.has_q) cute::prefetch_tma_descriptor(&maps.q);
    if (maps.box_rows > 0) {
      cute::prefetch_tma_descriptor(&maps.k);
      cute::prefetch_tma_descriptor(&maps.v);
    }
  }
  if constexpr (Head::kFp8) storage.fill_ones();
  __syncthreads();
  wait_for_predecessor();
  const bool has_work = has_first_item(params.schedule, params.schedule.long_items[blockIdx.x]);
  if (!launches_merge(params.shape, params.config))
    fill_unscheduled_rows<typename Head::Element>(params, *params.schedule.header, blockIdx.x, gridDim.x);
  if (!uniform(has_work)) return;

  if (warp < kProducerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp < kLoaderWarps) {
      HopperLoader<Storage, true>(params, maps, storage, warp).run(blockIdx.x);
    } else if (!Head::kFp8 || warp < 2 * kLoaderWarps) {
      HopperLoader<Storage, false>(params, maps, storage, warp - kLoaderWarps).run(blockIdx.x);
    } else if constexpr (Head::kFp8) {
      transpose_blocks(params, storage, warp - 2 * kLoaderWarps, blockIdx.x);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    if (!Head::kGeneral || warp < kProducerWarps + consumer_warps)
      Consumer<Storage>::run(params, storage, warp - kProducerWarps);
  }
#endif
}

template <class Storage, template <class> class Consumer>
void launch_hopper_kernel(const KernelParams& params, const Stream& stream) {
  static_assert(sizeof(Storage) <= 227 * 1024);
  launch<long_queries_sm90<Storage, Consumer>>(
      {.grid = params.config.long_workers, .block = kHopperThreads, .shared_bytes = sizeof(Storage)}, stream,
      params, tensor_maps<typename Storage::Head>(params, Storage::kKeys));
}

}  // namespace kernrt::attention
