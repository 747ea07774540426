// Attention for requests of up to 16 or 32 rows: decode and speculative verification. Memory is the bound, so
// the kernel is built around keeping loads in flight.
//
// A CTA follows one worker's chain of items, a step of config.short_step keys at a time. Each warp takes 16
// or 32 of a step's keys for one KV head, through a ring of three stages (K, then V) that no other warp
// touches, so the mainloop has no CTA barrier. The loader runs three steps ahead, across the ends of items.
//
// When an item ends, each warp puts its sums into the stage that it has just used. After a barrier the CTA
// adds them in a fixed order, and a second barrier frees the stages. In a cluster both barriers span it, and
// each CTA adds up its share of the columns from all of them.
#include "kernels/attention/kernels.cuh"
#include "kernels/attention/output.cuh"
#include "kernels/attention/tiles.cuh"
#include "kernels/common/cluster.cuh"

namespace kernrt::attention {
namespace {

constexpr int kStages = 3;

template <int kDim>
struct Storage {
  static constexpr int kWarps = short_warps(kDim);
  static constexpr int kKeys = short_warp_keys(kDim);
  static constexpr int kTileBytes = kKeys * Tile<kDim>::kRowBytes;

  struct alignas(128) Stage {
    float sums[2 * kTileBytes / sizeof(float)];

    // Swizzled so that the four rows of a half-warp's store fall in different banks.
    __device__ float* sum_at(int row, int column) { return &sums[row * kDim + (column ^ row % 4 * 8)]; }
  };
  static_assert(sizeof(Stage) >= 16 * kDim * sizeof(float), "a stage holds a tile's sums");

  Stage stages[kWarps][kStages];
  float2 peak_and_mass[kWarps][16];
  WorkItem items[kWarps];  // each warp's current one, kept here to spare the mainloop its registers
};

// Which head and which of a step's keys a warp takes.
struct WarpRole {
  int warp, head, first_key;

  __device__ WarpRole(const Config& config, int warp_keys)
      : warp(__shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0)),
        head(blockIdx.x * config.heads_per_cta + (warp & (config.heads_per_cta - 1))),
        first_key((warp >> config.heads_per_cta / 2) * warp_keys) {}  // 1, 2 or 4 heads
};

// Walks a worker's items and starts their copies. Every item has at least one step, even with no keys.
template <class T, int kDim>
class Loader {
 public:
  static constexpr int kKeys = Storage<kDim>::kKeys;

  __device__ Loader(const RunParams& params, const WarpRole& role, const WorkItem& first)
      : params_(params), role_(role) {
    enter(first);
    look_up();
  }

  __device__ void load_step(uint32_t stage_address, int stage) {
    if (key_ != kNone) {
      bool bad = key_end_ == kNone;
      const KeyPlace place = lookup_.checked(params_.table, bad);
      if (key_ + role_.first_key < key_end_) {
        const CachePolicy policy =
            params_.config.variant & 1 ? CachePolicy::normal() : CachePolicy::streaming();
        Tile<kDim>::template gather<kKeys>(stage_address, 0, row_or_null<T>(params_.k, place, role_.head),
                                           policy);
        Tile<kDim>::template gather<kKeys>(stage_address + Storage<kDim>::kTileBytes, 0,
                                           row_or_null<T>(params_.v, place, role_.head), policy);
      }

      key_ += params_.config.short_step;
      const bool last = key_ >= key_end_;
      notes_ = (notes_ & ~(3u << 2 * stage)) | (bad | last << 1) << 2 * stage;
      commit_copies();
      if (last && next_ == kNone) {
        key_ = kNone;
        return;
      }
      if (last) enter(params_.schedule.short_items[next_]);
      look_up();
    } else {
      commit_copies();
    }
  }

  // Of the step in a stage: whether this lane met a bad page or table, and whether it ends its item.
  __device__ bool is_bad(int stage) const { return notes_ >> 2 * stage & 1; }
  __device__ bool is_last(int stage) const { return notes_ >> 2 * stage & 2; }

