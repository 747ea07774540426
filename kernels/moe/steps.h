// The layer as steps on sorted rows: where their arrays lie in the scratch, and the arguments of each.
#pragma once

#include "kernels/moe/combine.h"
#include "kernels/moe/sort.h"
#include "kernels/quantize/params.h"

namespace kernrt::moe {

// A row for each choice. Rows are padded to whole, aligned packs.
struct SortedRows {
  char* data;
  int64_t pitch;  // in bytes
  int32_t width;
  DType dtype;
  float* scales;  // with e4m3: [rows, groups]
  int32_t groups;
  quantize::Range range = quantize::range_of(quantize::Format::kE4M3);

  KERNRT_HD char* at(int32_t row) const { return data + row * pitch; }
  KERNRT_HD float* scales_at(int32_t row) const { return scales + int64_t{row} * groups; }
  Rows as_rows() const { return {.data = data, .outer_stride = pitch}; }
};

inline bool starts_in_packs(const void* data, int64_t pitch) {
  return (reinterpret_cast<uintptr_t>(data) | pitch) % kPackBytes == 0;
}

// Of the choices, those of local experts, if all experts are equally likely.
inline int32_t likely_rows(const Choices& choices) {
  const int64_t all = int64_t{choices.tokens} * choices.top_k;
  return static_cast<int32_t>(
      lesser(all, ceil_div<int64_t>(all * choices.local_experts, greater(choices.experts, 1))));
}

class Steps {
 public:
  // With null scratch, only scratch_bytes() has a meaning.
  explicit Steps(const LayerParams& params)
      : params_(params), rows_(params.choices.tokens * params.choices.top_k) {
    const int32_t experts = params.choices.local_experts;
    indptr_ = take<int32_t>(experts + 1);
    positions_ = take<int32_t>(rows_);
    chunk_counts_ = take<int32_t>(sort_scratch_bytes(rows_, experts) / 4);
    results = take_rows(params.hidden, params.dtype);
    both = take_rows(2 * params.intermediate, params.dtype);
    const DType operand = is_quantised() ? DType::kE4M3 : params.dtype;
    hidden = take_rows(params.intermediate, operand);
    // The second product overwrites what only the first one reads.
    inputs = rows_at(results.data, params.hidden, operand);
  }

  // Named as in layer.h.
  SortedRows inputs, both, hidden, results;

  int64_t scratch_bytes() const { return taken_; }
  int32_t rows() const { return rows_; }
  bool is_quantised() const { return params_.gate_up.weight.element == gemm::Element::kE4M3; }
  // The rows from this one on belong to no expert.
  const int32_t* used_rows() const { return indptr_ + params_.choices.local_experts; }

  SortParams sort() const {
    return {.choices = params_.choices,
            .top_k = Divisor(greater(params_.choices.top_k, 1)),
            .indptr = indptr_,
            .positions = positions_,
            .positions_stride = params_.choices.top_k,
            .chunk_counts = chunk_counts_};
  }

  gemm::Params gate_up() const { return product(inputs, params_.gate_up, both, params_.overrides.gate_up); }
  gemm::Params down() const { return product(hidden, params_.down, results, params_.overrides.down); }

  activation::GateInput gate() const {
    activation::GateInput input = params_.gate;
    input.x = both.as_rows();
    return input;
  }

  CombineParams combine() const {
    const int bytes = size_of(params_.dtype);
    return {.tokens = params_.choices.tokens,
            .top_k = params_.choices.top_k,
            .rows = rows_,
            .width = params_.hidden,
            .dtype = params_.dtype,
            .aligned = starts_in_packs(params_.out, params_.out_stride * bytes) &&
                       int64_t{params_.hidden} * bytes % kPackBytes == 0,
            .positions = {positions_, 1},
            .positions_stride = params_.choices.top_k,
            .weights = params_.weights,
            .sorted = results.data,
            .out = params_.out,
            .sorted_stride = results.pitch / bytes,
            .out_stride = params_.out_stride};
  }

 private:
  // So that the arrays begin on cache lines if the scratch does.
  static constexpr int kSectionBytes = 256;

  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(params_.scratch) + taken_;
    taken_ += round_up<int64_t>(count * sizeof(T), kSectionBytes);
    return reinterpret_cast<T*>(address);
  }

  SortedRows rows_at(char* data, int32_t width, DType dtype) {
    const int32_t groups = is_fp8(dtype) ? ceil_div(width, gemm::kBlock) : 0;
    return {data,
            round_up(int64_t{width} * size_of(dtype), kPackBytes),
            width,
            dtype,
            take<float>(int64_t{rows_} * groups),
            groups};
  }

  SortedRows take_rows(int32_t width, DType dtype) {
    SortedRows rows = rows_at(nullptr, width, dtype);
    rows.data = take<char>(rows_ * rows.pitch);
    return rows;
  }

  gemm::Params product(const SortedRows& x, const Projection& projection, const SortedRows& out,
                       const gemm::Overrides& overrides) const {
    gemm::Params product;
    product.x = {.data = x.data, .element = static_cast<gemm::Element>(x.dtype), .line_bytes = x.pitch};
    product.weight = projection.weight;
    product.out = {out.data, static_cast<gemm::Element>(out.dtype), 0, out.pitch / size_of(out.dtype)};
    product.tokens = rows_;
    product.columns = out.width;
    product.depth = x.width;
    if (is_quantised()) {
      product.x_scale = {.data = x.scales, .row_stride = x.groups, .block_stride = 1};
      product.weight_scale = projection.scale;
      product.blocked = true;
    }
    product.bias = projection.bias;
    product.indptr = {indptr_, 1};
    product.groups = product.matrices = params_.choices.local_experts;
    product.likely_tokens = likely_rows(params_.choices);
    product.batch_invariant = params_.batch_invariant;
    product.leaves_trailing_tokens = true;
    product.overrides = overrides;
    return product;
  }

  const LayerParams& params_;
  int32_t rows_;
  int64_t taken_ = 0;
  int32_t *indptr_, *positions_, *chunk_counts_;
};

}  // namespace kernrt::moe
