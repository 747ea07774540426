// Attention for requests of up to 16 or 32 rows: decode and speculative verification. Memory is the bound, so
// the kernel is built around keeping loads in flight.
//
// A CTA follows one worker's chain of items, a step of config.short_step keys at a time. Each warp takes 16
// or 32 of a step's keys for one KV head, through a ring of three stages (K, then V) that no other warp
// touches. The loader runs three steps ahead, across the ends of items.
//
// When an item ends, each warp puts its sums into the stage that it has just used. After a barrier the CTA
// adds them in a fixed order, and a second barrier frees the stages. In a cluster both barriers span it, and
// each CTA adds up its share of the columns from all of them.
#pragma once

#include "kernels/attention/fp8_tiles.cuh"
#include "kernels/attention/kernels.cuh"
#include "kernels/attention/output.cuh"
#include "kernels/attention/variant.cuh"
#include "kernels/common/cluster.cuh"

namespace kernrt::attention {
namespace {

constexpr int kStages = 3, kItemSlots = kStages + 1;

template <class Head>
struct Storage {
  static constexpr int kDim = Head::kDimV;
  static constexpr int kWarps = short_warps(Head::kDim);
  static constexpr int kKeys = short_warp_keys(Head::kDim, Head::kFp8);
  static constexpr int kKeyBytes = kKeys * Head::KeyTile::kRowBytes;

  struct alignas(128) Stage {
    float sums[(kKeyBytes + kKeys * Head::ValueTile::kRowBytes) / sizeof(float)];

    // Swizzled so that the four rows of a half-warp's store fall in different banks.
    __device__ float* sum_at(int row, int column) { return &sums[row * kDim + (column ^ row % 4 * 8)]; }
  };
  static_assert(sizeof(Stage) >= 16 * kDim * sizeof(float), "a stage holds a tile's sums");

  Stage stages[kWarps][kStages];
  float2 peak_and_mass[kWarps][16];
  // Each warp's items, from the one that it works on to the one that its loader has entered.
  WorkItem items[kWarps][kItemSlots];
  KeyRange unmasked[kWarps];  // here where two tiles leave it no registers
};

// Which head and which of a step's keys a warp takes.
struct WarpRole {
  int warp, head, first_key;

  __device__ WarpRole(const Config& config, int warp_keys)
      : warp(warp_id()),
        head(blockIdx.x * config.heads_per_cta + (warp & (config.heads_per_cta - 1))),
        first_key((warp >> config.heads_per_cta / 2) * warp_keys) {}  // 1, 2 or 4 heads
};

// Draws the first keys into L2 while the predecessor still runs and memory would be idle. That kernel may be
// writing the plan, the table or the cache, so the item that this returns is a guess, though one that is safe
// to look up.
template <class Head>
__device__ WorkItem prefetch_first_keys(const RunParams& params, const WarpRole& role) {
  constexpr int kKeys = Storage<Head>::kKeys;
  if (Head::kGeneral && params.shape.sparse) return idle_item();
  WorkItem item = load_from_l2(&params.schedule.short_items[blockIdx.y]);
  const Request& request = item.request;
  const int32_t signs = request.index | item.key_begin | request.kv_len | request.packed_begin;
  if (signs < 0 || greater(item.key_begin, item.key_end) > request.kv_len || request.kv_len > kMaxKvLen ||
      item.row_begin != 0 || request.q_begin < 0 || request.q_begin > params.tokens) {
    return idle_item();
  }
  // One step: the copies would queue behind a second.
  static_assert(kKeys <= kWarpSize);
  const int key = item.key_begin + role.first_key + lane_id();
  const KeyFinder<false, Via::kL2> finder(params, item);
  const KeyPlace place =
      finder.look_up(params, key, lane_id() < kKeys && key < item.key_end).checked(params.table);
  if (place.slot >= 0) {
    prefetch_row<Head::KeyTile::kRowBytes>(params.k.at(place, role.head), params.k.row_bytes);
    prefetch_row<Head::ValueTile::kRowBytes>(params.v.at(place, role.head), params.v.row_bytes);
  }
  return is_broken(item) ? idle_item() : item;
}

// Walks a worker's items and starts their copies. Every item has at least one step, even with no keys.
template <class Head>
class Loader {
 public:
  using T = Head::Element;
  static constexpr int kKeys = Storage<Head>::kKeys;

  __device__ Loader(const RunParams& params, const WarpRole& role, WorkItem* items)
      : params_(params), role_(role), items_(items) {}

