// A CTA has heads of one token. threadIdx.y is a group, with kHeads heads of q, of k or of v, and threadIdx.x
// a lane that holds two packs of each, as HeadSplit deals them. Everything is requested from memory at once.
// The first `pairs` threads put one cosine and sine each in shared memory, and a barrier precedes the
// rotation.
//
// Neither the width of an access nor kHeads changes the arithmetic, and so no bit. A thread writes only
// elements of q that it has read itself, which lets `out` be `q`.
#include "kernels/common/row_tiling.cuh"
#include "kernels/qkv/lane_math.cuh"

namespace kernrt::qkv {
namespace {

// Allows a thread 64 registers.
constexpr int kMinCtasPerSm = 2;

// What differs between q, k and v. A thread looks its own up, which costs less than branches.
struct Part {
  int32_t first_group, heads;
  HeadSplit split;
  bool is_divided;  // by its scale, or converted to FP8
  const void* weight;
  HeadScale scale;
  cache::Pages pages;  // with strides in bytes
  Heads source;
};

enum { kQ, kK, kV };

struct Arguments {
  uint32_t tokens;
  DType cache_dtype;
  bool normalises;
  float inverse_dim, eps, weight_offset;
  int64_t page_size, slot_count;
  rope::Angles angles;
  IntegerRows slots;
  Heads out;
  Part parts[3];
};

// A position or a slot. Widening it is apart from the load, so that the next load need not wait for this one.
class IndexLoad {
 public:
  __device__ __forceinline__ IndexLoad(const int32_t* address, IntegerRows::Type type)
      : is_wide_(type == IntegerRows::Type::k64Bit), low_(address[0]), high_(address[is_wide_]) {}

  __device__ __forceinline__ int64_t value() const {
    return int64_t{is_wide_ ? high_ : low_ >> 31} << 32 | static_cast<uint32_t>(low_);
  }

