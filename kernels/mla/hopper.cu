// Latent attention on Hopper. docs/mla-kernels.md derives the design.
//
// A CTA takes 64 rows. One warpgroup scores each block of 64 keys (hopper_scorer.cuh). Two more each hold
// half of the rows' 512 sums, add the weighted values to them (hopper_summer.cuh), and load in between
// (hopper_loader.cuh). Their registers leave none for a fourth.
#include "kernels/common/cluster.cuh"
#include "kernels/mla/hopper_scorer.cuh"
#include "kernels/mla/hopper_summer.cuh"

namespace kernrt::mla {
namespace {

// A WGMMA of 256 columns needs 154.
[[maybe_unused]] constexpr int kValueRegisters = 160, kScoreRegisters = 184;

__device__ __forceinline__ void prefetch_group(const RowMaps& maps, KeyPlace first) {
  cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&maps.latent, 0, first.slot, 0, first.page);
  cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&maps.rope, 0, first.slot, 0, first.page);
}

[[maybe_unused]] __device__ __forceinline__ void prefetch_maps(const RowMaps& maps) {
  cute::prefetch_tma_descriptor(&maps.latent);
  cute::prefetch_tma_descriptor(&maps.rope);
}

[[maybe_unused]] __device__ __forceinline__ void prefetch_queries(const HopperArguments& arguments,
                                                                  const WorkItem& item, int group) {
  const Launch& launch = arguments.launch;
  const int32_t row = own_slab(launch) * kHopperSlabRows + group * kGroupRows;
  const auto [token, head] = launch.query_of(item.request.q_begin, 0, item.row_begin + row);
  // A tensor copy keeps within its array, whatever the item holds.
  if (arguments.maps_queries && row < rows_of(launch, item) && cute::elect_one_sync())
    prefetch_group(arguments.queries, {token, head});
}

// The score warps call it.
[[maybe_unused]] __device__ __forceinline__ void prefetch_keys(const HopperArguments& arguments,
                                                               WorkItem item, int warp) {
  const Launch& launch = arguments.launch;
  if (item.key_begin < 0 || item.key_end < item.key_begin ||
      item.key_end > lesser(item.request.kv_len, attention::kMaxKvLen))
    return;
  const attention::KeyFinder<false, Via::kL2> finder(launch, item);
  const int32_t rows = arguments.maps_keys ? kGroupRows : 1;
  // Warps take turns, since each issues its lanes' prefetches one by one.
  const int32_t skipped = ((lane_id() * kScoreWarps + warp) * launch.slabs.value() + own_slab(launch)) * rows;
  const int32_t key = item.key_begin + skipped + rows - 1;
  const KeyPlace place =
      finder.look_up(launch, key, skipped < arguments.early_keys && key < item.key_end).checked(launch.table);
  if (place.slot < rows - 1) return;
  if (arguments.maps_keys) return prefetch_group(arguments.keys, {place.page, place.slot - 7});
  hopper::prefetch_bytes(launch.k.at(place, 0), launch.k.row_bytes);
  hopper::prefetch_bytes(launch.k_pe.at(place, 0), launch.k_pe.row_bytes);
}