  // Starts no copy, so it may be called again with another item.
  __device__ void begin_with(const WorkItem& first) {
    entered_ = 0;
    enter(first);
  }

  __device__ void load_step(uint32_t stage_address, int stage) {
    if (key_ == kNone) return commit_copies();
    const KeyPlace place = lookup_.checked(params_.table);
    const bool has_keys = key_ + role_.first_key < key_end_;
    key_ += params_.config.short_step;
    look_up();     // before the copies, since loads return in order
    __syncwarp();  // which holds the assembler to that
    auto gather = [&](auto... policy) {
      Head::KeyTile::template gather<kKeys>(stage_address, 0, key_row(params_, place, role_.head),
                                            params_.k.row_bytes, policy...);
      Head::ValueTile::template gather<kKeys>(stage_address + Storage<Head>::kKeyBytes, 0,
                                              value_row(params_, place, role_.head), params_.v.row_bytes,
                                              policy...);
    };
    // ptxas can misassemble a copy with a policy, and nothing inspects the code of a user's variant.
    if (has_keys) Variant::kIsUsers ? gather() : gather(CachePolicy::streaming());
    commit_copies();

    const bool last = key_ >= key_end_;
    last_steps_ = (last_steps_ & ~(1u << stage)) | last << stage;
    if (!last) return;
    key_ = kNone;
    if (next_ != kNone) enter(params_.schedule.short_items[next_]);
  }

  // Whether the step in a stage ends its item.
  __device__ bool is_last(int stage) const { return last_steps_ >> stage & 1; }

 private:
  __device__ void enter(WorkItem item) {
    finder_ = KeyFinder<Head::kGeneral>(params_, item);
    narrow_to_seen_keys(params_, item, params_.config.short_rows, params_.config.short_step);
    key_ = item.key_begin;
    key_end_ = item.key_end;
    next_ = item.next;
    look_up();
    item.head = role_.head;
    if (lane_id_afresh() == 0) items_[entered_ % kItemSlots] = item;
    ++entered_;
    if (const T* row = query_row<T>(params_, item, lane_id_afresh()))
      prefetch_row<2 * Head::kDim>(row, 2 * params_.shape.head_dim);
  }

  __device__ void look_up() {
    const int key = key_ + role_.first_key + lane_id_afresh() % kKeys;
    lookup_ = finder_.look_up(params_, key, key < key_end_);
  }

  const RunParams& params_;
  const WarpRole& role_;
  WorkItem* items_;
  KeyFinder<Head::kGeneral> finder_;
  int32_t key_, key_end_, next_;  // key_ is kNone after the last item
  KeyLookup lookup_;
  uint32_t entered_ = 0, last_steps_ = 0;
};

// Adds up the warps' sums for one tile, and writes the output or a partial result.
template <class Head>
__device__ void write_tile(const RunParams& params, Storage<Head>& storage, int stage, int warp,
                           const OnlineSoftmax<Head::kDimV>& own, const WorkItem& item, int first_row,
                           int rows) {
  const int q_begin = item.request.q_begin, slot = item.slot;
  constexpr int kDim = Head::kDimV;
  const RowTotals totals = own.totals(params.scale_log2);
  const int ctas = greater(1, params.config.cluster), heads = params.config.heads_per_cta;
  // A cluster's CTAs end on different stages, but have no copies left in flight.
  if (ctas > 1) stage = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row(half);
    if (row >= rows) continue;
    if (lane_column() == 0)
      storage.peak_and_mass[warp][row] = {totals.peak[half], is_broken(item) ? NAN : totals.mass[half]};
    auto& target = storage.stages[warp][stage];
    if constexpr (Head::kFp8) {
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step)
        *reinterpret_cast<float4*>(target.sum_at(row, 16 * step + 2 * lane_column())) =
            neighbouring_sums(own.sums, step, half);
    } else {
#pragma unroll
      for (int group = 0; group < kDim / 8; ++group) {
        *reinterpret_cast<float2*>(target.sum_at(row, 8 * group + lane_column())) = {
            own.sums.values[group][2 * half], own.sums.values[group][2 * half + 1]};
      }
    }
  }
  ctas > 1 ? sync_cluster() : __syncthreads();

