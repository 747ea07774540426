// Attention for tiles of 128 rows on Hopper, with 16-bit products: prefill. See hopper_kernel.cuh.
//
// In one step a consumer starts Q K^T for a block and P V for the block before, and then makes the first
// one's weights. The steps run on across the end of an item: its last P V goes with the next item's first Q
// K^T.
//
// A consumer takes its softmax while its P V runs. Two named barriers make the consumers start their products
// in turn, so that one's softmax also runs under the other's products.
#pragma once

#include "kernels/attention/fold.cuh"
#include "kernels/attention/hopper_kernel.cuh"

namespace kernrt::attention {
namespace {

using namespace hopper;

enum class Step { kFirstOfAll, kFirstOfItem, kLater };

template <class Storage>
class Consumer : ConsumerBase<Storage> {
  using Base = ConsumerBase<Storage>;
  using Base::item, Base::end_rows, Base::ended_factors, Base::q_ring, Base::q_turn, Base::q_matrix,
      Base::k_matrix, Base::q_address, Base::k_address;
  using Base::params_, Base::storage_, Base::warp_, Base::item_turn_, Base::k_turn_, Base::key_,
      Base::key_end_, Base::unmasked_;

 public:
  using Head = Storage::Head;
  using T = Head::Element;
  static constexpr int kKeys = Storage::kKeys;
  // It holds K for longer. That costs more than it saves where the products are long enough to hide a
  // softmax, and it makes a row's bits depend on its neighbours.
  static constexpr bool kSkipsMaximum = Head::kDim < 256 && !Head::kGeneral;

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
      : Base(params, storage, warp), scores_(scores), weights_(weights), rows_(rows) {}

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
      total_rows(item(item_turn_ - 1));
      cute::warpgroup_wait<1>();
      end_step<Step::kFirstOfItem>();
      write_rows(item(item_turn_ - 1));
      rows_.sums = {};
    }

    start_values();
    total_rows(item(item_turn_));
    cute::warpgroup_wait<0>();
    pin(rows_.sums.values);
    write_rows(item(item_turn_));
    if (warp_ / 4 == 0) wait_for_turn();  // takes the other's last pass, to leave the barrier clear
  }

  __device__ void wait_for_turn() const {
    if (Storage::consumers(params_) > 1) cutlass::arch::NamedBarrier::sync(2 * kWarpgroupSize, warp_ / 4);
  }
  __device__ void pass_turn() const {
    if (Storage::consumers(params_) > 1)
      cutlass::arch::NamedBarrier::arrive(2 * kWarpgroupSize, 1 - warp_ / 4);
  }

  __device__ RowTotal& segment_total() const {
    const int lane = lane_id_afresh();
    return storage_.segment_totals[warp_][lane / 4 * 2 + lane % 2];
  }

  __device__ __forceinline__ void total_rows(const WorkItem& ended) {
    const RowTotal total = rows_.own_total(params_.scale_log2);
    if (!is_segment<Head>(params_, ended)) return end_rows(ended, total);
    if (lane_id_afresh() % 4 < 2) segment_total() = total;
  }

  __device__ __forceinline__ void write_rows(const WorkItem& ended) {
    if (is_segment<Head>(params_, ended)) {
      __syncwarp();
      const RowTotal total = segment_total();
      __syncwarp();
      return end_segment<Head>(params_, ended, 16 * warp_, total, rows_.sums);
    }
    write_long_rows<Head>(params_, ended, 16 * warp_, rows_.sums, ended_factors());
  }

  __device__ void wait_for_next_keys() {
    if (key_ < key_end_) storage_.k_ring.wait_filled(k_turn_);
  }

  __device__ __forceinline__ void release_keys(bool redone = false) {
    redone ? storage_.k_ring.mark_drained_by_lanes(k_turn_) : storage_.k_ring.mark_drained(k_turn_);
    k_turn_ = k_turn_.next();
    key_ += kKeys;
    if (!Storage::kQueriesInRegisters && key_ >= key_end_) q_ring().mark_drained_by_lanes(q_turn());
  }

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

  __device__ __forceinline__ void read_item() {
    if constexpr (Storage::kQueriesInRegisters) q_ring().mark_drained_by_lanes(q_turn());
    Base::read_item();
  }

  __device__ __forceinline__ void start_scores() {
    const SharedMatrix q = q_matrix(0), k = k_matrix(k_turn_.stage());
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
    const auto v = SharedMatrix(shared_address(storage_.v), kGroupBytes, kLineStride)
                       .following(v_turn_.stage(), Storage::kVBytes);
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
    if constexpr (Head::kGeneral) {
      if (params_.adjusts_scores) adjust_scores(params_, item(item_turn_), 16 * warp_, first_key, scores_);
      vary_scores(params_, item(item_turn_), 16 * warp_, first_key, scores_);
    }
    if constexpr (kSkipsMaximum) {
      mask_and_find_peaks<kStep>(first_key);
    } else {
      mask(first_key);
      if constexpr (kStep != Step::kLater) rows_.restart();
    }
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

  __device__ __forceinline__ void end_values() {
    cute::warpgroup_wait<0>();
    pin(rows_.sums.values);
    pin(weights_);
    storage_.v_ring.mark_drained(v_turn_);
    v_turn_ = v_turn_.next();
  }

  __device__ __forceinline__ void mask(int first_key) {
    mask_scores<Head::kGeneral>(params_, item(item_turn_), 16 * warp_, unmasked_, first_key, scores_);
  }

  // Each row takes its peak from the first block that it sees, which in a window need not be the item's
  // first.
  template <Step kStep>
  __device__ __forceinline__ void mask_and_find_peaks(int first_key) {
    if constexpr (kStep != Step::kLater) {
      mask(first_key);
      rows_.restart_from(scores_, first_key < unmasked_.begin);
    } else if (needs_mask({unmasked_.begin + 1, unmasked_.end}, first_key, kKeys)) {
      mask(first_key);
      if (first_key <= unmasked_.begin) rows_.start_late_rows(scores_);
    }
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

  Storage::VTurn v_turn_;
  uint32_t queries_[Head::kDim / 16][4];
  Fragment<kKeys>& scores_;
  uint32_t (&weights_)[kKeys / 16][4];
  OnlineSoftmax<Head::kDimV>& rows_;
};

}  // namespace

template <Flavour kFlavour>
void launch_long_sm90(const KernelParams& params, const Stream& stream) {
  dispatch_head<kFlavour, pass_columns(true)>(params.shape, [&]<class Head>() {
    launch_hopper_kernel<HopperStorage<Head>, Consumer>(params, stream);
  });
}

}  // namespace kernrt::attention
