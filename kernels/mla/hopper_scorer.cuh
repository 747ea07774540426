// The warpgroup that turns each block of keys into weights. It keeps the queries' latent part in registers.
#pragma once

#include "kernels/mla/hopper_storage.cuh"

namespace kernrt::mla {

template <class T>
class Scorer {
 public:
  __device__ Scorer(const HopperArguments& arguments, Storage& storage, int warp)
      : arguments_(arguments), launch_(arguments.launch), storage_(storage), warp_(warp) {}

  __device__ __forceinline__ void run() {
    const float scale_log2 = uniform(launch_.score_scale());
    for (uint32_t index = 0;; ++index) {
      const WorkItem& item = storage_.items[index % 4];
      take_queries();
      find_visible_keys(item);
      softmax_.restart();
#pragma unroll 1
      for (int32_t left = uniform(blocks_of(item)); left > 0; --left) weigh_block(scale_log2);
      hopper::fence_for_wgmma();
      storage_.weighed[turn_.stage()].arrive();
      turn_ = turn_.next();
      const int lane = lane_id_afresh(), row = 16 * warp_ + lane / 4 + lane % 2 * 8;
      const RowTotal total = softmax_.own_total(scale_log2);
      if (lane % 4 < 2) {
        storage_.endings[index % 2][row] =
            end_row(launch_, item, own_worker(launch_), own_slab(launch_) * kHopperSlabRows + row, total);
      }
      const bool is_last = uniform(item.next) == kNone;
      storage_.ended[index % 2].arrive();
      if (is_last) return;
    }
  }

 private:
  static constexpr int kSlices = kChunkChannels / 16;  // WGMMAs to a chunk

  static constexpr int kHeldSlices = kLatentDim / 16 - 1;
  // By the first the traded slice's product has finished. At the second the block before is handed over.
  static constexpr int kTradeAt = 12, kHandOverAt = 26;

  __device__ static void sync_warpgroup() { cutlass::arch::NamedBarrier::sync(kWarpgroupSize, 0); }

  // Unlike an `if`, it never becomes a branch between products.
  __device__ __forceinline__ static void arrive_if(bool wanted, hopper::Barrier& barrier) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p mbarrier.arrive.shared::cta.b64 _, [%1];}" ::"r"(
                     uint32_t{wanted}),
                 "r"(shared_address(&barrier))
                 : "memory");
  }

  // Of 184 registers, WGMMA can name neither the first 24 nor the last 2, which leaves out one slice of the
  // queries. It borrows the place of another.
  __device__ __forceinline__ void trade_slices() {
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      asm volatile("xor.b32 %0, %0, %1;\nxor.b32 %1, %1, %0;\nxor.b32 %0, %0, %1;"
                   : "+r"(q_[0][at]), "+r"(q_[kHeldSlices][at])::"memory");
    }
  }

  // The stage stays open, as that of a block does, until the next block begins.
  __device__ __forceinline__ void take_queries() {
    storage_.filled[turn_.stage()].wait(turn_.parity());
    const uint32_t stage = storage_.address_of(turn_), row = matrix_row(warp_);
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const uint32_t group = 2 * warp_ + at / 2, offset = at % 2 * kChunkBytes / 2 + 16 * lane_id_afresh();
      shared_at<uint4>(shared_address(storage_.q_pe) + group * kChunkBytes + offset) =
          shared_at<uint4>(stage + group * kGroupBytes + kRopeOffset + offset);
    }
    hopper::fence_for_wgmma();
#pragma unroll
    for (int at = 0; at < kLatentDim / 16; ++at)
      load_matrices(q_[at], stage + (row ^ at % kSlices * 32) + at / kSlices * kChunkBytes);
    sync_warpgroup();
  }

  __device__ __forceinline__ void find_visible_keys(const WorkItem& item) {
    const int lane = lane_id_afresh();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int32_t row =
          item.row_begin + own_slab(launch_) * kHopperSlabRows + 16 * warp_ + lane / 4 + 8 * half;
      const int32_t end = launch_.view_of<false>(item.request, launch_.group.quotient(row)).keys.end;
      visible_[half] = lesser(end, item.key_end) - item.key_begin - lane % 4 * 2;
    }
  }

  __device__ __forceinline__ void weigh_block(float scale_log2) {
    // The value warps get the block before only once these products are nearly all issued, so that theirs
    // fill the tensor cores during this block's softmax. That is not worth waiting for keys.
    hopper::Barrier& before = storage_.weighed[turn_.stage()];
    turn_ = turn_.next();
    hopper::Barrier& filled = storage_.filled[turn_.stage()];
    const bool defers = __all_sync(kAllLanes, filled.test_wait(turn_.parity()));
    hopper::fence_for_wgmma();  // for the weights before, and for these keys
    if (!defers) {
      before.arrive();
      filled.wait(turn_.parity());
      hopper::fence_for_wgmma();
    }

    const uint32_t stage = storage_.address_of(turn_);
    const hopper::SharedMatrix keys = matrix_at(stage), q_pe(shared_address(storage_.q_pe), kChunkBytes, 0);
    Fragment<kBlockKeys> scores;
    auto multiply = [&](const uint32_t (&q)[4], int at, bool adds) {
      hopper::start_product<T, hopper::Major::K>(
          scores.values, q, keys.at(at / kSlices * kChunkBytes + at % kSlices * 32), adds);
    };
    trade_slices();
    cute::warpgroup_arrive();
    multiply(q_[0], kHeldSlices, false);
    cute::warpgroup_commit_batch();
#pragma unroll
    for (int at = 1; at < kHeldSlices; ++at) {
      if (at == kTradeAt) {
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        trade_slices();
        cute::warpgroup_arrive();
        multiply(q_[0], 0, true);
      }
      multiply(q_[at], at, true);
      if (at == 1) {
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice)
          hopper::start_product<T, hopper::Major::K>(scores.values, q_pe.at(32 * slice),
                                                     keys.at(kRopeOffset + 32 * slice), true);
      }
      if (at == kHandOverAt) arrive_if(defers, before);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    hopper::pin(scores.values);

    if (visible_[0] < kBlockKeys - 6) {
#pragma unroll
      for (int at = 0; at < kBlockKeys / 2; ++at) {
        if (at / 4 * 8 + at % 2 >= visible_[attention::half_of(at)]) scores[at] = -INFINITY;
      }
    }
    visible_[0] -= kBlockKeys, visible_[1] -= kBlockKeys;
    sync_warpgroup();  // no product reads the rope channels any more
    softmax_.decay[0] = softmax_.decay[1] = 1.f;
    softmax_.weigh(scores, scale_log2);
    const int lane = lane_id_afresh();
    if (lane % 4 == 0)
      storage_.decays[turn_.stage()][8 * warp_ + lane / 4] = {softmax_.decay[0], softmax_.decay[1]};
    uint32_t weights[kSlices][4];
    attention::pack_weights<T>(weights, scores);
    const uint32_t row = matrix_row(warp_);
#pragma unroll
    for (int at = 0; at < kSlices; ++at) store_matrices(stage + kRopeOffset + (row ^ 32 * at), weights[at]);
  }

  const HopperArguments& arguments_;
  const Launch& launch_;
  Storage& storage_;
  const int32_t warp_;
  StageTurn turn_;
  uint32_t q_[kLatentDim / 16][4];
  int32_t visible_[2];                   // keys of the block that each row sees, from this lane's first
  attention::OnlineSoftmax<8> softmax_;  // its sums are not used
};

}  // namespace kernrt::mla
