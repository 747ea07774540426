#include "ffi/ops/product.h"

#include <algorithm>

namespace kernrt::ffi {
namespace {

using enum ProductAxis::Argument;

// Kernels round sizes up to whole tiles in 32 bits.
constexpr int64_t kExtentLimit = (int64_t{1} << 31) - (1 << 10);

struct OverridesRecord {
  static constexpr const char* kName = "gemm_overrides";
  int64_t portable = 0, matvec = 0, tile = 0, width = 0, split = 0, sharing = 0, ctas = 0;

  void declare(Declaration& record) const {
    record.option("portable", portable, "");
    record.option("matvec", matvec, "");
    record.option("tile", tile, "");
    record.option("width", width, "");
    record.option("split", split, "");
    record.option("sharing", sharing, "");
    record.option("ctas", ctas, "");
  }
};

gemm::Overrides parse_overrides(std::string_view text) {
  OverridesRecord record;
  declaration_of<OverridesRecord>().read_text(text, &record);
  auto checked = [&](int64_t value) {
    require(value >= 0 && value < kExtentLimit, "_overrides is '", text, "', expected values of 0 or more");
    return static_cast<int32_t>(value);
  };
  return {checked(record.portable), checked(record.matvec),  checked(record.tile), checked(record.width),
          checked(record.split),    checked(record.sharing), checked(record.ctas)};
}

template <class Void>
void advance(Void*& data, int64_t bytes) {
  data = reinterpret_cast<Void*>(reinterpret_cast<uintptr_t>(data) + bytes);
}

// An absent argument has strides of 0, and so stays absent.
void step_along(const ProductAxis& axis, gemm::Params& params) {
  auto step = [&](auto& array, ProductAxis::Argument argument) {
    advance(array.data, axis.strides[argument] * (gemm::bits_of(array.element) / 8));
  };
  advance(params.x.data, axis.strides[kX]);
  advance(params.weight.data, axis.strides[kWeight]);
  step(params.x_scale, kXScale);
  step(params.out, kOut);
  step(params.c, kC);
  step(params.weight_scale, kWeightScale);
  step(params.weight_zero, kWeightZero);
  step(params.bias, kBias);
}

void make_batch(const ProductAxis& axis, gemm::Params& params) {
  params.batches = params.matrices = static_cast<int32_t>(axis.size);
  params.x.matrix_bytes = axis.strides[kX];
  params.x_scale.matrix_stride = axis.strides[kXScale];
  params.out.batch_stride = axis.strides[kOut];
  params.c.batch_stride = axis.strides[kC];
  params.weight.matrix_bytes = axis.strides[kWeight];
  params.weight_scale.matrix_stride = axis.strides[kWeightScale];
  params.weight_zero.matrix_stride = axis.strides[kWeightZero];
  params.bias.matrix_stride = axis.strides[kBias];
}

bool continues(const ProductAxis& inner, const ProductAxis& outer) {
  return std::ranges::equal(inner.strides, outer.strides, [&](int64_t inner_stride, int64_t outer_stride) {
    return outer_stride == inner.size * inner_stride;
  });
}

}  // namespace

int32_t checked_extent(const Tensor& tensor, int64_t size, const char* what) {
  require(size < kExtentLimit, tensor.name(), " has shape ", tensor.shape(),
          ", expected fewer than 2^31 - 2^10 ", what);
  return static_cast<int32_t>(size);
}

gemm::Operand matrices_of(const Tensor& tensor, gemm::Element element, bool depth_is_last) {
  gemm::Operand operand{.data = tensor.data(), .element = element};
  if (tensor.numel() == 0 || tensor.ndim() == 1) return operand;
  const int depth_axis = depth_is_last ? -1 : -2, row_axis = depth_is_last ? -2 : -1;
  auto is_dense = [&](int axis) { return tensor.size(axis) == 1 || tensor.stride(axis) == 1; };
  operand.transposed = !is_dense(depth_axis);
  require(!operand.transposed || is_dense(row_axis), tensor.name(), " has strides ", tensor.stride(-2),
          " and ", tensor.stride(-1), " on its last two axes, expected 1 on either");
  operand.line_bytes = tensor.stride(operand.transposed ? depth_axis : row_axis) * tensor.element_bytes();
  return operand;
}

void ProductOptions::declare(Declaration& op) const {
  op.option("batch_invariant", batch_invariant, "whether a row's bits must not depend on the other rows");
  op.option("_overrides", overrides, "").not_in_c_struct();
}

void ProductOptions::apply(gemm::Params& params) const {
  params.batch_invariant = batch_invariant;
  if (!overrides.empty()) params.overrides = parse_overrides(overrides);
}

void ProductLaunches::add(const ProductAxis& axis) {
  if (axis.size == 1 || join_tokens(axis)) return;
  if (count_ > 0 && continues(axes_[count_ - 1], axis)) {
    axes_[count_ - 1].size *= axis.size;
  } else {
    axes_[count_++] = axis;
  }
}

bool ProductLaunches::join_tokens(const ProductAxis& axis) {
  if (params_.x.transposed || params_.x_scale.row_shift != 0) return false;
  if (params_.tokens == 1) {
    auto is_zero = [](int64_t stride) { return stride == 0; };
    if (!std::all_of(axis.strides.begin() + kWeight, axis.strides.end(), is_zero)) return false;
    params_.x.line_bytes = axis.strides[kX];
    params_.x_scale.row_stride = axis.strides[kXScale];
    params_.out.token_stride = axis.strides[kOut];
    params_.c.token_stride = axis.strides[kC];
  } else {
    const ProductAxis tokens{
        params_.tokens,
        {params_.x.line_bytes, params_.x_scale.row_stride, params_.out.token_stride, params_.c.token_stride}};
    if (!continues(tokens, axis)) return false;
  }
  params_.tokens *= static_cast<int32_t>(axis.size);
  return true;
}

void ProductLaunches::launch(const Call& call) {
  if (count_ == 0 || call.is_dry_run()) return call.launch(params_);
  ProductAxis& batch = axes_[count_ - 1];
  std::swap(batch, *std::ranges::max_element(axes_.begin(), axes_.begin() + count_, {}, &ProductAxis::size));
  make_batch(batch, params_);
  launch_loops(call, params_, count_ - 1);
}

void ProductLaunches::launch_loops(const Call& call, gemm::Params params, int loops) const {
  if (loops == 0) return call.launch(params);
  for (int64_t index = 0; index < axes_[loops - 1].size; ++index) {
    launch_loops(call, params, loops - 1);
    step_along(axes_[loops - 1], params);
  }
}

}  // namespace kernrt::ffi
