#include "ffi/ops/row_layout.h"

#include <algorithm>
#include <limits>

namespace kernrt::ffi {
namespace {

Dims leading_axes(const Tensor& tensor, int row_axes) {
  return {tensor.shape().values, tensor.ndim() - row_axes};
}

}  // namespace

int32_t count_rows(const Tensor& tensor, int row_axes) {
  double count = 1;  // cannot wrap
  for (int axis = 0; axis < tensor.ndim() - row_axes; ++axis) count *= static_cast<double>(tensor.size(axis));
  require(count <= std::numeric_limits<int32_t>::max(), tensor.name(), " has shape ", tensor.shape(),
          ", expected fewer than 2^31 rows");
  return static_cast<int32_t>(count);
}

Rows rows_of(const Tensor& tensor, int row_axes, int skipped_axis) {
  Rows rows{};
  if (!tensor) return rows;
  rows.data = tensor.data<char>();
  if (tensor.numel() == 0) return rows;
  int64_t outer_size = 1;
  for (int axis = tensor.ndim() - row_axes - 1; axis >= 0; --axis) {
    const int64_t size = tensor.size(axis), stride = tensor.stride(axis) * tensor.element_bytes();
    if (size == 1 || axis == skipped_axis) continue;
    if (outer_size > 1 && stride != outer_size * rows.outer_stride) {
      require(rows.inner_axes < Rows::kMaxInnerAxes, tensor.name(), " has shape ", tensor.shape(),
              " with strides that leave too many separate leading axes, expected at most ",
              Rows::kMaxInnerAxes + 1);
      rows.sizes[rows.inner_axes] = Divisor(static_cast<int32_t>(outer_size));
      rows.strides[rows.inner_axes++] = rows.outer_stride;
      outer_size = 1;
    }
    if (outer_size == 1) rows.outer_stride = stride;
    outer_size *= size;
  }
  return rows;
}

Heads heads_of(const Tensor& tensor) { return {rows_of(tensor, 2), tensor ? tensor.stride(-2) : 0}; }

IntegerRows index_rows_of(const Tensor& tensor) {
  return {rows_of(tensor, 0), tensor.indices().wide ? IntegerRows::Type::k64Bit : IntegerRows::Type::kInt32};
}

Rows rows_on_host(Call& call, const Tensor& tensor, Rows rows) {
  rows.data = static_cast<char*>(const_cast<void*>(call.on_host(tensor)));
  return rows;
}

bool is_in_packs(const Tensor& tensor) {
  return !tensor ||
         (tensor.size(-1) * tensor.element_bytes() % kPackBytes == 0 && tensor.rows_aligned_to(kPackBytes));
}

bool has_leading_axes_of(const Tensor& tensor, int row_axes, const Tensor& other, int other_row_axes) {
  const Dims got = leading_axes(tensor, row_axes), wanted = leading_axes(other, other_row_axes);
  return got.count == wanted.count && std::equal(got.values, got.values + got.count, wanted.values);
}

void expect_leading_axes_of(const Tensor& tensor, int row_axes, const Tensor& other, int other_row_axes) {
  require(has_leading_axes_of(tensor, row_axes, other, other_row_axes), tensor.name(), " has shape ",
          tensor.shape(), ", expected ", row_axes > 0 ? "it to begin with " : "", "the leading axes of ",
          other.name(), ", ", leading_axes(other, other_row_axes));
}

void expect_heads(const Tensor& tensor) {
  constexpr int64_t kMaxElements = 1 << 29;
  require(tensor.ndim() >= 2, tensor.name(), " has shape ", tensor.shape(), ", expected [..., heads, dim]");
  require(tensor.size(-1) <= kMaxElements &&
              tensor.size(-2) <= kMaxElements / greater<int64_t>(tensor.size(-1), 1),
          tensor.name(), " has shape ", tensor.shape(), ", expected at most 2^29 elements a token");
  tensor.expect_dense_rows();
}

void expect_rows_like(const Tensor& tensor, const Tensor& other) {
  tensor.expect_type_of(other);
  tensor.expect_shape_of(other);
  tensor.expect_dense_rows();
}

}  // namespace kernrt::ffi
