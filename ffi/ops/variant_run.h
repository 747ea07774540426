// What the generated op of an attention variant is built on. Only a variant's library includes it.
#pragma once

#include <cfloat>

#include "ffi/ops/plan_run.h"
#include "kernels/attention/variant.h"

namespace kernrt::ffi {

template <class T, int kAxes>
attention::ExtraArray<T, kAxes> extra_array(const Tensor& tensor, DLDataType dtype, bool is_read) {
  if (!same_type(tensor.dtype(), dtype)) {
    fail(ErrorKind::kType, tensor.name(), " has dtype ", TypeName{tensor.dtype()}, ", expected ",
         TypeName{dtype}, " as the variant declares");
  }
  require(tensor.ndim() == kAxes, tensor.name(), " has shape ", tensor.shape(), ", expected ", kAxes,
          kAxes == 1 ? " axis" : " axes", " as the variant declares");
  require(tensor.numel() > 0 || !is_read, tensor.name(), " has shape ", tensor.shape(),
          ", expected at least one element");
  if (kAxes > 0) tensor.expect_dense_rows();
  attention::ExtraArray<T, kAxes> array{tensor.data<const T>()};
  for (int axis = 0; axis < kAxes; ++axis) {
    require(tensor.size(axis) <= INT32_MAX, tensor.name(), " has shape ", tensor.shape(),
            ", expected axes of at most ", INT32_MAX);
    array.strides[axis] = tensor.stride(axis);
    array.last_indices[axis] = static_cast<int32_t>(tensor.size(axis) - 1);
  }
  return array;
}

inline int32_t extra_scalar(const char* name, int64_t value) {
  return bounded(name, value, INT32_MIN, INT32_MAX);
}

inline float extra_scalar(const char* name, double value) {
  require(!std::isfinite(value) || std::abs(value) <= FLT_MAX, name, " is ", value,
          ", expected a number within float32's range");
  return static_cast<float>(value);
}

inline bool extra_scalar(const char*, bool value) { return value; }

struct VariantRun : PlanRun {
  using Variant = attention::Variant;

  // `extras(has_tokens)` checks and returns them.
  template <class Extras>
  void run_with(Call& call, Extras extras) const {
    const AttentionSpec spec = identity.spec();
    require(spec.variant && is_compiled_for(spec),
            "plan was made for another configuration than the variant was compiled for");
    require(!Variant::kLimitsKeys || !spec.shape.sparse,
            "plan has a block pattern, expected none with a variant's first_key or end_key; use its mask");
    if constexpr (!Variant::kHasSoftmax) {
      for (const Tensor* tensor : {&inputs.lse, &inputs.options.sinks})
        require(!*tensor, tensor->name(), " is given, expected none with a variant that has no softmax");
    }
    attention::VariantParams params;
    void* memory = check(spec, call, params);
    params.extras = extras(params.tokens > 0);
    if (call.is_dry_run()) return;
    select_part(spec, 0, plan.data(), call, params);
    params.scratch = attention::Scratch(memory, params.shape, params.config);
    call.launch(params);
  }

  // A kernel may read an extra at any index, so not even `out=x` is safe.
  void expect_apart(const Tensor& extra, const Call& call) const {
    for (const Tensor* written : {&inputs.out, &inputs.lse}) {
      require(call.is_dry_run() || !*written || !certainly_overlap(*written, extra), written->name(),
              " shares memory with ", extra.name(), ", expected separate arrays");
    }
  }

 private:
  static bool is_compiled_for(const AttentionSpec& spec) {
    const attention::Shape& shape = spec.shape;
    constexpr attention::Shape kOwn = Variant::kShape;
    return shape.head_dim == kOwn.head_dim && shape.head_dim_v == kOwn.head_dim_v &&
           shape.dtype == kOwn.dtype && shape.q_dtype == kOwn.q_dtype && shape.kv_dtype == kOwn.kv_dtype &&
           shape.rotates == kOwn.rotates && shape.invariant == kOwn.invariant &&
           (spec.soft_cap != 0 || spec.alibi) == kOwn.bends_scores;
  }
};

}  // namespace kernrt::ffi