 private:
  __device__ void enter(const WorkItem& item) {
    const PageTable::Origin origin = params_.table.origin_of(item.request_index, item.request);
    origin_ = origin.offset;
    key_ = item.key_begin;
    key_end_ = origin.covers_request ? item.key_end : kNone;
    next_ = item.next;
    const auto place = params_.query_of(item.request.q_begin, role_.head, lane_id_afresh());
    if (place.token < lesser(params_.tokens, item.request.q_begin + item.request.q_len)) {
#pragma unroll
      for (int column = 0; column < kDim; column += 64)
        prefetch(params_.q.at<T>(place.token, place.head) + column);
    }
  }

  __device__ void look_up() {
    lookup_ = KeyLookup(params_.table, origin_, key_ + role_.first_key + lane_id_afresh() % kKeys, key_end_);
  }

  const RunParams& params_;
  const WarpRole& role_;
  int64_t origin_;
  int32_t key_, key_end_, next_;  // key_ is kNone after the last item; key_end_, if the table is too short
  KeyLookup lookup_;
  uint32_t notes_ = 0;
};

// 16 rows of Q in registers, and how many keys each of this lane's two sees.
template <class T, int kDim>
struct QueryTile {
  uint32_t fragments[kDim / 16][4];
  int visible[2];

  __device__ void load(const RunParams& params, const WorkItem& item, int head, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto place = params.query_of(item.request.q_begin, head, first_row + lane_row(half));
      const int token = place.token - item.request.q_begin;
      const bool present = token < item.request.q_len && place.token < params.tokens;
      visible[half] = lesser(item.key_end, visible_keys(item.request, token, params.shape.causal));
      const auto* pairs =
          reinterpret_cast<const uint32_t*>(params.q.at<T>(place.token, place.head) + lane_column());
#pragma unroll
      for (int group = 0; group < kDim / 8; ++group)
        fragments[group / 2][group % 2 * 2 + half] = present ? pairs[4 * group] : 0;
    }
  }
};

// Adds up the warps' sums for one tile, and writes the output or a partial result.
template <class T, int kDim>
__device__ void write_tile(const RunParams& params, Storage<kDim>& storage, int stage, int warp,
                           const OnlineSoftmax<kDim>& own, int q_begin, int slot, int first_row, int rows) {
  const int ctas = greater(1, params.config.cluster), heads = params.config.heads_per_cta;
  // A cluster's CTAs end on different stages, but have no copies left in flight.
  if (ctas > 1) stage = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row(half);
    if (row >= rows) continue;
    if (lane_column() == 0) storage.peak_and_mass[warp][row] = {own.peak[half], own.mass[half]};
#pragma unroll
    for (int group = 0; group < kDim / 8; ++group) {
      *reinterpret_cast<float2*>(storage.stages[warp][stage].sum_at(row, 8 * group + lane_column())) = {
          own.sums.values[group][2 * half], own.sums.values[group][2 * half + 1]};
    }
  }
  ctas > 1 ? sync_cluster() : __syncthreads();

  // A quad is four columns. `ctas` lanes share one, and each reads it from one CTA.
  const int cta_bits = __ffs(ctas) - 1, warp_quads = kWarpSize >> cta_bits,
            rank = lane_id() >> (5 - cta_bits);
  const int share = heads * rows * (kDim / 4) >> cta_bits;
  Storage<kDim>& source = ctas > 1 ? *in_cta(&storage, rank) : storage;
  for (int first = warp * warp_quads; first < share; first += Storage<kDim>::kWarps * warp_quads) {
    const int within = first + (lane_id() & (warp_quads - 1));
    const int quad = (blockIdx.y & (ctas - 1)) * share + lesser(within, share - 1);
    const int column = quad % (kDim / 4) * 4, first_warp = quad / (kDim / 4) & (heads - 1),
              row = quad / (kDim / 4) >> heads / 2;
    ColumnState parts[Storage<kDim>::kWarps];
#pragma unroll
    for (int part = 0; part < Storage<kDim>::kWarps; ++part) {
      if (part * heads >= Storage<kDim>::kWarps) continue;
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
      store_columns<T>(params, params.query_of(q_begin, head, first_row + row), column, state.normalised(),
                       state.lse_log2());
    } else {
      const Partials& partials = params.scratch.short_partials;
      const int index = partials.index(slot, head, params.shape.kv_heads, first_row + row);
      *reinterpret_cast<float4*>(partials.values + index * kDim + column) = state.normalised();
      if (column == 0) partials.lse[index] = state.lse_log2();
    }
  }
  ctas > 1 ? sync_cluster() : __syncthreads();
}

