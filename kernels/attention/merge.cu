// The last launch of a run: merges partial results, and fills the rows that no item writes.
//
// A tile in n pieces has about n merge jobs, each with an equal share of its columns, so every CTA reads
// about as much whatever n is. Up to 32 lanes divide one column's pieces. The order of the sum depends on n
// alone. For batch invariance, one lane folds a column's segments in order.
#include "kernels/attention/fold.cuh"
#include "kernels/attention/kernels.cuh"
#include "kernels/attention/output.cuh"
#include "kernels/common/async_copy.cuh"

namespace kernrt::attention {
namespace {

constexpr int kThreads = 128;
constexpr int kLoadsInFlight = 4;
// A long tile has up to 8 times the rows of a short one.
constexpr int kCtasPerLongJob = 8;

// One for each four rows, which is a pass of a CTA. Where there are long requests, short ones are mostly
// decodes.
KERNRT_HD int ctas_per_short_job(const RunParams& params) {
  const Shape& shape = params.shape;
  return ceil_div(launches_long(shape, params.config) ? shape.group() : greater(1, shape.max_request_rows()),
                  4);
}

KERNRT_HD int short_ctas(const RunParams& params) {
  const Config& config = params.config;
  return merges_short(params.shape, config)
             ? config.short_workers * (params.shape.kv_heads / config.heads_per_cta) *
                   ctas_per_short_job(params)
             : 0;
}

template <class T, bool kFolds>
__global__ void __launch_bounds__(kThreads) merge(const __grid_constant__ KernelParams params) {
  const Schedule& schedule = params.schedule;
  const int dim = params.scratch.long_partials.width,
            head_blocks = params.shape.kv_heads / params.config.heads_per_cta;
  const int long_index = static_cast<int>(blockIdx.x) - short_ctas(params);
  const bool is_long = long_index >= 0;
  const int job_ctas = is_long ? kCtasPerLongJob : ctas_per_short_job(params),
            cta = is_long ? long_index : blockIdx.x / head_blocks;
  const int heads = is_long ? 1 : params.config.heads_per_cta,
            first_head = is_long ? 0 : blockIdx.x % head_blocks * heads;

  // The schedule may be read before the wait. The predecessor is one of this run's mainloops, and the first
  // of those lets its successor start only after its own wait, and so after the planner has finished.
  const Header header = load_from_l2(schedule.header);
  MergeJob job = load_from_l2((is_long ? schedule.long_merges : schedule.short_merges) + cta / job_ctas);
  if (header.fingerprint != schedule.fingerprint || (is_long && cta / job_ctas >= header.long_merges))
    job = {};
  job.share = job.share * job_ctas + cta % job_ctas;
  job.shares *= job_ctas;
  const Partials& partials = is_long ? params.scratch.long_partials : params.scratch.short_partials;
  const int row_quads = dim / 4, share = ceil_div(heads * job.rows * row_quads, greater(1, job.shares));
  const int end = lesser((job.share + 1) * share, heads * job.rows * row_quads);
  int lanes = 1;
  while (!kFolds && lanes < kWarpSize && lanes * kLoadsInFlight < job.slots) lanes *= 2;
  const int warp_quads = kWarpSize / lanes;
  let_successor_start();
  wait_for_predecessor();

  for (int first = job.share * share + threadIdx.x / kWarpSize * warp_quads; first < end;
       first += kThreads / lanes) {
    const int quad = first + (lane_id() & (warp_quads - 1)),
              first_slot = lane_id() >> (__ffs(warp_quads) - 1);
    const int line = quad >> (__ffs(row_quads) - 1), column = 4 * (quad & (row_quads - 1));
    const int head = first_head + (line & (heads - 1)), row = line >> heads / 2;
    const bool wanted = quad < end && column < params.shape.head_dim_v;
    ColumnState state;
    if (kFolds && wanted)
      state = fold_stored(params.scratch.states, job.first_slot + row, job.rows, job.slots, column);
    for (int slot = first_slot; !kFolds && wanted && slot < job.slots; slot += lanes * kLoadsInFlight) {
      ColumnState pieces[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (slot + i * lanes >= job.slots) continue;
        const int index = partials.index(job.first_slot + slot + i * lanes, head, row);
        pieces[i] = {*reinterpret_cast<const float4*>(partials.values + index * dim + column),
                     partials.lse[index], 1.f};
      }
      state.add(ColumnState::sum_of(pieces));
    }
    state.add_lanes(warp_quads);
    if (wanted && first_slot == 0) {
      finish_columns<T>(params, params.query_of(job.q_begin, job.head + head, job.row_begin + row), column,
                        state);
    }
  }
  fill_unscheduled_rows<T>(params, header, blockIdx.x, gridDim.x);
}

}  // namespace

void launch_merge(const KernelParams& params, const Stream& stream) {
  const int long_jobs = merges_long(params.shape, params.config) ? params.config.long_workers : 0;
  const dim3 grid = short_ctas(params) + long_jobs * kCtasPerLongJob;
  dispatch_output(params.shape.dtype, [&]<class T>() {
    if (params.shape.invariant) return launch<merge<T, true>>({grid, kThreads}, stream, params);
    launch<merge<T, false>>({grid, kThreads}, stream, params);
  });
}

}  // namespace kernrt::attention
