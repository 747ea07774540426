// Attention for tiles of 128 rows on any GPU from sm_80: prefill. A CTA takes one item of one KV head.
//
// Each warp owns 32 rows (16 at head size 256) and sees all keys. Shared memory holds Q and one block each of
// K and V: V arrives while the warps multiply by K, and the next K while they multiply by V. The barrier
// after each wait shows the block that has arrived and frees the other.
#include "kernels/attention/kernels.cuh"
#include "kernels/attention/output.cuh"
#include "kernels/attention/tiles.cuh"

namespace kernrt::attention {
namespace {

template <int kDim>
struct Layout {
  static constexpr int kTiles = kDim <= 128 ? 2 : 1;  // of 16 rows, for each warp
  // The most whose scores fit in registers beside the sums.
  static constexpr int kKeys = kDim == 64 ? 64 : kDim == 128 ? 48 : 32;
  static constexpr int kWarpRows = 16 * kTiles;
  static constexpr int kWarps = kLongRows / kWarpRows;
  static constexpr int kWarpKeys = kKeys / kWarps;  // that each warp copies
  static constexpr int kKOffset = kLongRows * Tile<kDim>::kRowBytes;
  static constexpr int kVOffset = kKOffset + kKeys * Tile<kDim>::kRowBytes;
  static constexpr int kSharedBytes = kVOffset + kKeys * Tile<kDim>::kRowBytes;
  static_assert(kSharedBytes <= 99 * 1024);
};

template <int kDim>
__device__ void write_partial(const RunParams& params, const OnlineSoftmax<kDim>& tile, int slot, int head,
                              int first_row, int rows) {
  const Partials& partials = params.scratch.long_partials;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + lane_row(half);
    if (row >= rows) continue;
    const int index = partials.index(slot, head, params.shape.kv_heads, row);
    const float factor = inverse_mass(tile.mass[half]);
    if (lane_column() == 0) partials.lse[index] = tile.peak[half] + approximate_log2(tile.mass[half]);
#pragma unroll
    for (int group = 0; group < kDim / 8; ++group) {
      *reinterpret_cast<float2*>(partials.values + index * kDim + 8 * group + lane_column()) = {
          tile.sums.values[group][2 * half] * factor, tile.sums.values[group][2 * half + 1] * factor};
    }
  }
}

// Through `staging`, the warp's own 16 rows of Q, so that the stores to memory are whole lines.
template <class T, int kDim>
__device__ void write_output(const RunParams& params, const OnlineSoftmax<kDim>& tile, char* staging,
                             const WorkItem& item, int head, int first_row, int rows) {
  auto place_of = [&](int row) {
    return params.query_of(item.request.q_begin, head, item.row_begin + first_row + row);
  };
  auto is_present = [&](int row) { return first_row + row < rows && place_of(row).token < params.tokens; };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row(half);
    const float factor = inverse_mass(tile.mass[half]);
    if (lane_column() == 0 && is_present(row))
      store_lse(params, place_of(row), tile.peak[half] + approximate_log2(tile.mass[half]));
#pragma unroll
    for (int group = 0; group < kDim / 8; ++group) {
      *reinterpret_cast<uint32_t*>(staging + Tile<kDim>::offset(row, group % 8) + group / 8 * 128 +
                                   2 * lane_column()) =
          pack_pair<T>(tile.sums.values[group][2 * half] * factor,
                       tile.sums.values[group][2 * half + 1] * factor);
    }
  }
  __syncwarp();
#pragma unroll
  for (int pass = 0; pass < 4; ++pass) {
    const int row = 4 * pass + lane_id() / 8, chunk = lane_id() % 8;
    if (!is_present(row)) continue;
    const auto place = place_of(row);
#pragma unroll
    for (int line = 0; line < kDim / 64; ++line) {
      reinterpret_cast<uint4*>(params.out.at<T>(place.token, place.head))[8 * line + chunk] =
          *reinterpret_cast<const uint4*>(staging + Tile<kDim>::offset(row, chunk) + 128 * line);
    }
  }
}

