// Softmax and the filters that give whole rows: a team finds each row's cutoff, and a warp writes each slice.
#include "kernels/sampling/selectors.cuh"

namespace kernrt::sampling {
namespace {

__global__ void __launch_bounds__(kFilterThreads, X_OCC)
    find_cutoffs(const __grid_constant__ FilterParams params) {
  if (this_row() >= params.input.shape.rows) return wait_for_predecessor();
  see_inputs();
  const int32_t index = latest_row_first(params.input.shape);
  const BlockTops tops(params.input, index, index);
  Row row(params.input, index, index);
  wait_for_predecessor();
  tops.prefetch();
  row.add_up_summaries();
  Distribution& distribution = row.distribution;
  Cutoff cutoff = cutoff_without_filters(distribution);
  if (cutoff.factor > 0.f) keep_first_if_certain(params, distribution);
  if (cutoff.factor > 0.f && distribution.options.filter()) {
    with_selector(row, tops, 0, [&](auto& selector, Rank floor) {
      cutoff = find_cutoff(selector, params, distribution, floor);
    });
  }
  if (threadIdx.x == 0 && blockIdx.x == 0) params.cutoffs[index] = cutoff;
}

// Nothing saturates here: the values are the input's own, probabilities, or -inf.
template <class T>
__device__ __forceinline__ void store_block(const FilterParams& params, T* out, int32_t first,
                                            const float (&block)[kBlockTokens]) {
#pragma unroll
  for (int run = 0; run < kBlockTokens / kRunTokens; ++run) {
    const float* values = block + run * kRunTokens;
    const int32_t start = first + run * kRunStride, count = params.input.shape.vocabulary - start;
    const auto words = [&] {
      if constexpr (sizeof(T) == 4) {
        return float4{values[0], values[1], values[2], values[3]};
      } else {
        return uint2{pack_pair_in_range<T>(values[0], values[1]),
                     pack_pair_in_range<T>(values[2], values[3])};
      }
    }();
    if (params.out_aligned && count >= kRunTokens) {
      // As a stream, which leaves L2 to the rows that are yet to be read.
#ifdef X_PLAIN_STORE
      *reinterpret_cast<std::remove_const_t<decltype(words)>*>(out + start) = words;
#else
      __stcs(reinterpret_cast<std::remove_const_t<decltype(words)>*>(out + start), words);
#endif

      continue;
    }
    T elements[kRunTokens];
    memcpy(elements, &words, sizeof words);
#pragma unroll
    for (int at = 0; at < kRunTokens; ++at) {
      if (at < count) out[start + at] = elements[at];
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kRowCtaThreads) write_slices(const __grid_constant__ FilterParams params) {
  const Input& input = params.input;
  const Shape& shape = input.shape;
  // Back the way that the pass before went.
  const uint32_t index = input.block_tops != nullptr ? this_row() : latest_row_first(shape);
  const auto slice = static_cast<int32_t>(this_item() / kWarpSize);
  wait_for_predecessor();
  if (this_row() >= shape.rows || slice >= shape.slices()) return;

  const int32_t first = token_of(slice, lane_id(), 0);
  const float temperature = input.temperature.of(index, LoadFloat{});
  const Cutoff cutoff = params.cutoffs[index];
  float block[kBlockTokens];
  RowValues(input, index).load(first, block);
  const Ranking ranking(shape.vocabulary);
  const float least = ranking.value_of(cutoff.last);
  const int32_t last_equal = ranking.token_of(cutoff.last) - first;
  auto stays = [&](int at) {
    return block[at] > least || (block[at] == least && token_of(0, 0, at) <= last_equal);
  };
  if (params.gives_logits) {
#pragma unroll
    for (int at = 0; at < kBlockTokens; ++at)
      block[at] = isnan(cutoff.factor) ? NAN : stays(at) ? block[at] : -INFINITY;
  } else {
    Weigher(shape.of_probs, temperature).under(cutoff.top).with_form([&](auto weigh) {
#pragma unroll
      for (int at = 0; at < kBlockTokens; ++at)
        block[at] = (stays(at) ? weigh(block[at]) : 0.f) * cutoff.factor;
    });
  }
  store_block(params, params.out.at<T>(index), first, block);
}

// Where no row has a filter, a warp is enough.
__global__ void __launch_bounds__(kRowCtaThreads) total_rows(const __grid_constant__ FilterParams params) {
  const uint32_t index = this_row();
  if (index >= params.input.shape.rows) return wait_for_predecessor();
  see_inputs();
  Row row(params.input, index, index);
  wait_for_predecessor();
  row.add_up_summaries();
  Distribution& distribution = row.distribution;
  Cutoff cutoff = cutoff_without_filters(distribution);
  if (cutoff.factor > 0.f && keep_first_if_certain(params, distribution))
    cutoff = {distribution.ranking.of(cutoff.top, row.first_token()), cutoff.top, 1.f};
  if (lane_id() == 0) params.cutoffs[index] = cutoff;
}

}  // namespace

void run_cuda(const FilterParams& params, const Stream& stream) {
  const Input& input = params.input;
  const int32_t rows = input.shape.rows;
  launch_summarise(input, stream);
  if (input.block_tops == nullptr) {
    launch<total_rows>(launch_shape(stack_rows(rows, kWarpSize, 1, stream.gpu)), stream, params);
  } else {
    launch<find_cutoffs>(team_shape(rows, choose_cluster(input, stream.gpu)), stream, params);
  }
  dispatch_float(params.out_dtype, [&]<class T>() {
    launch<write_slices<T>>(launch_shape(tile_slices(rows, input.shape, stream.gpu)), stream, params);
  });
}

}  // namespace kernrt::sampling
