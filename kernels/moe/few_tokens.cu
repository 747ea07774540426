// The layer for few tokens streams the weights of each choice, with no sort and no launch to combine.
//
// The first launch makes `hidden` for each slot, and the second the weighted sums. They are one kernel, so
// that the second finds most of its instructions cached. It starts only once the first has waited, so it may
// read all but `hidden` before its own wait.
#include "kernels/activation/source.cuh"
#include "kernels/moe/few_tokens_step.cuh"
#include "kernels/quantize/sink.cuh"

namespace kernrt::moe {
namespace few_tokens {
namespace {

struct Launch {
  bool is_first;
  Pass pass;
  Choices choices;
  Divisor top_k;
  gemm::Factors weights;  // a token is a matrix, and a choice a row
  activation::GateInput gate;
  quantize::Range range;
  void* results;  // `hidden` or `out`
  int64_t out_stride;
  int32_t prefetch_begin, prefetch_end;  // items of the second launch
};

struct Roster {
  Slot slots[kFewChoices];
  int32_t slot_of[kFewChoices];  // for each choice; or kSkipped or kBadExpert
  float weight_of[kFewChoices];
  int32_t slot_count;
};

// L2 stays coherent with what the predecessor writes later.
__device__ __forceinline__ void prefetch_inputs(const Launch& launch, int32_t x_bytes) {
  const Choices& choices = launch.choices;
  auto prefetch_indices = [](const IndexArray& array, int64_t offset, int32_t count) {
#pragma unroll 1
    for (int32_t at = threadIdx.x; at < count; at += blockDim.x)
      prefetch(static_cast<const char*>(array.data) + (offset + at * array.stride) * (array.wide ? 8 : 4));
  };
  const int32_t token = blockIdx.x;
  if (token >= choices.tokens) return;
  prefetch_indices(choices.ids, token * choices.token_stride, choices.top_k);
  if (token == 0 && choices.expert_map) prefetch_indices(choices.expert_map, 0, choices.experts);
#pragma unroll 1
  for (int32_t at = threadIdx.x * kPrefetchBytes; at < x_bytes; at += blockDim.x * kPrefetchBytes)
    prefetch(launch.pass.inputs + token * launch.pass.input_bytes + at);
}

// By one warp.
__device__ __forceinline__ void fill_roster(Roster& roster, const Launch& launch) {
  const int32_t count = launch.choices.tokens * launch.choices.top_k;
  int32_t slots = 0;
#pragma unroll 1
  for (int32_t first = 0; first < count; first += kWarpSize) {
    const int32_t at = first + lane_id();
    const int32_t token = launch.top_k.quotient(at), choice = launch.top_k.remainder(at);
    const uint32_t weight_bits =
        at < count && !launch.is_first ? load_bits(launch.weights, token, choice) : 0;
    const int32_t expert = at < count ? launch.choices.local_expert<Via::kL2>(token, choice) : kSkipped;
    const uint32_t taken = __ballot_sync(kAllLanes, expert >= 0);
    const int32_t slot = slots + __popc(taken & ((1u << lane_id()) - 1));
    if (expert >= 0) roster.slots[slot] = {expert, launch.is_first ? token : slot};
    roster.slot_of[at] = expert >= 0 ? slot : expert;
    roster.weight_of[at] = gemm::bias_of(launch.weights, weight_bits);
    slots += __popc(taken);
  }
  if (lane_id() == 0) roster.slot_count = slots;
}

// The 16 values that become a pack of FP8, from a row of T or of fp32.
template <class T>
__device__ __forceinline__ void load_values(Values<T> (&halves)[2], const char* row, bool is_narrow,
                                            WholeSpan span) {
  auto load_as = [&]<class Source>(const Source* source) {
    constexpr int kSize = kFullPack<Source>;
#pragma unroll
    for (int first = 0; first < kPackBytes; first += kSize) {
      const Pack<Source> pack = span.shifted(first).load(source);
#pragma unroll
      for (int at = 0; at < kSize; ++at) halves[first / 8].elements[first % 8 + at] = pack[at];
    }
  };
  is_narrow ? load_as(reinterpret_cast<const T*>(row)) : load_as(reinterpret_cast<const float*>(row));
}

// The first `warps` bring `rows` inputs to shared memory in the weights' type, with zeros to fill their last
// pieces. In 16 bits these are asynchronous copies.
template <class T, bool kIsFp8>
__device__ __forceinline__ void stage_inputs(const Launch& launch, char* shared, int32_t rows, int warps) {
  const Pass& pass = launch.pass;
  if (warp_id() >= warps) return;
#pragma unroll 1
  for (int32_t piece = warp_id(); piece < rows * pass.pieces.value(); piece += warps) {
    const int32_t at = pass.pieces.remainder(piece) * kPieceBytes + lane_id() * kPackBytes;
    const char* row = pass.inputs + pass.pieces.quotient(piece) * pass.input_bytes;
    char* target = shared + piece * kPieceBytes + lane_id() * kPackBytes;
    const bool inside = at < pass.row_bytes;
    if constexpr (kIsFp8) {
      Values<T> halves[2];
      load_values(halves, row, launch.is_first, {at, inside});
      float magnitude = 0.f;
#pragma unroll
      for (const Values<T>& values : halves) magnitude = quantize::greatest_magnitude(values, magnitude);
      const float scale = launch.range.scale_for(max_over_lanes(magnitude, kTeamLanes));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        quantize::Bytes<T>::template of<quantize::Format::kE4M3>(halves[half], quantize::reciprocal(scale))
            .store(reinterpret_cast<uint8_t*>(target) + half * kFullPack<T>);
      }
      if (lane_id() % kTeamLanes == 0)
        reinterpret_cast<float*>(shared + pass.scales_at)[piece * kPieceBlocks + lane_id() / kTeamLanes] =
            scale;
    } else {
      copy_async(shared_address(target), inside ? row + at : row, inside);
    }
  }
}

__device__ __forceinline__ float activate(float2 both, const activation::GateInput& gate) {
  using namespace activation;
  if (gate.function == Function::kSilu) return gated<Function::kSilu, GpuMath>(both.x, both.y, gate);
  if (gate.function == Function::kGelu) return gated<Function::kGelu, GpuMath>(both.x, both.y, gate);
  if (gate.function == Function::kGeluTanh) return gated<Function::kGeluTanh, GpuMath>(both.x, both.y, gate);
  return gated<Function::kClampedSwiglu, GpuMath>(both.x, both.y, gate);
}

// Adds up each pair's items and rounds them. The first launch stores the activation. The second leaves the
// pair in place of its first item.
template <class T, bool kIsFp8>
__device__ __forceinline__ void finish_pairs(const Launch& launch, const Share& share, float2* sums) {
  const int32_t pieces = launch.pass.pieces.value();
#pragma unroll 1
  for (int32_t pair = threadIdx.x; pair < share.pairs; pair += blockDim.x) {
    float2* own = sums + pair * pieces;
    float2 total = {};
#pragma unroll 4
    for (int32_t piece = 0; piece < pieces; ++piece) total = {total.x + own[piece].x, total.y + own[piece].y};
    total = unpack_pair<T>(pack_pair<T>(total.x, total.y));
    if (launch.is_first) {
      using Hidden = std::conditional_t<kIsFp8, float, T>;
      const float hidden = activate(total, launch.gate);
      Pack<Hidden, 1>::of([&](int) {
        return hidden;
      }).store(static_cast<Hidden*>(launch.results) + share.first + pair);
    } else {
      *own = total;
    }
  }
}

template <class T>
__device__ __forceinline__ void store_weighted_sums(const Launch& launch, const Share& share,
                                                    const Roster& roster, const float2* sums) {
  const int32_t width = share.width.value(), top_k = launch.choices.top_k;
#pragma unroll 1
  for (int32_t at = threadIdx.x; at < launch.choices.tokens * width; at += blockDim.x) {
    const int32_t token = share.width.quotient(at), pair = share.width.remainder(at);
    float2 total = {};
#pragma unroll 4
    for (int32_t choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
      const int32_t slot = roster.slot_of[choice];
      const float weight = slot == kSkipped ? 0.f : slot == kBadExpert ? NAN : roster.weight_of[choice];
      const float2 result = slot >= 0 ? sums[(slot * width + pair) * launch.pass.pieces.value()] : float2{};
      total = {fmaf(weight, result.x, total.x), fmaf(weight, result.y, total.y)};
    }
    T* out = static_cast<T*>(launch.results) + token * launch.out_stride + share.first_row;
    reinterpret_cast<uint32_t*>(out)[pair] = pack_pair<T>(total.x, total.y);
  }
}

// The bound leaves a thread 64 registers.
template <class T, bool kIsFp8>
__global__ void __launch_bounds__(1024, 1) stream_experts(const __grid_constant__ Launch launch) {
  extern __shared__ uint4 shared_packs[];
  __shared__ Roster roster;
  char* const shared = reinterpret_cast<char*>(shared_packs);
  const Pass& pass = launch.pass;
  const int warps = blockDim.x / kWarpSize, team = lane_id() / kTeamLanes;

  if (launch.is_first) {
    if (kLaunchesEarly) prefetch_inputs(launch, kIsFp8 ? 2 * pass.row_bytes : pass.row_bytes);
    wait_for_predecessor();
  }
  if (warp_id() == warps - 1) fill_roster(roster, launch);

  Step<T, kIsFp8> step;
  int32_t first = warp_id() * kWarpTeams;
  bool is_loaded = !launch.is_first;
  int32_t input_rows = launch.choices.tokens;
  if (!launch.is_first) {
    __syncthreads();
    input_rows = roster.slot_count;
    const Share share = pass.share_of_down(blockIdx.x, input_rows);
    if (first < pass.items_in(share)) step.load(pass, share, roster.slots, first + team);
    wait_for_predecessor();
  }
  // The first launch's last warp is still reading the ids.
  stage_inputs<T, kIsFp8>(launch, shared, input_rows, warps - launch.is_first);
  commit_copies();
  if (kLaunchesEarly && !launch.is_first)
    prefetch_items(pass, pass.share_of_down(blockIdx.x, input_rows), roster.slots, launch.prefetch_begin,
                   launch.prefetch_end);
  wait_for_copies<0>();
  __syncthreads();

  const int32_t slots = uniform(roster.slot_count);
  const Share share =
      launch.is_first ? pass.share_of_gates(blockIdx.x, slots) : pass.share_of_down(blockIdx.x, slots);
#pragma unroll 1
  for (; first < pass.items_in(share); first += warps * kWarpTeams) {
    if (!is_loaded) step.load(pass, share, roster.slots, first + team);
    is_loaded = false;
    step.multiply(pass, share, shared, first + team);
  }
  __syncthreads();

  auto* const sums = reinterpret_cast<float2*>(shared + pass.sums_at);
  finish_pairs<T, kIsFp8>(launch, share, sums);
  if (launch.is_first) return;
  __syncthreads();
  store_weighted_sums<T>(launch, share, roster, sums);
}

template <class T, bool kIsFp8>
void launch_both(const LayerParams& params, const FewTokensConfig& config, const Stream& stream) {
  const Pass gates = gate_pass(params, config), down = down_pass(params, config);
  // The second launch has these in registers already.
  const int32_t held_items = config.warps * kWarpTeams;
  Launch each{.is_first = true,
              .pass = gates,
              .choices = params.choices,
              .top_k = Divisor(params.choices.top_k),
              .weights = {.data = params.weights.data,
                          .element = static_cast<gemm::Element>(params.weights.dtype),
                          .matrix_stride = params.weights.token_stride,
                          .row_stride = params.weights.choice_stride},
              .gate = params.gate,
              .range = quantize::range_of(quantize::Format::kE4M3),
              .results = params.scratch,
              .out_stride = params.out_stride,
              .prefetch_begin = held_items,
              .prefetch_end = held_items + down.items_for(config.starting_bytes)};
  // Both ask for as much shared memory, so that an SM can hold them without dividing its L1 anew.
  LaunchShape shape{.grid = gates.ctas.value(),
                    .block = config.warps * kWarpSize,
                    .shared_bytes = greater(gates.end, down.end),
                    .most_shared_bytes = kMostFewSharedBytes};
  launch<stream_experts<T, kIsFp8>>(shape, stream, each);

  each.is_first = false;
  each.pass = down;
  each.results = params.out;
  shape.grid = down.ctas.value();
  launch<stream_experts<T, kIsFp8>>(shape, stream, each);
}

}  // namespace
}  // namespace few_tokens

void run_few_tokens(const LayerParams& params, const Stream& stream) {
  const FewTokensConfig config = configure_few_tokens(stream.gpu);
  dispatch_16bit(params.dtype, [&]<class T>() {
    gemm::is_fp8(params.down.weight.element) ? few_tokens::launch_both<T, true>(params, config, stream)
                                             : few_tokens::launch_both<T, false>(params, config, stream);
  });
}

}  // namespace kernrt::moe