template <class T, int kDim>
__global__ void __launch_bounds__(Layout<kDim>::kWarps* kWarpSize, kDim <= 128 ? 2 : 1)
    long_queries(const __grid_constant__ RunParams params) {
  using L = Layout<kDim>;
  extern __shared__ __align__(128) char shared[];
  const uint32_t q_tile = shared_address(shared), k_tile = q_tile + L::kKOffset,
                 v_tile = q_tile + L::kVOffset;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0), first_row = warp * L::kWarpRows;
  const int index = blockIdx.x / params.shape.kv_heads, head = blockIdx.x % params.shape.kv_heads;
  const PageTable& table = params.table;

  wait_for_predecessor();
  const Header header = *params.schedule.header;
  if (header.fingerprint != params.schedule.fingerprint || index >= header.long_items) return;
  // In shared memory, to spare the mainloop their registers.
  __shared__ WorkItem item;
  __shared__ PageTable::Origin origin;
  if (threadIdx.x == 0) {
    item = params.schedule.long_items[index];
    origin = table.origin_of(item.request_index, item.request);
  }
  __syncthreads();
  auto row_count = [&] { return tile_rows(item, params.group.value(), kLongRows); };

  const int key_end = origin.covers_request ? item.key_end : 0;
  auto visible_to = [&](int row) {
    return lesser(key_end, visible_keys(item.request, params.group.quotient(item.row_begin + row),
                                        params.shape.causal));
  };
  auto look_up = [&](int key) {
    return KeyLookup(table, origin.offset, key + warp * L::kWarpKeys + lane_id_afresh() % L::kWarpKeys,
                     key_end);
  };
  auto gather = [&](uint32_t tile, const KvArray& array, KeyPlace place) {
    Tile<kDim>::template gather<L::kWarpKeys>(tile, warp * L::kWarpKeys, row_or_null<T>(array, place, head));
    commit_copies();
  };

  bool poisoned = !origin.covers_request;
  KeyPlace place = look_up(item.key_begin).checked(table, poisoned);
  const auto query = params.query_of(item.request.q_begin, head, item.row_begin + first_row + lane_id());
  const bool present = first_row + lane_id() < row_count() && query.token < params.tokens;
  Tile<kDim>::template gather<L::kWarpRows>(q_tile, first_row,
                                            present ? params.q.at<T>(query.token, query.head) : nullptr);
  gather(k_tile, params.k, place);

  const int warp_end = first_row < row_count() ? visible_to(first_row + L::kWarpRows - 1) : 0;
  const uint32_t q_address = q_tile + first_row * Tile<kDim>::kRowBytes + Tile<kDim>::rows_first();
  OnlineSoftmax<kDim> rows[L::kTiles];
  for (int key = item.key_begin; key < key_end; key += L::kKeys) {
    wait_for_copies<0>();
    __syncthreads();
    gather(v_tile, params.v, place);
    const KeyLookup next = look_up(key + L::kKeys);

    Fragment<L::kKeys> scores[L::kTiles];
    if (key < warp_end) {
      multiply_keys<T, kDim>(scores, k_tile, [&](int tile, int step, uint32_t (&q)[4]) {
        load_matrices(q, Tile<kDim>::advance(q_address, step) + 16 * tile * Tile<kDim>::kRowBytes);
      });
    }
    wait_for_copies<0>();
    __syncthreads();
    place = next.checked(table, poisoned);
    if (key + L::kKeys < key_end) gather(k_tile, params.k, place);
    if (key >= warp_end) continue;

    // The warp's first row sees at most kWarpRows fewer keys than its last.
    if (key + L::kKeys > warp_end - (params.shape.causal ? L::kWarpRows : 0)) {
      const int row = first_row + lane_id_afresh() / 4;
#pragma unroll
      for (int at = 0; at < 2 * L::kTiles; ++at) {
        mask_row(scores[at / 2], at % 2, visible_to(row + 8 * at) - key);
      }
    }
#pragma unroll
    for (int tile = 0; tile < L::kTiles; ++tile) rows[tile].update(scores[tile], params.scale_log2);
    multiply_values<T>(rows, scores, v_tile);
  }

  wait_for_copies<0>();  // with no keys, Q may still be arriving where the output is staged
  poisoned = __syncthreads_or(poisoned);
#pragma unroll
  for (int tile = 0; tile < L::kTiles; ++tile) {
    const int row = first_row + 16 * tile;
    rows[tile].finish(poisoned);
    if (item.slot == kNone) {
      write_output<T>(params, rows[tile], shared + row * Tile<kDim>::kRowBytes, item, head, row, row_count());
    } else {
      write_partial(params, rows[tile], item.slot, head, row, row_count());
    }
  }
}

}  // namespace

void launch_long(const RunParams& params, const Stream& stream) {
  dispatch_head(params.shape, [&]<class T, int kDim>() {
    launch<long_queries<T, kDim>>({.grid = greater(1, params.schedule.long_capacity) * params.shape.kv_heads,
                                   .block = Layout<kDim>::kWarps * kWarpSize,
                                   .shared_bytes = Layout<kDim>::kSharedBytes},
                                  stream, params);
  });
}

}  // namespace kernrt::attention
