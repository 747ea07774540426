// Describes tensors as the rows that kernels take. `row_axes` counts the last axes, which make up one row.
#pragma once

#include "ffi/runtime/call.h"
#include "kernels/common/rows.h"

namespace kernrt::ffi {

// Refuses 2^31 rows or more. Call it before the functions below, on a tensor of the same leading axes.
int32_t count_rows(const Tensor& tensor, int row_axes);

// Empty for an absent tensor. With a `skipped_axis`, the rows at index 0 of that axis.
Rows rows_of(const Tensor& tensor, int row_axes, int skipped_axis = -1);
Heads heads_of(const Tensor& tensor);
// One int32 or int64 a row.
IntegerRows index_rows_of(const Tensor& tensor);

// If call.checks_values(): the same rows of `tensor`, where the host can read them.
Rows rows_on_host(Call& call, const Tensor& tensor, Rows rows);

// Whether every row of the tensor's last axis is whole, aligned packs. True for an absent tensor.
bool is_in_packs(const Tensor& tensor);

bool has_leading_axes_of(const Tensor& tensor, int row_axes, const Tensor& other, int other_row_axes);
void expect_leading_axes_of(const Tensor& tensor, int row_axes, const Tensor& other, int other_row_axes);
// [..., heads, dim] with a dense last axis, and few enough elements a token for 32-bit indices.
void expect_heads(const Tensor& tensor);
// Dense rows, and the dtype and shape of `other`.
void expect_rows_like(const Tensor& tensor, const Tensor& other);

}  // namespace kernrt::ffi
