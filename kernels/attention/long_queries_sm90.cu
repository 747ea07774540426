// Attention for tiles of 128 rows on Hopper: prefill. One CTA for each SM follows a worker's chain of items.
//
// Warpgroup 0 loads (hopper_loader.cuh). Warpgroups 1 and 2 each own 64 rows. In one step a consumer starts
// Q K^T for a block and P V for the block before, then takes the softmax of the first while the second runs.
// Two named barriers make the consumers start their products in turn, so that one's softmax runs under the
// other's products. The steps run on across the end of an item: its last P V goes with the next item's first
// Q K^T.
#include <cudaTypedefs.h>

#include <numeric>

#include "kernels/attention/hopper_loader.cuh"
#include "kernels/attention/kernels.cuh"
#include "kernels/attention/output.cuh"

namespace kernrt::attention {
namespace {

using namespace hopper;

constexpr int kThreads = (kProducerWarps + kConsumerWarps) * kWarpSize;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;

template <class Storage>
class Consumer {
 public:
  using Head = Storage::Head;
  using T = Head::Element;
  static constexpr int kKeys = Storage::kKeys;
  static constexpr bool kSpeculates = Storage::kQueriesInRegisters && !(Storage::kFlags & 1);

  // The large arrays are separate variables: in one object, the compiler would give up on registers for them.
  __device__ __forceinline__ static void run(const RunParams& params, Storage& storage, int warp) {
    Fragment<kKeys> scores;
    uint32_t weights[kKeys / 16][4];
    OnlineSoftmax<Head::kDimV> rows;
    Consumer(params, storage, warp, scores, weights, rows).follow_items();
  }

 private:
  __device__ Consumer(const RunParams& params, Storage& storage, int warp, Fragment<kKeys>& scores,
                      uint32_t (&weights)[kKeys / 16][4], OnlineSoftmax<Head::kDimV>& rows)
      : params_(params), storage_(storage), warp_(warp), scores_(scores), weights_(weights), rows_(rows) {}

  __device__ __forceinline__ void follow_items() {
    if (warp_ / 4 == 1) pass_turn();
    open_item();
    start_scores();
    pass_turn();
    cute::warpgroup_wait<0>();
    weigh_scores();
    wait_for_next_keys();
    pack_weights<T>(weights_, scores_);
    rows_.sums = {};

    while (true) {
      if constexpr (kSpeculates) run_plain_steps();
      while (key_ < key_end_) {
        start_step();
        const bool rescale = weigh_scores();
        end_step();
        if (rescale) rows_.rescale();
      }
      if (uniform(item(item_turn_).next) == kNone) break;
      ++item_turn_;
      open_item();
      start_step();
      const RowTotals ended = rows_.totals(params_.scale_log2);
      rows_.restart();
      weigh_scores();
      end_step();
      write_long_rows<Head>(params_, item(item_turn_ - 1), 16 * warp_, rows_.sums, ended);
      rows_.sums = {};
    }

    start_values();
    cute::warpgroup_wait<0>();
    pin(rows_.sums.values);
    write_long_rows<Head>(params_, item(item_turn_), 16 * warp_, rows_.sums,
                          rows_.totals(params_.scale_log2));
    if (warp_ / 4 == 0) wait_for_turn();  // takes the other's last pass, to leave the barrier clear
  }

  // The steps that need no mask. The warps of a group must agree on them, to issue the same WGMMA
  // instructions.
  __device__ __forceinline__ void run_plain_steps() {
    const int end = unmasked_end_ - kKeys;
    while (key_ <= end) {
      start_step();
      pin(scores_.values);
      const bool served = rows_.try_weigh(scores_, params_.scale_log2);
      // This branch keeps the assembler from moving the wait for the product ahead of the exponentials.
      if (served && key_ + kKeys < key_end_) storage_.k_ring.wait_filled(k_turn_.next());
      end_values();
      if (!served) {
        redo_scores();
        if (rows_.weigh(scores_, params_.scale_log2)) rows_.rescale();
        if (key_ + kKeys < key_end_) storage_.k_ring.wait_filled(k_turn_.next());
      }
      release_keys();
      pack_weights<T>(weights_, scores_);
    }
  }

  // With mma.sync, which one warp can issue alone.
  __device__ __forceinline__ void redo_scores() {
    Fragment<kKeys> redone[1];
    multiply_keys<Head>(redone, k_address(), [&](int, int step, uint32_t (&q)[4]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) q[i] = queries_[step][i];
    });
    scores_ = redone[0];
  }

  __device__ void release_keys() {
    storage_.k_ring.mark_drained(k_turn_);
    k_turn_ = k_turn_.next();
    key_ += kKeys;
  }

  __device__ uint32_t k_address() const { return shared_address(storage_.k[k_turn_.stage()]); }

