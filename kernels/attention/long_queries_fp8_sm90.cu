// Attention for tiles of 128 rows on Hopper, with both products in e4m3. See hopper_kernel.cuh.
//
// Exponentials would take longer than the products. But the byte of an e4m3 number is close to eight times
// its logarithm, so a score becomes a weight by a multiply-add and a rounding to an integer. A row's greatest
// score in a block gives exactly 448. The others are within 8%, and right on average; true rounding is within
// 6%. V has a column of ones, so the rows are normalised by the very weights that they were made with.
//
// The tensor cores add up FP8 products in only about 13 bits, and a long sum would stop growing. So each
// block's P V starts from zero, and is then added to sums in fp32. That addition also changes their scale to
// the block's.
#include "kernels/attention/fp8_tiles.cuh"
#include "kernels/attention/hopper_kernel.cuh"

namespace kernrt::attention {
namespace {

using namespace hopper;

[[maybe_unused]] constexpr float kTopByte = 0x7e, kTopWeight = 448;
// A block counts as no lower than this under the highest, which keeps the sums in range.
[[maybe_unused]] constexpr float kMaxDrop = 40 * kLevelsInOctave;
// Beyond this many levels to a score, the rounding of a level could exceed a byte's range.
[[maybe_unused]] constexpr float kMaxFusedScale = 14;

// Rounded and clamped to 0..255, with NaN as 0. `first` goes to the lowest byte.
[[maybe_unused]] __device__ __forceinline__ uint32_t pack_bytes(float first, float second, float third,
                                                                float fourth) {
  uint32_t word;
  asm("{.reg .s32 a, b, c, d, high;\n"
      "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;\n"
      "cvt.pack.sat.u8.s32.b32 high, d, c, 0;\n"
      "cvt.pack.sat.u8.s32.b32 %0, b, a, high;}"
      : "=r"(word)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return word;
}

// The bytes lose a NaN, so it must reach the row through its maximum.
[[maybe_unused]] __device__ __forceinline__ float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

template <int kKeys>
__device__ __forceinline__ float greatest_in_row(const Fragment<kKeys>& scores, int half) {
  float chains[2] = {scores.values[0][2 * half], scores.values[0][2 * half + 1]};
#pragma unroll
  for (int at = 2; at < kKeys / 4; ++at)
    chains[at % 2] = max_or_nan(chains[at % 2], scores.values[at / 2][2 * half + at % 2]);
  float top = max_or_nan(chains[0], chains[1]);
  top = max_or_nan(top, __shfl_xor_sync(kAllLanes, top, 1));
  return max_or_nan(top, __shfl_xor_sync(kAllLanes, top, 2));
}

template <class Storage>
class Fp8Consumer : ConsumerBase<Storage> {
  using Base = ConsumerBase<Storage>;
  using Base::item, Base::end_rows, Base::ended_factors, Base::q_ring, Base::q_turn, Base::q_matrix,
      Base::k_matrix;
  using Base::params_, Base::storage_, Base::warp_, Base::item_turn_, Base::k_turn_, Base::key_,
      Base::key_end_, Base::unmasked_;
  using Head = Storage::Head;

  static constexpr int kKeys = Storage::kKeys, kMassGroup = Head::kDimV / 8;
  using Sums = Fragment<Storage::kTransposedRows>;

 public:
  // The large arrays are separate variables: in one object, the compiler would give up on registers for them.
  __device__ __forceinline__ static void run(const RunParams& params, Storage& storage, int warp) {
    Fragment<kKeys> scores;
    uint32_t weights[kKeys / 32][4];
    Sums block_sums, sums;
    Fp8Consumer(params, storage, warp, scores, weights, block_sums, sums).follow_items();
  }

 private:
  __device__ Fp8Consumer(const RunParams& params, Storage& storage, int warp, Fragment<kKeys>& scores,
                         uint32_t (&weights)[kKeys / 32][4], Sums& block_sums, Sums& sums)
      : Base(params, storage, warp),
        scores_(scores),
        weights_(weights),
        block_sums_(block_sums),
        sums_(sums) {}

  __device__ __forceinline__ void follow_items() {
    take_queries();
    start_scores();
    while (true) {
      open_item();
      wait_for_next_stage();
      cute::warpgroup_wait<0>();
      take_scores();
      weigh(is_careful_);
      if (is_careful_) {
        while (key_ < key_end_) take_step(true);
      } else {
        while (key_ < key_end_) take_step(false);
      }
      if (uniform(item(item_turn_).next) == kNone) break;
      ++item_turn_;
      take_queries();
      start_products();
      cute::warpgroup_wait<1>();
      end_item(item(item_turn_ - 1));
    }
    storage_.k_ring.wait_filled(k_turn_);
    start_values();
    cute::warpgroup_wait<0>();
    end_item(item(item_turn_));
  }

  // Anew in each step, or the assembler would keep the descriptors in registers that cannot be spared.
  __device__ void note_stages() { stages_ = uniform(q_turn().stage() * Storage::kStages + k_turn_.stage()); }

  __device__ __forceinline__ void take_queries() {
    note_stages();
    q_ring().wait_filled(q_turn());
    fence_for_wgmma();
    storage_.k_ring.wait_filled(k_turn_);
  }

  __device__ __forceinline__ void open_item() {
    Base::read_item();
    unmasked_.end = lesser(unmasked_.end, key_end_ - 1);
    const float2 scales = row_scales();
    is_careful_ =
        __any_sync(kAllLanes, params_.lse.data != nullptr || fmaxf(scales.x, scales.y) > kMaxFusedScale);
    levels() = {{-FLT_MAX, -FLT_MAX}, {-FLT_MAX, -FLT_MAX}};
    exact_mass() = {};
    sums_ = {};
  }

  // From a score to a level.
  __device__ float2 row_scales() const {
    return storage_.row_scales[item_turn_ % Storage::kItemSlots][warp_][lane_id_afresh() / 4];
  }
  __device__ Levels& levels() const { return storage_.levels[warp_][lane_id_afresh()]; }
  __device__ float2& exact_mass() const { return storage_.exact_masses[warp_][lane_id_afresh()]; }

  __device__ __forceinline__ void start_scores() {
    const SharedMatrix q = q_matrix(stages_ / Storage::kStages), k = k_matrix(stages_ % Storage::kStages);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < Head::kDim / 32; ++step) {
      const uint64_t queries = q.at(Line::advance(0, step % 4) + step / 4 * kQueryLineBytes);
      start_product<E4M3, Major::K>(scores_.values, queries, k.at(Head::KeyTile::advance(0, step)), step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void start_values() {
    using Rows = Storage::TransposedTile;
    const auto v = SharedMatrix(shared_address(storage_.transposed), 8 * Rows::kRowBytes, kLineStride)
                       .following(stages_ % Storage::kStages, sizeof(storage_.transposed[0]));
    pin(weights_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kKeys / 32; ++step)
      start_product<E4M3, Major::K>(block_sums_.values, weights_[step], v.at(Rows::advance(0, step)),
                                    step > 0);
    cute::warpgroup_commit_batch();
  }

  // Once the product with V has been awaited.
  __device__ __forceinline__ void add_block() {
    pin(block_sums_.values);
    pin(weights_);

#pragma unroll
    for (int at = 0; at < Storage::kTransposedRows / 2; ++at)
      sums_[at] = fmaf(sums_[at], ratios_[half_of(at)], block_sums_[at]);
  }

  // Within an item, while a product runs.
  __device__ void wait_for_next_stage() const {
    if (key_ + kKeys < key_end_) storage_.k_ring.wait_filled(k_turn_.next());
  }

  __device__ __forceinline__ void start_products() {
    start_values();
    start_scores();
  }

  // The additions fill the gaps of the search for the maxima. That beats doing either under a product, whose
  // sums take up the registers' ports.
  __device__ __forceinline__ void take_step(bool is_careful) {
    start_products();
    wait_for_next_stage();
    cute::warpgroup_wait<0>();
    pin(weights_);
    take_scores();
    add_block();
    weigh(is_careful);
  }

  __device__ __forceinline__ void weigh(bool is_careful) {
    const float tops[2] = {greatest_in_row(scores_, 0), greatest_in_row(scores_, 1)};
    const float2 pair = row_scales();
    const float scales[2] = {pair.x, pair.y};
    Levels now = levels();
    float offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Levels are rounded up and offsets down, so that no byte exceeds the top one.
      const float level = max_or_nan(__fmul_ru(tops[half], scales[half]), now.highest[half] - kMaxDrop);
      ratios_[half] = approximate_exp2((now.last[half] - level) * (1 / kLevelsInOctave));
      offsets[half] = __fsub_rd(kTopByte, level);
      now.last[half] = level;
      now.highest[half] = fmaxf(now.highest[half], level);
    }
    levels() = now;
    if (is_careful) take_care(tops, scales, now, offsets);
#pragma unroll
    for (int at = 0; at < kKeys / 8; ++at) {
      const int half = at % 2, first = at / 2 * 8 + 2 * half;
      auto byte = [&](int score) { return fmaf(scores_[first + score], scales[half], offsets[half]); };
      weights_[at / 4][at % 4] = pack_bytes(byte(0), byte(1), byte(4), byte(5));
    }
  }

  __device__ __forceinline__ void take_scores() {
    pin(scores_.values);
    // An item's last block also frees Q.
    if (needs_mask(unmasked_, key_, kKeys)) {
      if (key_ + kKeys >= key_end_) q_ring().mark_drained_by_lanes(q_turn());
      mask_scores<true, false>(params_, item(item_turn_), 16 * warp_, Base::noted_unmasked(), key_, scores_);
    }
    storage_.k_ring.mark_drained(k_turn_);
    k_turn_ = k_turn_.next();
    note_stages();
    key_ += kKeys;
  }

  // Subtracts the greatest score before scaling, and sums true exponentials for the log-sum-exp.
  __device__ __forceinline__ void take_care(const float (&tops)[2], const float (&scales)[2],
                                            const Levels& now, float (&offsets)[2]) {
    float2 mass = exact_mass();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float base = exponent_base(tops[half]), drop = now.last[half] - __fmul_ru(base, scales[half]);
      offsets[half] = kTopByte - drop;
      float added = 0.f;
#pragma unroll
      for (int at = 0; at < kKeys / 4; ++at) {
        float& score = scores_.values[at / 2][2 * half + at % 2];
        score -= base;
        added += approximate_exp2(fmaf(score, scales[half] / kLevelsInOctave, -drop / kLevelsInOctave));
      }
      float& total = half ? mass.y : mass.x;
      total = fmaf(total, ratios_[half], added);
    }
    exact_mass() = mass;
  }

  __device__ __forceinline__ void end_item(const WorkItem& ended) {
    add_block();
    const float2 exact = exact_mass();
    const float used = lane_id_afresh() % 2 ? sums_.values[kMassGroup][2] : sums_.values[kMassGroup][0];
    RowTotal total = total_of_own_row(Levels(levels()).last, {exact.x, exact.y});
    total = {total.peak / kLevelsInOctave, is_careful_ ? total.mass : used * (1 / kTopWeight)};
    end_rows(ended, total, used == 0.f ? 0.f : total.mass * approximate_reciprocal(used));
    write_rows(ended);
  }

  __device__ __forceinline__ void write_rows(const WorkItem& ended) {
    using T = Head::Element;
    const RowTargets targets(params_, ended, 16 * warp_);
    const float2 factors = ended_factors();
    const int lane = lane_id_afresh() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto columns = [&](int step) {
        return scaled(neighbouring_sums(sums_, step, half), half ? factors.y : factors.x);
      };
      if (ended.slot == kNone) {
        const int columns_kept = targets.has(half) ? params_.shape.head_dim_v : 0;
        auto* target = reinterpret_cast<uint2*>(targets.output<T>(half)) + lane;
#pragma unroll
        for (int step = 0; step < Head::kDimV / 16; ++step) {
          const float4 values = columns(step);
          store_if(16 * step < columns_kept, target + 4 * step,
                   {pack_pair<T>(values.x, values.y), pack_pair<T>(values.z, values.w)});
        }
      } else if (targets.has(half)) {
        auto* target = reinterpret_cast<float4*>(targets.partial(half, Head::kDimV)) + lane;
#pragma unroll
        for (int step = 0; step < Head::kDimV / 16; ++step) target[4 * step] = columns(step);
      }
    }
  }

  uint32_t stages_;  // of Q and K
  bool is_careful_;
  float ratios_[2];  // from the sums' level to that of the block whose weights are packed
  Fragment<kKeys>& scores_;
  uint32_t (&weights_)[kKeys / 32][4];
  Sums &block_sums_, &sums_;
};

}  // namespace

void launch_long_fp8_sm90(const RunParams& params, const Stream& stream) {
  dispatch_head<Variant::kFp8>(params.shape, [&]<class Head>() {
    if constexpr (Head::kDim <= kMaxFp8Dim)
      launch_hopper_kernel<HopperStorage<Head>, Fp8Consumer>(params, stream);
  });
}

}  // namespace kernrt::attention