  // A quad is four columns. `ctas` lanes share one, and each reads it from one CTA.
  const int cta_bits = __ffs(ctas) - 1, warp_quads = kWarpSize >> cta_bits,
            rank = lane_id() >> (5 - cta_bits);
  const int share = heads * rows * (kDim / 4) >> cta_bits;
  Storage<Head>& source = ctas > 1 ? *in_cta(&storage, rank) : storage;
  for (int first = warp * warp_quads; first < share; first += Storage<Head>::kWarps * warp_quads) {
    const int within = first + (lane_id() & (warp_quads - 1));
    const int quad = (blockIdx.y & (ctas - 1)) * share + lesser(within, share - 1);
    const int column = quad % (kDim / 4) * 4, first_warp = quad / (kDim / 4) & (heads - 1),
              row = quad / (kDim / 4) >> heads / 2;
    ColumnState parts[Storage<Head>::kWarps];
#pragma unroll
    for (int part = 0; part < Storage<Head>::kWarps; ++part) {
      if (part * heads >= Storage<Head>::kWarps) continue;
      const float2 peak_and_mass = source.peak_and_mass[first_warp + part * heads][row];
      parts[part] = {
          *reinterpret_cast<float4*>(source.stages[first_warp + part * heads][stage].sum_at(row, column)),
          peak_and_mass.x, peak_and_mass.y};
    }
    ColumnState state = ColumnState::sum_of(parts);
    state.add_lanes(warp_quads);
    if (rank > 0 || within >= share) continue;
    const int head = blockIdx.x * heads + first_warp;
    if (slot == kNone) {
      finish_columns<typename Head::Element>(params, params.query_of(q_begin, head, first_row + row), column,
                                             state);
    } else {
      const Partials& partials = params.scratch.short_partials;
      const int index = partials.index(slot, head, first_row + row);
      const RowEnd end = row_end(state.peak, state.mass);
      *reinterpret_cast<float4*>(partials.values + index * kDim + column) = scaled(state.sums, end.factor);
      if (column == 0) partials.lse[index] = end.lse_log2;
    }
  }
  ctas > 1 ? sync_cluster_after_reads() : __syncthreads();
}

// A warp's kKeys keys from `key` on, whose K and V lie at the two addresses.
template <class Head, int kKeys, int kTiles>
__device__ __forceinline__ void attend(const RunParams& params, const WorkItem& item,
                                       const uint32_t (&queries)[kTiles][Head::kDim / 16][4],
                                       OnlineSoftmax<Head::kDimV> (&rows)[kTiles], int key,
                                       const KeyRange& unmasked, uint32_t k_tile, uint32_t v_tile) {
  Fragment<kKeys> scores[kTiles];
  uint32_t weights[kTiles][kKeys / 16][4];
  if constexpr (Head::kFp8) {
    with_fp8_format(params.shape.kv_dtype,
                    [&]<class Stored>(Stored) { multiply_fp8_keys<Head, Stored>(scores, k_tile, queries); });
  } else {
    multiply_keys<Head>(scores, k_tile, [&](int tile, int step, uint32_t (&q)[4]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) q[i] = queries[tile][step][i];
    });
  }
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    if (Head::kGeneral && params.adjusts_scores) adjust_scores(params, item, 16 * tile, key, scores[tile]);
    vary_scores(params, item, 16 * tile, key, scores[tile]);
    mask_scores<Head::kGeneral>(params, item, 16 * tile, unmasked, key, scores[tile]);
    if (rows[tile].weigh(scores[tile], params.scale_log2)) rows[tile].rescale();
    pack_weights<typename Head::Element>(weights[tile], scores[tile]);
  }
  if constexpr (Head::kFp8) {
    with_fp8_format(params.shape.kv_dtype,
                    [&]<class Stored>(Stored) { multiply_fp8_values<Head, Stored>(rows, weights, v_tile); });
  } else {
    multiply_values<Head>(rows, weights, v_tile);
  }
}

