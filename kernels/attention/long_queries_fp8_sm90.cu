// Attention for tiles of 128 rows on Hopper, with both products in e4m3. See hopper_kernel.cuh.
//
// Exponentials would take longer than the products. But the byte of an e4m3 number is close to eight times
// its logarithm, so a score becomes a weight by a multiply-add and a rounding to an integer. A row's greatest
// score in a step gives exactly 448. The others are within 8%, and right on average; true rounding is within
// 6%. V has a column of ones, so the rows are normalised by the very weights that they were made with.
//
// The tensor cores add up FP8 products in only about 13 bits, and a long sum would stop growing. So each
// step's P V starts from zero, and is then added to sums in fp32. That addition also changes their scale to
// the step's.
//
// A step takes two blocks, to halve those additions. Its P V lands in the registers that its scores have
// left, so a consumer's two products run in turn, and the other consumer fills the gaps.
#include "kernels/attention/fp8_tiles.cuh"
#include "kernels/attention/hopper_kernel.cuh"

namespace kernrt::attention {
namespace {

using namespace hopper;

[[maybe_unused]] constexpr float kTopByte = 0x7e, kTopWeight = 448;
// A step counts as no lower than this under the highest, which keeps the sums in range.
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

// Of the bits of a row's scores as integers, which one instruction compares three at a time.
template <bool kLeast, int kBlocks, int kKeys>
__device__ __forceinline__ int extreme_bits(const Fragment<kKeys> (&scores)[kBlocks], int half) {
  auto extreme = [](int a, int b, int c) { return kLeast ? __vimin3_s32(a, b, c) : __vimax3_s32(a, b, c); };
  auto bits = [&](int group, int i) {
    return __float_as_int(scores[group / (kKeys / 8)].values[group % (kKeys / 8)][2 * half + i]);
  };
  int chains[2] = {bits(0, 0), bits(0, 1)};
#pragma unroll
  for (int group = 1; group < kBlocks * kKeys / 8; ++group)
    chains[group % 2] = extreme(chains[group % 2], bits(group, 0), bits(group, 1));
  const int own = extreme(chains[0], chains[1], chains[1]);
  const int pair = __shfl_xor_sync(kAllLanes, own, 1), across = __shfl_xor_sync(kAllLanes, own, 2);
  return extreme(extreme(own, pair, across), __shfl_xor_sync(kAllLanes, own, 3), own);
}

// Floats order as their bits do, with the tensor cores' NaN on top, except that negative ones are reversed.
template <int kBlocks, int kKeys>
__device__ __forceinline__ void find_tops(const Fragment<kKeys> (&scores)[kBlocks], float (&tops)[2]) {
  int bits[2] = {extreme_bits<false>(scores, 0), extreme_bits<false>(scores, 1)};
  if (__any_sync(kAllLanes, (bits[0] | bits[1]) < 0)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int least = extreme_bits<true>(scores, half);
      if (bits[half] < 0) bits[half] = least;
    }
  }
  tops[0] = __int_as_float(bits[0]);
  tops[1] = __int_as_float(bits[1]);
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
    Sums step_sums, sums;
    Fp8Consumer(params, storage, warp, step_sums, sums).follow_items();
  }

 private:
  __device__ Fp8Consumer(const RunParams& params, Storage& storage, int warp, Sums& step_sums, Sums& sums)
      : Base(params, storage, warp), step_sums_(step_sums), sums_(sums) {}

  __device__ __forceinline__ void follow_items() {
    for (;; ++item_turn_) {
      open_item();
      while (key_ + kKeys < key_end_) take_step<2>();
      if (key_ < key_end_) take_step<1>();
      q_ring().mark_drained_by_lanes(q_turn());
      end_item(item(item_turn_));
      if (uniform(item(item_turn_).next) == kNone) return;
    }
  }

  __device__ __forceinline__ void open_item() {
    q_ring().wait_filled(q_turn());
    fence_for_wgmma();
    Base::read_item();
    key_end_ = greater(key_end_, key_ + 1);  // an item with no keys has one block all the same
    wait_for_keys();
    const float2 scales = row_scales();
    is_careful_ =
        __any_sync(kAllLanes, params_.lse.data != nullptr || fmaxf(scales.x, scales.y) > kMaxFusedScale);
    levels() = {{-FLT_MAX, -FLT_MAX}, {-FLT_MAX, -FLT_MAX}};
    exact_mass() = {};
    sums_ = {};
  }

  // Those of the next step.
  __device__ void wait_for_keys() const {
    if (key_ < key_end_) storage_.k_ring.wait_filled(k_turn_);
    if (key_ + kKeys < key_end_) storage_.k_ring.wait_filled(k_turn_.next());
  }

  // From a score to a level.
  __device__ float2 row_scales() const {
    return storage_.row_scales[item_turn_ % Storage::kItemSlots][warp_][lane_id_afresh() / 4];
  }
  __device__ Levels& levels() const { return storage_.levels[warp_][lane_id_afresh()]; }
  __device__ float2& exact_mass() const { return storage_.exact_masses[warp_][lane_id_afresh()]; }

