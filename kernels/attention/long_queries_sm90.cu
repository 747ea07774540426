// Attention for tiles of 128 rows on Hopper: prefill. One CTA for each SM follows a worker's chain of items.
//
// Warpgroup 0 loads (hopper_loader.cuh). Warpgroups 1 and 2 each own 64 rows. In one step a consumer starts
// Q K^T for a block and P V for the block before, then takes the softmax of the first while the second runs.
// Two named barriers make the consumers start their products in turn, so that one's softmax runs under the
// other's products. The steps run on across the end of an item: its last P V goes with the next item's first
// Q K^T. docs/kernels.md derives the design.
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
  // It holds K for longer. That costs more than it saves where the products are long enough to hide a
  // softmax.
  static constexpr bool kSkipsMaximum = Head::kDim < 256;

  // The large arrays are separate variables: in one object, the compiler would give up on registers for them.
  __device__ __forceinline__ static void run(const RunParams& params, Storage& storage, int warp) {
    Fragment<kKeys> scores;
    uint32_t weights[kKeys / 16][4];
    OnlineSoftmax<Head::kDimV> rows;
    Consumer(params, storage, warp, scores, weights, rows).follow_items();
  }

 private:
  enum class Step { kFirstOfAll, kFirstOfItem, kLater };

  __device__ Consumer(const RunParams& params, Storage& storage, int warp, Fragment<kKeys>& scores,
                      uint32_t (&weights)[kKeys / 16][4], OnlineSoftmax<Head::kDimV>& rows)
      : params_(params), storage_(storage), warp_(warp), scores_(scores), weights_(weights), rows_(rows) {}

  __device__ __forceinline__ void follow_items() {
    if (warp_ / 4 == 1) pass_turn();
    take_queries();
    start_scores();
    pass_turn();
    read_item();
    cute::warpgroup_wait<0>();
    end_step<Step::kFirstOfAll>();
    rows_.sums = {};

    while (true) {
      while (key_ < key_end_) {
        start_step();
        cute::warpgroup_wait<1>();
        end_step<Step::kLater>();
      }
      if (uniform(item(item_turn_).next) == kNone) break;
      ++item_turn_;
      take_queries();
      start_step();
      read_item();
      if (const RowTotals totals = rows_.totals(params_.scale_log2); lane_id_afresh() % 4 == 0)
        ended_totals() = totals;
      cute::warpgroup_wait<1>();
      end_step<Step::kFirstOfItem>();
      __syncwarp();
      write_long_rows<Head>(params_, item(item_turn_ - 1), 16 * warp_, rows_.sums, RowTotals(ended_totals()));
      rows_.sums = {};
    }

    start_values();
    const RowTotals ended = rows_.totals(params_.scale_log2);
    cute::warpgroup_wait<0>();
    pin(rows_.sums.values);
    write_long_rows<Head>(params_, item(item_turn_), 16 * warp_, rows_.sums, ended);
    if (warp_ / 4 == 0) wait_for_turn();  // takes the other's last pass, to leave the barrier clear
  }

  __device__ RowTotals& ended_totals() const { return storage_.ended_totals[warp_][lane_id_afresh() / 4]; }

  __device__ uint32_t k_address() const { return shared_address(storage_.k[k_turn_.stage()]); }

  __device__ const WorkItem& item(uint32_t turn) const {
    return storage_.items[turn % Storage::kItemSlots][warp_ / 4];
  }

  __device__ void wait_for_turn() const { cutlass::arch::NamedBarrier::sync(2 * kWarpgroupSize, warp_ / 4); }
  __device__ void pass_turn() const {
    cutlass::arch::NamedBarrier::arrive(2 * kWarpgroupSize, 1 - warp_ / 4);
  }

  __device__ Storage::QTurn q_turn() const { return Storage::QTurn::after(item_turn_); }
  __device__ auto& q_ring() const { return storage_.q_rings[warp_ / 4]; }
  __device__ uint32_t q_address() const { return shared_address(storage_.q[warp_ / 4]); }

  // 16 columns of this warp's rows of Q.
  __device__ void load_queries(uint32_t (&fragment)[4], int step, int lane) const {
    const uint32_t address = q_address() + warp_ % 4 * 16 * Line::kRowBytes + Line::rows_first(lane);
    load_matrices(fragment, Line::advance(address, step % 4) + step / 4 * kQueryLineBytes);
  }

  __device__ __forceinline__ void take_queries() {
    q_ring().wait_filled(q_turn());
    if constexpr (Storage::kQueriesInRegisters) {
      const int lane = lane_id_afresh();
#pragma unroll
      for (int step = 0; step < Head::kDim / 16; ++step) load_queries(queries_[step], step, lane);
    } else {
      fence_for_wgmma();
    }
    storage_.k_ring.wait_filled(k_turn_);
  }

  // While the item's first product runs.
  __device__ __forceinline__ void read_item() {
    if constexpr (Storage::kQueriesInRegisters) q_ring().mark_drained_by_lanes(q_turn());
    const WorkItem& opened = item(item_turn_);
    key_ = uniform(opened.key_begin);
    key_end_ = uniform(opened.key_end);
    unmasked_end_ = uniform(visible_to_row(params_, opened, 16 * warp_));
  }

  __device__ __forceinline__ void start_scores() {
    const SharedMatrix q(q_address(), 8 * Line::kRowBytes, kQueryLineBytes);
    const SharedMatrix k(k_address(), 8 * Head::KeyTile::kRowBytes, kLineStride);
    wait_for_turn();
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < Head::kDim / 16; ++step) {
      const uint64_t keys = k.at(Head::KeyTile::advance(0, step));
      if constexpr (Storage::kQueriesInRegisters) {
        start_product<T, Major::K>(scores_.values, queries_[step], keys, step > 0);
      } else {
        const uint64_t queries = q.at(Line::advance(0, step % 4) + step / 4 * kQueryLineBytes);
        start_product<T, Major::K>(scores_.values, queries, keys, step > 0);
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

  __device__ __forceinline__ void start_step() {
    start_scores();
    start_values();
    pass_turn();
  }

  // Turns the finished scores into weights, and awaits the product with V.
  template <Step kStep>
  __device__ __forceinline__ void end_step() {
    pin(scores_.values);
    const int first_key = key_;
    if constexpr (!kSkipsMaximum) release_keys();
    mask(first_key);
    if constexpr (kStep != Step::kLater) rows_.restart_from(scores_);
    if constexpr (kSkipsMaximum) {
      const bool served = rows_.template try_weigh<T>(scores_, params_.scale_log2);
      // This branch also keeps the assembler from moving the wait for the product ahead of the exponentials.
      if (served) release_keys();
      if constexpr (kStep != Step::kFirstOfAll) end_values();
      if (!served) {
        redo_scores();
        mask(key_);
        if (rows_.weigh(scores_, params_.scale_log2) && kStep == Step::kLater) rows_.rescale();
        release_keys(/*redone=*/true);
      }
    } else {
      const bool moved = rows_.weigh(scores_, params_.scale_log2);
      // No mass is negative: the test is there to hold the assembler to this order too.
      if (!(rows_.mass[0] + rows_.mass[1] < 0.f)) wait_for_next_keys();
      if constexpr (kStep != Step::kFirstOfAll) end_values();
      if (moved && kStep == Step::kLater) rows_.rescale();
    }
    pack_weights<T>(weights_, scores_);
    if constexpr (kSkipsMaximum) wait_for_next_keys();
  }

  __device__ void wait_for_next_keys() {
    if (key_ < key_end_) storage_.k_ring.wait_filled(k_turn_);
  }

  __device__ __forceinline__ void end_values() {
    cute::warpgroup_wait<0>();
    pin(rows_.sums.values);
    pin(weights_);
    storage_.v_ring.mark_drained(v_turn_);
    v_turn_ = v_turn_.next();
  }

  __device__ __forceinline__ void mask(int first_key) {
    if (first_key + kKeys > unmasked_end_)
      mask_long_rows(params_, item(item_turn_), 16 * warp_, first_key, scores_);
  }

  // With mma.sync, which one warp can issue alone.
  __device__ __forceinline__ void redo_scores() {
    Fragment<kKeys> redone[1];
    multiply_keys<Head>(redone, k_address(), [&](int, int step, uint32_t (&q)[4]) {
      if constexpr (Storage::kQueriesInRegisters) {
#pragma unroll
        for (int i = 0; i < 4; ++i) q[i] = queries_[step][i];
      } else {
        load_queries(q, step, lane_id());
      }
    });
    scores_ = redone[0];
  }

  __device__ __forceinline__ void release_keys(bool redone = false) {
    redone ? storage_.k_ring.mark_drained_by_lanes(k_turn_) : storage_.k_ring.mark_drained(k_turn_);
    k_turn_ = k_turn_.next();
    key_ += kKeys;
    if (!Storage::kQueriesInRegisters && key_ >= key_end_) q_ring().mark_drained_by_lanes(q_turn());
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
    for (auto& ring : storage.q_rings) ring.init(1, kConsumerWarps / 2);
    storage.k_ring.init(kLoaderWarps, kConsumerWarps);
    storage.v_ring.init(kLoaderWarps, kConsumerWarps);
    fence_for_wgmma();
    if (maps.has_q) cute::prefetch_tma_descriptor(&maps.q);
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

}  // namespace

void launch_long_sm90(const RunParams& params, const Stream& stream) {
  dispatch_head(params.shape, [&]<class Head>() {
    using Storage = HopperStorage<Head>;
    static_assert(sizeof(Storage) <= 227 * 1024);
    launch<long_queries_sm90<Storage>>(
        {.grid = params.config.long_workers, .block = kThreads, .shared_bytes = sizeof(Storage)}, stream,
        params, tensor_maps(params));
  });
}

}  // namespace kernrt::attention
