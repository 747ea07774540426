#include "kernels/attention/kernels.cuh"
#include "kernels/mla/kernels.cuh"

namespace kernrt::mla {
namespace {

WorkList list_of(const Params& params) {
  const attention::Schedule& schedule = params.schedule;
  const Config& config = params.config;
  const bool is_merged = launches_merge(params.shape, config);
  if (launches_long(params.shape, config)) {
    return {schedule.long_items,
            schedule.long_merges,
            params.scratch.long_partials,
            config.long_workers,
            true,
            is_merged};
  }
  return {schedule.short_items,
          schedule.short_merges,
          params.scratch.short_partials,
          config.short_workers,
          false,
          is_merged};
}

}  // namespace

void run_cuda(const Params& params, const Stream& stream) {
  if (params.tokens == 0) return;
  const bool hopper = params.config.hopper;
  const int32_t slab_rows = hopper ? kHopperSlabRows : portable_slab_rows(params.shape);
  const Launch launch{params, list_of(params), Divisor(slabs_of(params.shape, slab_rows))};
  hopper ? launch_hopper(launch, stream) : launch_portable(launch, stream);
  if (!launch.list.is_merged) return;
  params.shape.invariant ? attention::launch_merge(params, stream) : mla::launch_merge(launch, stream);
}

}  // namespace kernrt::mla