  template <int kBlocks>
  __device__ __forceinline__ void take_step() {
    Fragment<kKeys> scores[kBlocks];
    uint32_t weights[kBlocks][kKeys / 32][4];
    const typename Storage::KTurn k_turns[2] = {k_turn_, k_turn_.next()};
    const typename Storage::TransposedTurn v_turns[2] = {v_turn_, v_turn_.next()};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) start_scores(scores[block], k_turns[block]);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) storage_.transposed_ring.wait_filled(v_turns[block]);
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      pin(scores[block].values);
      storage_.k_ring.mark_drained(k_turns[block]);
    }

    if (needs_mask(unmasked_, key_, kBlocks * kKeys)) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        mask_scores<true, false>(params_, item(item_turn_), 16 * warp_, Base::noted_unmasked(),
                                 key_ + block * kKeys, scores[block]);
      }
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      pin(scores[block].values);  // or they would be kept as bits too
    const Rounding rounding = choose_levels(scores);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) weigh(weights[block], scores[block], rounding);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) pin(weights[block]);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) start_values(weights[block], v_turns[block], block > 0);

    k_turn_ = k_turns[kBlocks - 1].next();
    v_turn_ = v_turns[kBlocks - 1].next();
    key_ += kBlocks * kKeys;
    wait_for_keys();
    cute::warpgroup_wait<0>();
    pin(step_sums_.values);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      pin(weights[block]);
      storage_.transposed_ring.mark_drained(v_turns[block]);
    }
    add_step();
  }

  __device__ __forceinline__ void start_scores(Fragment<kKeys>& scores, Storage::KTurn turn) {
    // Anew in each step, or the assembler would keep the descriptors in registers that cannot be spared.
    const uint32_t stages = uniform(q_turn().stage() * Storage::kStages + turn.stage());
    const SharedMatrix q = q_matrix(stages / Storage::kStages), k = k_matrix(stages % Storage::kStages);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < Head::kDim / 32; ++step) {
      const uint64_t queries = q.at(Line::advance(0, step % 4) + step / 4 * kQueryLineBytes);
      start_product<E4M3, Major::K>(scores.values, queries, k.at(Head::KeyTile::advance(0, step)), step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void start_values(uint32_t (&weights)[kKeys / 32][4],
                                               Storage::TransposedTurn turn, bool adds) {
    using Rows = Storage::TransposedTile;
    const auto v = SharedMatrix(shared_address(storage_.transposed), 8 * Rows::kRowBytes, kLineStride)
                       .following(turn.stage(), sizeof(storage_.transposed[0]));
    pin(weights);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kKeys / 32; ++step) {
      start_product<E4M3, Major::K>(step_sums_.values, weights[step], v.at(Rows::advance(0, step)),
                                    adds || step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void add_step() {
#pragma unroll
    for (int at = 0; at < Storage::kTransposedRows / 2; ++at)
      sums_[at] = fmaf(sums_[at], ratios_[half_of(at)], step_sums_[at]);
  }

  // A weight's byte is score * scale + offset.
  struct Rounding {
    float scales[2], offsets[2];
  };

  template <int kBlocks>
  __device__ __forceinline__ Rounding choose_levels(Fragment<kKeys> (&scores)[kBlocks]) {
    const float2 scales = row_scales();
    Rounding rounding{{scales.x, scales.y}};
    Levels now = levels();
    float tops[2];
    find_tops(scores, tops);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Levels are rounded up and offsets down, so that no byte exceeds the top one.
      const float level =
          max_or_nan(__fmul_ru(tops[half], rounding.scales[half]), now.highest[half] - kMaxDrop);
      ratios_[half] = approximate_exp2((now.last[half] - level) * (1 / kLevelsInOctave));
      rounding.offsets[half] = __fsub_rd(kTopByte, level);
      now.last[half] = level;
      now.highest[half] = fmaxf(now.highest[half], level);
    }
    levels() = now;
    if (is_careful_) take_care(scores, tops, now, rounding);
    return rounding;
  }

  __device__ __forceinline__ static void weigh(uint32_t (&weights)[kKeys / 32][4], Fragment<kKeys>& scores,
                                               const Rounding& rounding) {
#pragma unroll
    for (int at = 0; at < kKeys / 8; ++at) {
      const int half = at % 2, first = at / 2 * 8 + 2 * half;
      auto byte = [&](int score) {
        return fmaf(scores[first + score], rounding.scales[half], rounding.offsets[half]);
      };
      weights[at / 4][at % 4] = pack_bytes(byte(0), byte(1), byte(4), byte(5));
    }
  }

  // Subtracts the greatest score before scaling, and sums true exponentials for the log-sum-exp.
  template <int kBlocks>
  __device__ __forceinline__ void take_care(Fragment<kKeys> (&scores)[kBlocks], const float (&tops)[2],
                                            const Levels& now, Rounding& rounding) {
    float2 mass = exact_mass();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = rounding.scales[half], base = exponent_base(tops[half]);
      const float drop = now.last[half] - __fmul_ru(base, scale);
      rounding.offsets[half] = kTopByte - drop;
      float added = 0.f;
#pragma unroll
      for (int at = 0; at < kBlocks * kKeys / 4; ++at) {
        float& score = scores[at / (kKeys / 4)].values[at % (kKeys / 4) / 2][2 * half + at % 2];
        score -= base;
        added += approximate_exp2(fmaf(score, scale / kLevelsInOctave, -drop / kLevelsInOctave));
      }
      float& total = half ? mass.y : mass.x;
      total = fmaf(total, ratios_[half], added);
    }
    exact_mass() = mass;
  }

  __device__ __forceinline__ void end_item(const WorkItem& ended) {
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

  Storage::TransposedTurn v_turn_;
  bool is_careful_;
  float ratios_[2];  // from the sums' level to that of the step whose weights are packed
  Sums &step_sums_, &sums_;
};

}  // namespace

void launch_long_fp8_sm90(const RunParams& params, const Stream& stream) {
  dispatch_head<Flavour::kFp8>(params.shape, [&]<class Head>() {
    if constexpr (Head::kDim <= kMaxFp8Dim)
      launch_hopper_kernel<HopperStorage<Head>, Fp8Consumer>(params, stream);
  });
}

}  // namespace kernrt::attention