template <class T, int kDim, int kTiles>
__device__ void follow_items(const RunParams& params, const WorkItem& first) {
  constexpr int kKeys = Storage<kDim>::kKeys;
  extern __shared__ __align__(128) char shared[];
  auto& storage = *reinterpret_cast<Storage<kDim>*>(shared);
  const WarpRole role(params.config, kKeys);
  auto address_of = [&](int stage) { return shared_address(&storage.stages[role.warp][stage]); };

  Loader<T, kDim> loader(params, role, first);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) loader.load_step(address_of(stage), stage);

  int stage = 0;
  auto refill = [&] {
    loader.load_step(address_of(stage), stage);
    stage = stage + 1 == kStages ? 0 : stage + 1;
  };
  for (int index = blockIdx.y;;) {
    const WorkItem item = params.schedule.short_items[index];
    if (lane_id() == 0) storage.items[role.warp] = item;

    QueryTile<T, kDim> queries[kTiles];
    OnlineSoftmax<kDim> rows[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) queries[tile].load(params, item, role.head, 16 * tile);

    bool poisoned = false;
    for (int key = item.key_begin + role.first_key;; key += params.config.short_step) {
      wait_for_copies<kStages - 1>();
      __syncwarp();
      if (key < storage.items[role.warp].key_end) {
        Fragment<kKeys> scores[kTiles];
        multiply_keys<T, kDim>(scores, address_of(stage), [&](int tile, int step, uint32_t (&q)[4]) {
#pragma unroll
          for (int i = 0; i < 4; ++i) q[i] = queries[tile].fragments[step][i];
        });
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          mask_row(scores[tile], 0, queries[tile].visible[0] - key);
          mask_row(scores[tile], 1, queries[tile].visible[1] - key);
          rows[tile].update(scores[tile], params.scale_log2);
        }
        multiply_values<T>(rows, scores, address_of(stage) + Storage<kDim>::kTileBytes);
      }
      __syncwarp();
      poisoned |= loader.is_bad(stage);
      if (loader.is_last(stage)) break;
      refill();
    }

    poisoned = __any_sync(kAllLanes, poisoned);
    const WorkItem& ended = storage.items[role.warp];
    index = ended.next;
    const int row_count = ended.request.q_len * params.group.value();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (16 * tile >= row_count) break;
      rows[tile].finish(poisoned);
      write_tile<T>(params, storage, stage, role.warp, rows[tile], ended.request.q_begin, ended.slot,
                    16 * tile, lesser(16, row_count - 16 * tile));
    }

    if (index == kNone) return;
    refill();
  }
}

template <class T, int kDim, int kTiles>
__global__ void __launch_bounds__(Storage<kDim>::kWarps* kWarpSize, 2)
    short_queries(const __grid_constant__ RunParams params) {
  wait_for_predecessor();
  const WorkItem first = params.schedule.short_items[blockIdx.y];
  const Header& header = *params.schedule.header;
  if ((header.fingerprint == params.schedule.fingerprint) & (first.request_index != kNone))
    follow_items<T, kDim, kTiles>(params, first);
  if (params.config.cluster > 0)
    fill_unscheduled_rows<T>(params, header, blockIdx.y * gridDim.x + blockIdx.x, gridDim.x * gridDim.y);
}

}  // namespace

void launch_short(const RunParams& params, const Stream& stream) {
  dispatch_head(params.shape, [&]<class T, int kDim>() {
    static_assert(sizeof(Storage<kDim>) <= kShortSharedBytes);
    const LaunchShape shape{
        .grid = dim3(params.shape.kv_heads / params.config.heads_per_cta, params.config.short_workers),
        .block = Storage<kDim>::kWarps * kWarpSize,
        .shared_bytes = sizeof(Storage<kDim>),
        .cluster = dim3(1, greater(1, params.config.cluster))};
    if constexpr (kDim <= 128) {
      if (params.config.short_rows == 32) return launch<short_queries<T, kDim, 2>>(shape, stream, params);
    }
    launch<short_queries<T, kDim, 1>>(shape, stream, params);
  });
}

}  // namespace kernrt::attention
