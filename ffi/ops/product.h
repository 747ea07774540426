// What gemm, linear and grouped_linear share: tensors as gemm::Params takes them, and any number of leading
// axes as launches.
#pragma once

#include <array>

#include "ffi/runtime/call.h"
#include "kernels/gemm/params.h"

namespace kernrt::ffi {

inline gemm::Element element_of(DType dtype) { return static_cast<gemm::Element>(dtype); }

// `what` is the quantity of `tensor` that has this size, as in "rows".
int32_t checked_extent(const Tensor& tensor, int64_t size, const char* what);

// The matrices in the last two axes. The depth must be dense, or the rows.
gemm::Operand matrices_of(const Tensor& tensor, gemm::Element element, bool depth_is_last);

struct ProductOptions {
  bool batch_invariant = false;
  std::string_view overrides = "";

  void declare(Declaration& op) const;
  void apply(gemm::Params& params) const;
};

// A leading axis of the result, with its stride in each argument, in the units of gemm::Params.
struct ProductAxis {
  enum Argument { kX, kXScale, kOut, kC, kWeight, kWeightScale, kWeightZero, kBias, kArguments };

  int64_t size;
  std::array<int64_t, kArguments> strides;
};

// Leading axes join the tokens where the strides allow it. The largest of the others is the batch, and the
// rest are a loop of launches.
class ProductLaunches {
 public:
  // `params` describes one matrix of a result that is not empty, and has fewer than 2^31 rows in all.
  explicit ProductLaunches(gemm::Params& params) : params_(params) {}

  // From the innermost outwards.
  void add(const ProductAxis& axis);
  bool is_one_matrix() const { return count_ == 0; }
  void launch(const Call& call);

 private:
  bool join_tokens(const ProductAxis& axis);
  void launch_loops(const Call& call, gemm::Params params, int loops) const;

  gemm::Params& params_;
  std::array<ProductAxis, 31> axes_;  // each at least doubles the rows
  int count_ = 0;
};

}  // namespace kernrt::ffi
