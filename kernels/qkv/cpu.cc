#include <optional>

#include "kernels/cache/cpu_convert.h"
#include "kernels/qkv/params.h"
#include "kernels/rope/cpu_rotation.h"

namespace kernrt::qkv {
namespace {

// `target` may be `source`.
template <class T>
void normalise(const T* source, T* target, int32_t dim, const T* weight, const Norm& norm) {
  simd::Floats squares{};
  simd::for_each_vector(dim, [&](int64_t start, int count) {
    const simd::Floats values = simd::load(source + start, count);
    squares += values * values;
  });
  const float scale = 1.f / std::sqrt(simd::horizontal_sum(squares) / dim + norm.eps);
  simd::for_each_vector(dim, [&](int64_t start, int count) {
    const simd::Floats factors = simd::load(weight + start, count) + norm.weight_offset;
    simd::store(target + start, simd::load(source + start, count) * scale * factors, count);
  });
}

// Normalises and rotates the heads of one token.
class TokenTransform {
 public:
  TokenTransform(const Params& params, const std::vector<double>& frequencies, int32_t token)
      : params_(params) {
    const int64_t position = params.angles.positions[token];
    if (params.angles.can_rotate(position)) rotation_.emplace(params.angles, frequencies, position);
  }

  template <class T>
  void apply(const T* source, T* target, const void* weight) const {
    const int32_t dim = params_.append.shape.k_dim;
    if (weight != nullptr) {
      normalise(source, target, dim, static_cast<const T*>(weight), params_.norm);
    } else if (target != source) {
      std::copy_n(source, dim, target);
    }
    if (rotation_) rotation_->rotate(target, params_.angles);
  }

 private:
  const Params& params_;
  std::optional<rope::Rotation> rotation_;
};

template <class T>
void transform_queries(const Params& params, const std::vector<double>& frequencies) {
  const cache::Shape& shape = params.append.shape;
  for_each_row(shape.tokens, int64_t{params.q_heads} * shape.k_dim, [&](int32_t token) {
    const TokenTransform transform(params, frequencies, token);
    for (int32_t head = 0; head < params.q_heads; ++head) {
      transform.apply(params.q.at<T>(token, head), params.out.at<T>(token, head), params.norm.q_weight);
    }
  });
}

// Threads divide the heads and not the tokens, so that tokens which share a slot do not race.
template <class T, class Stored>
void append_heads(const Params& params, const std::vector<double>& frequencies) {
  const cache::Params& append = params.append;
  const cache::Shape& shape = append.shape;
  const int64_t grain = grain_for_rows_of(int64_t{shape.tokens} * (shape.k_dim + shape.v_dim));
  parallel_for(shape.heads, grain, [&](int64_t begin, int64_t end) {
    simd::vectorised([&] {
      T key[kMaxDim];
      for (int32_t token = 0; token < shape.tokens; ++token) {
        const int64_t slot = append.slots[token];
        if (!append.has_slot(slot)) continue;
        const cache::Place place = append.place_of(slot);
        const TokenTransform transform(params, frequencies, token);
        for (auto head = static_cast<int32_t>(begin); head < end; ++head) {
          transform.apply(append.k.at<T>(token, head), key, params.norm.k_weight);
          cache::convert(key, append.k_cache.at<Stored>(place, head), shape.k_dim, append.k_scale, head);
          cache::convert(append.v.at<T>(token, head), append.v_cache.at<Stored>(place, head), shape.v_dim,
                         append.v_scale, head);
        }
      }
    });
  });
}

}  // namespace

void run_cpu(const Params& params) {
  const std::vector<double> frequencies = rope::list_frequencies(params.angles);
  cache::dispatch_conversion(params.append.shape, [&]<class T, class Stored>() {
    transform_queries<T>(params, frequencies);
    append_heads<T, Stored>(params, frequencies);
  });
}

}  // namespace kernrt::qkv