 private:
  bool is_wide_;
  int32_t low_, high_;
};

template <class T, int kAccess, int kHeads>
__global__ void __launch_bounds__(kMaxCtaThreads, kMinCtasPerSm)
    rotate_and_append(const __grid_constant__ Arguments args) {
  __shared__ Rotations rotations;
  __shared__ float warp_sums[kHeads][kMaxCtaThreads / kWarpSize];
  const rope::Angles& angles = args.angles;
  // Attention can then prefetch while the product before this ends. With fewer tokens that measured no
  // faster.
  if (args.tokens > kFewTokens && args.tokens <= kMostDecodedTokens) let_successor_start();

  const uint32_t token = blockIdx.z * gridDim.y + blockIdx.y;
  const int lane = threadIdx.x, pair = threadIdx.y * blockDim.x + lane;
  const int group = blockIdx.x * blockDim.y + threadIdx.y;
  const int role = (group >= args.parts[kK].first_group) + (group >= args.parts[kV].first_group);
  const Part& part = args.parts[role];
  const int first_head = (group - part.first_group) * kHeads, heads_left = part.heads - first_head;
  const Span first = part.split.span(lane, false, kFullPack<T>),
             second = part.split.span(lane, true, kFullPack<T>);
  const T* source = part.source.at<T>(token, first_head);
  const T* weight = static_cast<const T*>(part.weight);
  const int32_t* position_address = angles.positions.rows.at<int32_t>(token);
  const int32_t* slot_address = args.slots.rows.at<int32_t>(token);
  const bool has_pair = pair < angles.pairs;
  const double frequency = has_pair && angles.table.data == nullptr ? angles.frequencies[pair] : 0;
  wait_for_predecessor();
  if (token >= args.tokens) return;

  const IndexLoad position(position_address, angles.positions.type), slot(slot_address, args.slots.type);
  const auto load = [&](const T* head, bool is_present) -> LanePacks<T> {
    return {load_span<kAccess>(head, {first.start, is_present ? first.count : 0}),
            load_span<kAccess>(head, {second.start, is_present ? second.count : 0})};
  };
  LanePacks<T> packs[kHeads];
#pragma unroll
  for (int at = 0; at < kHeads; ++at)
    packs[at] = load(source + at * part.source.head_stride, at < heads_left);
  const LanePacks<T> weights = load(weight, weight != nullptr);
  float scales[kHeads] = {};
  if (part.is_divided) {
#pragma unroll
    for (int at = 0; at < kHeads; ++at) scales[at] = at < heads_left ? part.scale[first_head + at] : 1.f;
  }

  if (has_pair) {
    const float2 rotation = rope::find_rotation(angles, position.value(), pair, frequency);
    rotations.cosines[pair] = rotation.x;
    rotations.sines[pair] = rotation.y;
  }
  if (args.normalises) {
#pragma unroll
    for (int at = 0; at < kHeads; ++at) {
      const float squares = sum_of_squares(packs[at], warp_sums[at]);
      if (weight == nullptr) continue;
      const float factor = rsqrtf(fmaf(squares, args.inverse_dim, args.eps));
      packs[at] = {normalised(packs[at].first, factor, weights.first, args.weight_offset),
                   normalised(packs[at].second, factor, weights.second, args.weight_offset)};
    }
  }
  __syncthreads();

  if (lane < part.split.rotating_lanes && position.value() != rope::kPadding) {
    if (angles.interleave) {
#pragma unroll
      for (LanePacks<T>& head : packs) {
        head = {rotate_neighbours<kAccess>(head.first, rotations, first.start),
                rotate_neighbours<kAccess>(head.second, rotations, second.start)};
      }
    } else {
#pragma unroll
      for (LanePacks<T>& head : packs) head = rotate_halves(head, rotations, first.start);
    }
  }

  char* target;
  if (role == kQ) {
    target = reinterpret_cast<char*>(args.out.at<T>(token, first_head));
  } else {
    const int64_t index = slot.value();
    if (index < 0 || index >= args.slot_count) return;
    target = part.pages.at<char>({index / args.page_size, index % args.page_size}, first_head);
  }
#pragma unroll
  for (int at = 0; at < kHeads; ++at, target += part.pages.head_stride) {
    if (at >= heads_left) return;
    if (part.is_divided) {
      store_quotients<kAccess>(target, args.cache_dtype, first, packs[at].first, scales[at]);
      store_quotients<kAccess>(target, args.cache_dtype, second, packs[at].second, scales[at]);
    } else {
      store_span<kAccess>(reinterpret_cast<T*>(target), first, packs[at].first);
      store_span<kAccess>(reinterpret_cast<T*>(target), second, packs[at].second);
    }
  }
}

Arguments arguments_for(const Params& params, const Config& config) {
  const cache::Params& append = params.append;
  const cache::Shape& shape = append.shape;
  const Norm& norm = params.norm;
  const auto cached = [&](int first_group, const HeadSplit& split, const void* weight, const HeadScale& scale,
                          const cache::Pages& pages, const Heads& source) {
    const int bytes = size_of(shape.cache_dtype);
    return Part{
        .first_group = first_group,
        .heads = shape.heads,
        .split = split,
        .is_divided = is_fp8(shape.cache_dtype) || !scale.is_one(),
        .weight = weight,
        .scale = scale,
        .pages = {pages.data, pages.page_stride * bytes, pages.offset_stride * bytes,
                  pages.head_stride * bytes},
        .source = source,
    };
  };
  const Part queries{
      .first_group = 0,
      .heads = params.q_heads,
      .split = config.rotated,
      .is_divided = false,
      .weight = norm.q_weight,
      .pages = {.head_stride = params.out.head_stride * size_of(shape.dtype)},
      .source = params.q,
  };
  return {
      .tokens = static_cast<uint32_t>(shape.tokens),
      .cache_dtype = shape.cache_dtype,
      .normalises = norm.q_weight != nullptr || norm.k_weight != nullptr,
      .inverse_dim = 1.f / shape.k_dim,
      .eps = norm.eps,
      .weight_offset = norm.weight_offset,
      .page_size = append.page_size,
      .slot_count = append.slot_count,
      .angles = params.angles,
      .slots = append.slots,
      .out = params.out,
      .parts = {queries,
                cached(config.q_groups, config.rotated, norm.k_weight, append.k_scale, append.k_cache,
                       append.k),
                cached(config.q_groups + config.kv_groups, config.values, nullptr, append.v_scale,
                       append.v_cache, append.v)},
  };
}

}  // namespace

void run_cuda(const Params& params, const Stream& stream) {
  const Config config = choose(params, stream.gpu);
  const Arguments args = arguments_for(params, config);
  LaunchShape shape = launch_shape(tile_rows(args.tokens, config.lanes, 1, config.tiles));
  shape.block.y = config.groups_per_cta;
  dispatch_float(params.append.shape.dtype, [&]<class T>() {
    const auto launch_with = [&]<int kAccess>() {
      if (config.heads_per_group == 1) return launch<rotate_and_append<T, kAccess, 1>>(shape, stream, args);
      launch<rotate_and_append<T, kAccess, kMaxHeadsPerGroup>>(shape, stream, args);
    };
    switch (config.access) {
      case 1: return launch<rotate_and_append<T, 1, 1>>(shape, stream, args);
      case 4: return launch_with.template operator()<4>();
      default: return launch_with.template operator()<kFullPack<T>>();
    }
  });
}

}  // namespace kernrt::qkv
