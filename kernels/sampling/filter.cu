// Softmax and the filters that give whole rows. Where a row may be filtered, one team reads it, finds its
// cutoff and writes it, mostly from shared memory and L2. Otherwise a warp adds up each row, and then a warp
// writes each slice.
#include "kernels/sampling/selectors.cuh"

namespace kernrt::sampling {
namespace {

// Nothing saturates here: the values are the input's own, probabilities, or -inf.
template <class T>
__device__ __forceinline__ void store_block(const FilterParams& params, T* out, int32_t first,
                                            const float (&block)[kBlockTokens]) {
  const int32_t count = params.input.shape.vocabulary - first;
  auto words_of = [&](int run) {
    const float* values = block + run * kRunTokens;
    if constexpr (sizeof(T) == 4) {
      return float4{values[0], values[1], values[2], values[3]};
    } else {
      return uint2{pack_pair_in_range<T>(values[0], values[1]), pack_pair_in_range<T>(values[2], values[3])};
    }
  };
  using Words = decltype(words_of(0));
  out += first;
  if (params.out_aligned && (token_of(0, 0, kBlockTokens - 1) < count || count % kRunTokens == 0)) {
#pragma unroll
    for (int run = 0; run < kBlockTokens / kRunTokens; ++run) {
      if (run * kRunStride < count) *reinterpret_cast<Words*>(out + run * kRunStride) = words_of(run);
    }
    return;
  }
#pragma unroll
  for (int at = 0; at < kBlockTokens; ++at) {
    const Words words = words_of(at / kRunTokens);
    T run[kRunTokens];
    memcpy(run, &words, sizeof run);
    if (token_of(0, 0, at) < count) out[token_of(0, 0, at)] = run[at % kRunTokens];
  }
}

// `weigher` is under the row's top.
__device__ __forceinline__ void write_slice(const FilterParams& params, char* out, int32_t slice,
                                            const Cutoff& cutoff, const Weigher& weigher,
                                            const float (&block)[kBlockTokens]) {
  const Ranking ranking(params.input.shape.vocabulary);
  const float least = ranking.value_of(cutoff.last);
  const int32_t first = token_of(slice, lane_id(), 0), last_equal = ranking.token_of(cutoff.last) - first;
  const float next = value_with(key_of(least) + 1);
  auto stays = [&](int at) { return block[at] >= (token_of(0, 0, at) <= last_equal ? least : next); };
  float results[kBlockTokens];
  if (params.gives_logits) {
#pragma unroll
    for (int at = 0; at < kBlockTokens; ++at)
      results[at] = (stays(at) ? block[at] : -INFINITY) * cutoff.factor;
  } else {
    weigher.with_form([&](auto weigh) {
#pragma unroll
      for (int at = 0; at < kBlockTokens; ++at)
        results[at] = (stays(at) ? weigh(block[at]) : 0.f) * cutoff.factor;
    });
  }
  if (params.out_dtype == DType::kFloat32)
    return store_block(params, reinterpret_cast<float*>(out), first, results);
  if (params.out_dtype == DType::kFloat16)
    return store_block(params, reinterpret_cast<Half*>(out), first, results);
  store_block(params, reinterpret_cast<BFloat16*>(out), first, results);
}

__global__ void __launch_bounds__(kFilterThreads, 1)
    filter_rows(const __grid_constant__ FilterParams params, int stashed_slices) {
  const uint32_t index = this_row();
  wait_for_predecessor();
  if (index >= params.input.shape.rows) return;
  const BlockTops tops(params.input, index, index);
  Row row(params.input, index, index);
  row.stashed_slices = stashed_slices;
  const Team team(true);
  team.summarise(params.input, index, row);
  tops.prefetch();
  row.add_up_summaries();

  Distribution& distribution = row.distribution;
  Cutoff cutoff = cutoff_without_filters(params, distribution);
  if (cutoff.factor > 0.f && !distribution.is_empty()) {
    keep_first_if_certain(params, distribution);
    if (distribution.options.filter()) {
      with_selector(row, tops, 0, [&](auto& selector, Rank floor) __attribute__((always_inline)) {
        cutoff = find_cutoff(selector, params, distribution, floor);
      });
    }
  }
  if (threadIdx.x == 0) Team::storage().cutoff = cutoff;
  __syncthreads();
  cutoff = Team::storage().cutoff;
  team.sync_after_reads();  // the result may take the place of the row
  char* out = params.out.at<char>(index);
  team.for_each_slice(row, -INFINITY, [&](int slice, const float (&block)[kBlockTokens], auto) {
    write_slice(params, out, slice, cutoff, distribution.weigher, block);
  });
}

__global__ void __launch_bounds__(kRowCtaThreads) total_rows(const __grid_constant__ FilterParams params) {
  const uint32_t index = this_row();
  if (index >= params.input.shape.rows) return wait_for_predecessor();
  see_inputs();
  Row row(params.input, index, index);
  wait_for_predecessor();
  row.add_up_summaries();
  Distribution& distribution = row.distribution;
  Cutoff cutoff = cutoff_without_filters(params, distribution);
  if (cutoff.factor > 0.f && !distribution.is_empty() && keep_first_if_certain(params, distribution))
    cutoff = {distribution.ranking.of(cutoff.top, row.first_token()), cutoff.top, 1.f};
  if (lane_id() == 0) params.cutoffs[index] = cutoff;
}

__global__ void __launch_bounds__(kRowCtaThreads, 4)
    write_slices(const __grid_constant__ FilterParams params) {
  const Input& input = params.input;
  const Shape& shape = input.shape;
  const auto slice = static_cast<int32_t>(this_item() / kWarpSize);
  wait_for_predecessor();
  if (this_row() >= shape.rows || slice >= shape.slices()) return;
  const int32_t index = latest_row_first(shape);
  const float temperature = input.temperature.of(index, LoadFloat{});
  const Cutoff cutoff = params.cutoffs[index];
  float block[kBlockTokens];
  RowValues(shape, input.values.at<const char>(index)).load(token_of(slice, lane_id(), 0), block);
  write_slice(params, params.out.at<char>(index), slice, cutoff,
              Weigher(shape.of_probs, temperature).under(cutoff.top), block);
}

}  // namespace

void run_cuda(const FilterParams& params, const Stream& stream) {
  const Shape& shape = params.input.shape;
  if (params.input.block_tops != nullptr) {
    const int stashed_slices = most_stashed_slices(stream.gpu);
    return launch<filter_rows>(team_shape(shape.rows, cluster_to_write(shape, stream.gpu), stashed_slices),
                               stream, params, stashed_slices);
  }
  launch_summarise(params.input, stream);
  launch<total_rows>(launch_shape(stack_rows(shape.rows, kWarpSize, 1, stream.gpu)), stream, params);
  launch<write_slices>(launch_shape(tile_slices(shape.rows, shape, stream.gpu)), stream, params);
}

}  // namespace kernrt::sampling