  __device__ const WorkItem& item(uint32_t turn) const {
    return storage_.items[turn % Storage::kItemSlots][0];
  }

  __device__ void wait_for_turn() const { cutlass::arch::NamedBarrier::sync(2 * kWarpgroupSize, warp_ / 4); }
  __device__ void pass_turn() const {
    cutlass::arch::NamedBarrier::arrive(2 * kWarpgroupSize, 1 - warp_ / 4);
  }

  __device__ Storage::QTurn q_turn() const { return Storage::QTurn::after(item_turn_); }
  __device__ uint32_t q_address() const { return shared_address(storage_.q[q_turn().stage()]); }

  __device__ __forceinline__ void open_item() {
    storage_.q_ring.wait_filled(q_turn());
    const WorkItem& opened = item(item_turn_);
    key_ = uniform(opened.key_begin);
    key_end_ = uniform(opened.key_end);
    unmasked_end_ = uniform(visible_to_row(params_, opened, warp_ / 4 * 64));
    if constexpr (Storage::kQueriesInRegisters) {
      const uint32_t address =
          q_address() + 16 * warp_ * Head::KeyTile::kRowBytes + Head::KeyTile::rows_first();
#pragma unroll
      for (int step = 0; step < Head::kDim / 16; ++step)
        load_matrices(queries_[step], Head::KeyTile::advance(address, step));
      storage_.q_ring.mark_drained(q_turn());
    } else {
      fence_for_wgmma();
    }
    storage_.k_ring.wait_filled(k_turn_);
  }

  __device__ __forceinline__ void start_scores() {
    constexpr int kGroupBytes = 8 * Head::KeyTile::kRowBytes;
    const SharedMatrix q(q_address() + warp_ / 4 * 8 * kGroupBytes, kGroupBytes, kLineStride);
    const SharedMatrix k(k_address(), kGroupBytes, kLineStride);
    wait_for_turn();
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < Head::kDim / 16; ++step) {
      const uint32_t offset = Head::KeyTile::advance(0, step);
      if constexpr (Storage::kQueriesInRegisters) {
        start_product<T, Major::K>(scores_.values, queries_[step], k.at(offset), step > 0);
      } else {
        start_product<T, Major::K>(scores_.values, q.at(offset), k.at(offset), step > 0);
      }
    }
    cute::warpgroup_commit_batch();
  }

  // For the block before the one whose scores are next.
  __device__ __forceinline__ void start_values() {
    constexpr int kGroupBytes = 8 * Head::ValueTile::kRowBytes;
    const SharedMatrix v(shared_address(storage_.v[v_turn_.stage()]), kGroupBytes, kLineStride);
    storage_.v_ring.wait_filled(v_turn_);
    pin(rows_.sums.values);
    pin(weights_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      start_product<T, Major::MN>(rows_.sums.values, weights_[step], v.at(2 * step * kGroupBytes), true);
    }
    cute::warpgroup_commit_batch();
  }

  // Returns with the scores ready and the product with V still running.
  __device__ __forceinline__ void start_step() {
    start_scores();
    start_values();
    pass_turn();
    cute::warpgroup_wait<1>();
  }

  // Returns whether the sums must be rescaled before the weights join them.
  __device__ __forceinline__ bool weigh_scores() {
    pin(scores_.values);
    const int first_key = key_;
    release_keys();
    if (!Storage::kQueriesInRegisters && key_ >= key_end_) storage_.q_ring.mark_drained(q_turn());
    if (key_ > unmasked_end_) mask_long_rows(params_, item(item_turn_), 16 * warp_, first_key, scores_);
    return rows_.weigh(scores_, params_.scale_log2);
  }

  __device__ void wait_for_next_keys() {
    if (key_ < key_end_) storage_.k_ring.wait_filled(k_turn_);
  }

  __device__ __forceinline__ void end_step() {
    // No mass is negative. The test keeps the assembler from moving the wait for the product ahead of the
    // exponentials, which should run under it.
    if (!(rows_.mass[0] + rows_.mass[1] < 0.f)) wait_for_next_keys();
    end_values();
    pack_weights<T>(weights_, scores_);
  }

  __device__ __forceinline__ void end_values() {
    cute::warpgroup_wait<0>();
    pin(rows_.sums.values);
    pin(weights_);
    storage_.v_ring.mark_drained(v_turn_);
    v_turn_ = v_turn_.next();
  }

  const RunParams& params_;
  Storage& storage_;
  const int warp_;
  uint32_t item_turn_ = 0;
  Storage::BlockTurn k_turn_, v_turn_;
  int key_, key_end_, unmasked_end_;
  uint32_t queries_[Head::kDim / 16][4];
  Fragment<kKeys>& scores_;
  uint32_t (&weights_)[kKeys / 16][4];
  OnlineSoftmax<Head::kDimV>& rows_;
};
#endif

