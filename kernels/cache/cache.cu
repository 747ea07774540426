#include "kernels/cache/config.h"
#include "kernels/cache/quotient.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/common/quantise.cuh"
#include "kernels/common/row_tiling.cuh"

namespace kernrt::cache {
namespace {

// The two ways to move kSize elements from `Source` to `Stored`.

template <class Element, class Word>
struct Copy {
  using Source = Element;
  using Stored = Element;
  using Values = Word;
  static constexpr int kSize = sizeof(Word) / sizeof(Element);

  __device__ __forceinline__ static Values load(const Source* source, const HeadScale&, int) {
    return *reinterpret_cast<const Word*>(source);
  }

  __device__ __forceinline__ static void store(Stored* target, const Values& values, const HeadScale&) {
    *reinterpret_cast<Word*>(target) = values;
  }
};

template <class From, class To, int kElements>
struct Convert {
  using Source = From;
  using Stored = To;
  static constexpr int kSize = kElements;

  struct Values {
    Pack<Source, kSize> pack;
    float scale;
  };

  __device__ __forceinline__ static Values load(const Source* source, const HeadScale& scales, int head) {
    return {Pack<Source, kSize>::load(source), scales[head]};
  }

  __device__ __forceinline__ static void store(Stored* target, const Values& values,
                                               const HeadScale& scales) {
    const auto element = [&](int at) { return quotient<Stored>(values.pack[at], values.scale); };
    if constexpr (sizeof(Stored) == 1) {
      store_fp8<kSize>(target, element);
    } else {
      (scales.is_one() ? values.pack : Pack<Stored, kSize>::of(element)).store(target);
    }
  }
};

template <class Move>
__global__ void __launch_bounds__(kRowCtaThreads)
    append(const __grid_constant__ Params params, Divisor items_per_head) {
  using Source = typename Move::Source;
  using Stored = typename Move::Stored;
  using Values = typename Move::Values;
  const uint32_t token = this_row();
  const int item = static_cast<int>(this_item());
  const int head = items_per_head.quotient(item), column = items_per_head.remainder(item) * Move::kSize;
  const bool has_key = column < params.shape.k_dim, has_value = column < params.shape.v_dim;
  const Source* k = params.k.at<Source>(token, head) + column;
  const Source* v = params.v.at<Source>(token, head) + column;
  wait_for_predecessor();
  if (token >= params.shape.tokens || head >= params.shape.heads) return;

  // These do not wait for the slot, which saves a trip to memory.
  const Values key = has_key ? Move::load(k, params.k_scale, head) : Values{};
  const Values value = has_value ? Move::load(v, params.v_scale, head) : Values{};
  const int64_t slot = params.slots[token];
  if (!params.has_slot(slot)) return;
  const Place place = params.place_of(slot);
  if (has_key) Move::store(params.k_cache.at<Stored>(place, head) + column, key, params.k_scale);
  if (has_value) Move::store(params.v_cache.at<Stored>(place, head) + column, value, params.v_scale);
}

// Calls `body.template operator()<Move>()` with the size that item_size() gives.
template <class Body>
void dispatch_move(const Shape& shape, const Body& body) {
  const int size = item_size(shape);
  if (!shape.is_copy) {
    return dispatch_conversion(shape, [&]<class T, class Stored>() {
      if (size == 1) return body.template operator()<Convert<T, Stored, 1>>();
      body.template operator()<Convert<T, Stored, kFullPack<T>>>();
    });
  }
  dispatch_stored(shape.dtype, [&]<class T>() {
    using Bits =
        std::conditional_t<sizeof(T) == 4, uint32_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;
    if (size == 1) return body.template operator()<Copy<Bits, Bits>>();
    if (size < kFullPack<T>) return body.template operator()<Copy<Bits, uint2>>();
    body.template operator()<Copy<Bits, uint4>>();
  });
}

}  // namespace

void run_cuda(const Params& params, const Stream& stream) {
  const LaunchShape shape = launch_shape(choose(params.shape, stream.gpu));
  dispatch_move(params.shape, [&]<class Move>() {
    launch<append<Move>>(shape, stream, params, Divisor(items_per_head(params.shape)));
  });
}

}  // namespace kernrt::cache