template <class Head, int kTiles>
__device__ __forceinline__ void follow_items(const RunParams& params, Storage<Head>& storage,
                                             const WarpRole& role, Loader<Head>& loader) {
  constexpr int kKeys = Storage<Head>::kKeys;
  // Beside the largest sums, registers hold the scores of only 16 keys.
  constexpr int kKeysAtOnce = kTiles * Head::kDimV > 128 ? 16 : kKeys;
  auto address_of = [&](int stage) { return shared_address(&storage.stages[role.warp][stage]); };
  int stage = 0;
  auto refill = [&] {
    loader.load_step(address_of(stage), stage);
    stage = stage + 1 == kStages ? 0 : stage + 1;
  };
  for (uint32_t turn = 0;; ++turn) {
    __syncwarp();
    const WorkItem& item = storage.items[role.warp][turn % kItemSlots];
    uint32_t queries[kTiles][Head::kDim / 16][4];
    OnlineSoftmax<Head::kDimV> rows[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) load_query_tile<Head>(queries[tile], params, item, 16 * tile);
#pragma unroll 1
    for (int empty = turn == 0 ? kStages : 1; empty > 0; --empty) refill();
    const KeyRange seen_by_all = keys_seen_by_all<Head::kGeneral, 16 * kTiles>(params, item, 0);
    if (kTiles > 1 && lane_id_afresh() == 0) storage.unmasked[role.warp] = seen_by_all;
    const KeyRange& unmasked = kTiles > 1 ? storage.unmasked[role.warp] : seen_by_all;

    for (int key = item.key_begin + role.first_key;; key += params.config.short_step) {
      wait_for_copies<kStages - 1>();
      __syncwarp();
      if (Head::kGeneral && !Head::kFp8 && kMayRotate && params.shape.rotates && key < item.key_end)
        rotate_keys<Head, kKeys>(params, item, address_of(stage), 0, key);
#pragma unroll 1
      for (int first = 0; first < kKeys && key + first < item.key_end; first += kKeysAtOnce) {
        attend<Head, kKeysAtOnce>(
            params, item, queries, rows, key + first, unmasked,
            address_of(stage) + first * Head::KeyTile::kRowBytes,
            address_of(stage) + Storage<Head>::kKeyBytes + first * Head::ValueTile::kRowBytes);
      }
      __syncwarp();

      if (loader.is_last(stage)) break;
      __syncthreads();  // guards no data: memory is faster when neighbouring heads ask together
      refill();
    }

    const int row_count = item.request.q_len * params.group.value();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (16 * tile >= row_count) break;
      write_tile(params, storage, stage, role.warp, rows[tile], item, 16 * tile,
                 lesser(16, row_count - 16 * tile));
    }
    if (item.next == kNone) return;
  }
}

template <class Head, int kTiles>
__global__ void __launch_bounds__(Storage<Head>::kWarps* kWarpSize, 2)
    short_queries(const __grid_constant__ KernelParams params) {
  extern __shared__ __align__(128) char shared[];
  auto& storage = *reinterpret_cast<Storage<Head>*>(shared);
  const WarpRole role(params.config, Storage<Head>::kKeys);
  WorkItem guess = idle_item();
  // To overlap the long kernel, this one does not wait for it: that has waited for all that came before, and
  // writes other rows. One CTA waits at its end, so that this launch is not complete before that one.
  if (params.config.overlap) {
    let_successor_start();
  } else {
    // A variant's limits may come from arrays that the predecessor writes.
    if constexpr (kLaunchesEarly && !Variant::kLimitsKeys) guess = prefetch_first_keys<Head>(params, role);
    if constexpr (kTiles > 1) guess = idle_item();  // it would cost registers
    wait_for_predecessor();
  }
  const WorkItem first = load_from_l2(&params.schedule.short_items[blockIdx.y]);
  const Header header = load_from_l2(params.schedule.header);
  Loader<Head> loader(params, role, storage.items[role.warp]);
  if (!guess.is_idle()) loader.begin_with(guess);  // while those two loads are in flight
  const int cta = blockIdx.y * gridDim.x + blockIdx.x;
  if (params.config.cluster > 0)
    fill_unscheduled_rows<typename Head::Element>(params, header, cta, gridDim.x * gridDim.y);
  if (header.fingerprint == params.schedule.fingerprint && !first.is_idle()) {
    if (kTiles > 1 || first != guess) loader.begin_with(first);
    follow_items<Head, kTiles>(params, storage, role, loader);
  }
  if (params.config.overlap && cta == 0) wait_for_predecessor();
}

}  // namespace

template <Flavour kFlavour>
void launch_short(const KernelParams& params, const Stream& stream) {
  dispatch_head<kFlavour>(params.shape, [&]<class Head>() {
    static_assert(sizeof(Storage<Head>) <= kShortSharedBytes);
    const LaunchShape shape{
        .grid = dim3(params.shape.kv_heads / params.config.heads_per_cta, params.config.short_workers),
        .block = Storage<Head>::kWarps * kWarpSize,
        .shared_bytes = sizeof(Storage<Head>),
        .cluster = dim3(1, greater(1, params.config.cluster))};
    if constexpr (Head::kDim <= 128) {
      if (params.config.short_rows == 32) return launch<short_queries<Head, 2>>(shape, stream, params);
    }
    launch<short_queries<Head, 1>>(shape, stream, params);
  });
}

}  // namespace kernrt::attention
