// The two warpgroups that each hold half of the rows' sums, add the weighted values to them, and load in
// between.
#pragma once

#include "kernels/mla/hopper_loader.cuh"

namespace kernrt::mla {

template <class T, Keys kKind>
class Summer {
 public:
  __device__ Summer(const HopperArguments& arguments, Storage& storage, int warp)
      : arguments_(arguments),
        launch_(arguments.launch),
        storage_(storage),
        warp_(warp),
        loader_(arguments, storage, warp) {}

  // One loop with one call of the loader, since a short run waits for cold code.
  __device__ __forceinline__ void run() {
    // It begins before the first stage, to fill the ring.
    int32_t left = kFillsLate ? 1 - kStages : -kStages;  // blocks of the item; 0 at its queries
    StageTurn turn = StageTurn::after(2 * kStages + left);
    for (uint32_t index = 0;; turn = turn.next()) {
      const WorkItem& item = storage_.items[index % 4];
      if (left >= 0) storage_.weighed[turn.stage()].wait(turn.parity());
      if (left > 0) start_values(turn);
      if constexpr (kFillsLate) loader_.fill(turn.next().next());
      cute::warpgroup_wait<0>();
      hopper::pin(sums_.values);
      const bool ends_item = left == 1;
      if (ends_item) end_item(item, index++, turn);
      const bool is_last = ends_item && uniform(item.next) == kNone;
      if (left >= 0) {
        left = left == 0 ? uniform(blocks_of(item)) : left - 1;
        drain(turn);
      } else {
        ++left;
      }
      if (is_last) return;
      if constexpr (!kFillsLate) loader_.fill(turn);
    }
  }

 private:
  static constexpr int kColumns = kLatentDim / 2;
  // Beside this much shared memory, L1 has room for few copies, and a warp waits to issue the others. So it
  // issues them under its next product.
  static constexpr bool kFillsLate = kKind == Keys::kGathered;

  __device__ uint32_t own_half(StageTurn turn) const {
    return storage_.address_of(turn) + warp_ / 4 * kRopeOffset / 2;
  }

  __device__ __forceinline__ void start_values(StageTurn turn) {
    const float2 decay = storage_.decays[turn.stage()][warp_ % 4 * 8 + lane_id_afresh() / 4];
    if (__any_sync(kAllLanes, decay.x != 1.f || decay.y != 1.f)) {
#pragma unroll
      for (int at = 0; at < kColumns / 2; ++at) sums_[at] *= attention::half_of(at) ? decay.y : decay.x;
    }
    const hopper::SharedMatrix weights = matrix_at(storage_.address_of(turn) + kRopeOffset),
                               values = matrix_at(own_half(turn));
    hopper::pin(sums_.values);
    cute::warpgroup_arrive();
#pragma unroll
    for (int at = 0; at < kBlockKeys / 16; ++at)
      hopper::start_product<T, hopper::Major::MN>(sums_.values, weights.at(32 * at),
                                                  values.at(2 * at * kGroupBytes), true);
    cute::warpgroup_commit_batch();
  }

  // A CTA waits for each stage to be drained in both of a pair, so neither exits while the other uses it.
  __device__ __forceinline__ void drain(StageTurn turn) const {
    hopper::Barrier& drained = storage_.drained[turn.stage()];
    drained.arrive();
    if (arguments_.paired && cute::elect_one_sync()) drained.arrive(own_slab(launch_) ^ 1);
    __syncwarp();
    drained.wait(turn.parity());
  }

  __device__ __forceinline__ void end_item(const WorkItem& item, uint32_t index, StageTurn turn) {
    const int32_t first_row = own_slab(launch_) * kHopperSlabRows + warp_ % 4 * 16;
    const RowEnding* endings = storage_.endings[index % 2] + warp_ % 4 * 16;
    cutlass::arch::NamedBarrier::sync(kWarpgroupSize, 1 + warp_ / 4);  // no product reads this half any more
    storage_.ended[index % 2].wait(index / 2 % 2);
    if (const int32_t rows = uniform(rows_of(launch_, item)) - first_row; rows > 0) {
      if (uniform(is_segment(launch_, item))) {
        store_segment<T>(launch_, item, own_worker(launch_), first_row, warp_ / 4 * kColumns, endings, sums_);
      } else {
        stage_sums(own_half(turn), endings);
        store_staged(own_half(turn), item, first_row, rows);
      }
    }
    __syncwarp();
    sums_ = {};
  }

  // The rows replace the values that they were summed from.
  __device__ __forceinline__ void stage_sums(uint32_t half, const RowEnding* endings) const {
    const int lane = lane_id_afresh();
    const float factors[2] = {endings[lane / 4].factor, endings[lane / 4 + 8].factor};
    const uint32_t row = half + matrix_row(warp_ % 4);
#pragma unroll
    for (int at = 0; at < kColumns / 16; ++at) {
      uint32_t pairs[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float* own = sums_.values[2 * at + pair / 2] + pair % 2 * 2;
        pairs[pair] = pack_pair<T>(own[0] * factors[pair % 2], own[1] * factors[pair % 2]);
      }
      store_matrices((row ^ at % 4 * 32) + at / 4 * kChunkBytes, pairs);
    }
    hopper::fence_for_wgmma();  // tensor copies overwrite them
    __syncwarp();
  }

  __device__ __forceinline__ void store_staged(uint32_t half, const WorkItem& item, int32_t first_row,
                                               int32_t rows) const {
    const int lane = lane_id_afresh(), piece = lane % 8;
    const WorkItem own = item;
#pragma unroll
    for (int row = lane / 8, done = 0; done < 16; row += 4, done += 4) {
      uint4* target =
          reinterpret_cast<uint4*>(target_row<T>(launch_, own, first_row + row) + warp_ / 4 * kColumns) +
          piece;
      const uint32_t source =
          half + (warp_ % 4 * 2 + done / 8) * kGroupBytes + row % 8 * kLineBytes + 16 * (piece ^ row % 8);
#pragma unroll
      for (int chunk = 0; chunk < kLatentChunks / 2; ++chunk)
        attention::store_if(row < rows, target + 8 * chunk, shared_at<uint4>(source + chunk * kChunkBytes));
    }
  }

  const HopperArguments& arguments_;
  const Launch& launch_;
  Storage& storage_;
  const int32_t warp_;
  Loader<T, kKind> loader_;
  Fragment<kColumns> sums_{};
};

}  // namespace kernrt::mla