template <class Storage>
__global__ void __launch_bounds__(kThreads, 1)
    long_queries_sm90(const __grid_constant__ RunParams params, const __grid_constant__ TensorMaps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  auto& storage = *reinterpret_cast<Storage*>(shared);
  const int warp = warp_id();
  if (threadIdx.x == 0) {
    storage.q_ring.init(kLoaderWarps, kConsumerWarps);
    storage.k_ring.init(kLoaderWarps, kConsumerWarps);
    storage.v_ring.init(kLoaderWarps, kConsumerWarps);
    fence_for_wgmma();
    if (maps.box_rows > 0) {
      cute::prefetch_tma_descriptor(&maps.k);
      cute::prefetch_tma_descriptor(&maps.v);
    }
  }
  __syncthreads();
  wait_for_predecessor();
  const bool has_work = has_first_item(params.schedule, params.schedule.long_items[blockIdx.x]);
  if (!launches_merge(params.shape, params.config)) {
    fill_unscheduled_rows<typename Storage::Head::Element>(params, *params.schedule.header, blockIdx.x,
                                                           gridDim.x);
  }
  if (!uniform(has_work)) return;

  if (warp < kProducerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp < kLoaderWarps) {
      HopperLoader<Storage, true>(params, maps, storage, warp).run(blockIdx.x);
    } else {
      HopperLoader<Storage, false>(params, maps, storage, warp - kLoaderWarps).run(blockIdx.x);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    Consumer<Storage>::run(params, storage, warp - kProducerWarps);
  }
#endif
}

// False for strides that a tensor map cannot hold.
bool encode(CUtensorMap& map, const RunParams& params, const KvArray& array, int dim, int box_rows) {
  static const auto encode_tiled = [] {
    void* function = nullptr;
    check_cuda(
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "finding the driver's functions");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const PageTable& table = params.table;
  const int64_t slots = table.form == PageTable::Form::kPacked ? table.extent : table.page_size.value();
  const int64_t columns = (params.shape.kv_heads - 1) * array.head_stride + 64;
  if (array.head_stride < 0 || columns > INT32_MAX || array.slot_stride <= 0 || array.page_stride < 0)
    return false;
  auto as_size = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[] = {as_size(columns), as_size(slots), as_size(dim / 64), as_size(box_rows / 8),
                              as_size(table.pages)};
  const cuuint64_t strides[] = {as_size(2 * array.slot_stride), 128, as_size(16 * array.slot_stride),
                                as_size(2 * array.page_stride)};
  const cuuint32_t box[] = {64, 8, static_cast<cuuint32_t>(sizes[2]), static_cast<cuuint32_t>(sizes[3]), 1},
                   steps[] = {1, 1, 1, 1, 1};
  return encode_tiled != nullptr &&
         encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, const_cast<void*>(array.data), sizes, strides,
                      box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

TensorMaps tensor_maps(const RunParams& params) {
  const int block = params.config.long_step;
  const int common =
      params.table.form == PageTable::Form::kPacked ? block : std::gcd(block, params.table.page_size.value());
  TensorMaps maps{.box_rows = common % 8 == 0 ? common : 0};
  if (maps.box_rows == 0 || !encode(maps.k, params, params.k, params.shape.head_dim, maps.box_rows) ||
      !encode(maps.v, params, params.v, params.shape.head_dim_v, maps.box_rows) ||
      params.config.variant & 4) {
    maps.box_rows = 0;
  }
  return maps;
}

}  // namespace

void launch_long_sm90(const RunParams& params, const Stream& stream) {
  dispatch_head(params.shape, [&]<class Head>() {
    auto go = [&]<class Storage>() {
      static_assert(sizeof(Storage) <= 227 * 1024);
      launch<long_queries_sm90<Storage>>(
          {.grid = params.config.long_workers, .block = kThreads, .shared_bytes = sizeof(Storage)}, stream,
          params, tensor_maps(params));
    };
    if constexpr (std::is_same_v<typename Head::Element, BFloat16> && Head::kDim <= 128) {
      if constexpr (Head::kDim == 64)
        if (params.config.variant & 8)
          return go.template operator()<HopperStorage<Head, hopper_keys(Head::kDim, 8), 4, true>>();
      if (params.config.variant & 64)
        return go.template
        operator()<HopperStorage<Head, hopper_keys(Head::kDim), Head::kDim == 64 ? 4 : 3, true, 1>>();
      if (params.config.variant & 32)
        return go.template operator()<HopperStorage<Head, hopper_keys(Head::kDim), 2, true>>();
    }
    go.template operator()<HopperStorage<Head, hopper_keys(Head::kDim),
                                         Head::kDim == 64    ? 4
                                         : Head::kDim == 128 ? 3
                                                             : 2,
                                         Head::kDim <= 128>>();
  });
}

}  // namespace kernrt::attention