template <class T, Keys kKind>
__global__ void __launch_bounds__(kHopperThreads, 1)
    latent_queries_sm90(const __grid_constant__ HopperArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  auto& storage = *reinterpret_cast<Storage*>(shared);
  const Launch& launch = arguments.launch;
  constexpr bool kFp8 = kKind == Keys::kFp8;
  const int warp = warp_id();
  if (warp < kStages && cute::elect_one_sync()) {
    if (kFp8) storage.landed[warp].init(kValueWarps);
    storage.filled[warp].init(kFp8 ? kValueWarps * kWarpSize : kValueWarps);
    storage.weighed[warp].init(kWarpgroupSize);
    if (warp < 2) storage.ended[warp].init(kWarpgroupSize);
    storage.drained[warp].init(kValueWarps * (kWarpSize + arguments.paired));
    cutlass::arch::fence_barrier_init();
    hopper::fence_for_wgmma();
  } else if (warp == kStages && cute::elect_one_sync()) {
    if (arguments.maps_queries) prefetch_maps(arguments.queries);
    if (arguments.maps_keys) prefetch_maps(arguments.keys);
  }
  const WorkItem* first = launch.list.items + own_worker(launch);
  // The predecessor may still write all that a prefetch reads.
  if (const WorkItem guess = load_from_l2(first); guess.request.index >= 0) {
    warp < kScoreWarps ? prefetch_keys(arguments, guess, warp)
                       : prefetch_queries(arguments, guess, warp - kScoreWarps);
  }
  __syncthreads();
  if (arguments.paired) sync_cluster_after_reads();
  wait_for_predecessor();

  // The last of these loads brings the rest of the item into L1.
  const attention::Header header = *launch.schedule.header;
  const bool has_work = (header.fingerprint == launch.schedule.fingerprint) & !first->is_idle() &
                        (first->request.q_len > 0) & (first->key_end >= 0);
  if (!launch.list.is_merged) attention::fill_unscheduled_rows<T>(launch, header, blockIdx.x, gridDim.x);
  if (!uniform(has_work)) return;
  if (warp < kScoreWarps) {
    cutlass::arch::warpgroup_reg_alloc<kScoreRegisters>();
    Scorer<T>(arguments, storage, warp).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kValueRegisters>();
    Summer<T, kKind>(arguments, storage, warp - kScoreWarps).run();
  }
#endif
}

bool map_rows(CUtensorMap& map, const attention::KvArray& rows, int64_t pages, int64_t slots) {
  const int line_bytes = lesser(rows.row_bytes, kLineBytes), lines = rows.row_bytes / line_bytes;
  return slots >= kGroupRows && hopper::encode_map(map, rows.data,
                                                   {{.size = line_bytes, .stride = 1, .box = line_bytes},
                                                    {slots, rows.slot_stride, kGroupRows},
                                                    {lines, line_bytes, lines},
                                                    {pages, rows.page_stride, 1}},
                                                   {.element_bytes = 1, .swizzle_bytes = line_bytes});
}

bool map_queries(CUtensorMap& map, const Launch& launch, const attention::TokenArray& q, int32_t channels) {
  const attention::KvArray rows{static_cast<const char*>(q.data), 2 * q.token_stride, 2 * q.head_stride, 0,
                                2 * channels};
  return map_rows(map, rows, launch.tokens, launch.shape.qo_heads);
}

bool map_keys(RowMaps& maps, const Launch& launch) {
  const attention::PageTable& table = launch.table;
  return map_rows(maps.latent, launch.k, table.pages, table.page_size.value()) &&
         map_rows(maps.rope, launch.k_pe, table.pages, table.page_size.value());
}

}  // namespace

void launch_hopper(const Launch& launch, const Stream& stream) {
  static_assert(sizeof(Storage) <= 227 * 1024);
  const bool fp8 = is_fp8(launch.shape.kv_dtype);
  HopperArguments arguments{.launch = launch};
  arguments.maps_queries = map_queries(arguments.queries.latent, launch, launch.q, kLatentDim) &&
                           map_queries(arguments.queries.rope, launch, launch.q_pe, kRopeDim);
  arguments.maps_keys = map_keys(arguments.keys, launch);
  arguments.paired = arguments.maps_keys && launch.slabs.value() == 2;
  arguments.streams = launch.shape.max_request_rows() <= attention::kLongRows;
  arguments.early_keys = (launch.slabs.value() == 2 ? 2 : 4) * kBlockKeys;
  const LaunchShape shape{.grid = launch.list.workers * launch.slabs.value(),
                          .block = kHopperThreads,
                          .shared_bytes = sizeof(Storage),
                          .cluster = arguments.paired ? 2 : 1};
  dispatch_16bit(launch.shape.dtype, [&]<class T>() {
    if (fp8) return kernrt::launch<latent_queries_sm90<T, Keys::kFp8>>(shape, stream, arguments);
    if (!arguments.maps_keys)
      return kernrt::launch<latent_queries_sm90<T, Keys::kGathered>>(shape, stream, arguments);
    kernrt::launch<latent_queries_sm90<T, Keys::kBoxed>>(shape, stream, arguments);
  });
}

}  // namespace kernrt::mla
