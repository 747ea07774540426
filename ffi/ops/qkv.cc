#include <vector>

#include "ffi/ops/apart.h"
#include "ffi/ops/cache_arguments.h"
#include "ffi/ops/rope_arguments.h"
#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"
#include "kernels/qkv/params.h"

namespace kernrt::ffi {
namespace {

// A view of `count` heads of a tensor, from head `first` on.
class HeadRange {
 public:
  HeadRange(const Tensor& whole, int64_t first, int64_t count) : name_(whole.name()), view_(whole.raw()) {
    const int ndim = whole.ndim();
    axes_.resize(2 * ndim);
    view_.shape = axes_.data();
    view_.strides = axes_.data() + ndim;
    for (int axis = 0; axis < ndim; ++axis) {
      view_.shape[axis] = axis == ndim - 2 ? count : whole.size(axis);
      view_.strides[axis] = whole.stride(axis);
    }
    view_.byte_offset += first * whole.stride(-2) * whole.element_bytes();
  }
  HeadRange(const HeadRange&) = delete;
  HeadRange& operator=(const HeadRange&) = delete;

  Tensor tensor() const { return {&view_, name_}; }

 private:
  const char* name_;
  DLTensor view_;
  std::vector<int64_t> axes_;
};

// What the two ops share.
struct RotatedAppend {
  static constexpr double kDefaultEps = 1e-6;
  RopeArguments rotation;
  CacheArguments caches;
  Tensor q_weight, k_weight;
  double eps = kDefaultEps;
  double weight_offset = 0.0;

  void declare_shared(Declaration& op) const {
    rotation.declare(op);
    caches.declare(op);
    op.input("q_weight", q_weight, "[dim], of q's dtype: the RMSNorm of each head of q comes first")
        .optional();
    op.input("k_weight", k_weight, "the same for k").optional();
    op.option("eps", eps, "added to the mean square");
    op.option("weight_offset", weight_offset, "added to the weights, in fp32; Gemma's is 1");
  }

  // `out` is like `q`, and may be it.
  void launch(Call& call, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out) const {
    const cache::Params append = caches.checked(call, k, v);
    for (const Tensor* source : {&k, &v}) {
      require(source->size(-1) <= qkv::kMaxDim, source->name(), " has shape ", source->shape(),
              ", expected a head size of at most ", qkv::kMaxDim);
      expect_apart(call, out, *source);
    }
    expect_apart(call, out, rotation.cos_sin);
    const qkv::Norm norm = checked_norm(q);
    const rope::Angles angles = rotation.checked(call, q);
    const int alignment = lesser(append.shape.alignment, alignment_of({&q, &out, &q_weight, &k_weight}));
    call.launch(qkv::Params{
        .q_heads = static_cast<int32_t>(q.size(-2)),
        .alignment = alignment,
        .norm = norm,
        .angles = angles,
        .q = heads_of(q),
        .out = heads_of(out),
        .append = append,
    });
  }

 private:
  qkv::Norm checked_norm(const Tensor& q) const {
    for (const Tensor* weight : {&q_weight, &k_weight}) {
      if (!*weight) continue;
      weight->expect_type_of(q);
      weight->expect_shape({q.size(-1)}, "[dim]");
      weight->expect_dense_rows();
    }
    require(eps >= 0 && std::isfinite(static_cast<float>(eps)), "eps is ", eps,
            ", expected a finite number, 0 or more");
    require(std::isfinite(static_cast<float>(weight_offset)), "weight_offset is ", weight_offset,
            ", expected a finite number");
    require(q_weight || k_weight || (eps == kDefaultEps && weight_offset == 0), "eps is ", eps,
            " and weight_offset is ", weight_offset, ", expected q_weight or k_weight with them");
    return {q_weight.data(), k_weight.data(), static_cast<float>(eps), static_cast<float>(weight_offset)};
  }
};

struct RopeAndAppend : RotatedAppend {
  static constexpr const char* kName = "rope_and_append";
  Tensor q, k, v;

  void declare(Declaration& op) const {
    op.doc("In one pass: an optional RMSNorm of each head of q and k, rope, and append_kv.");
    op.updated("q", q, "[..., heads, dim], float16, bfloat16 or float32");
    op.input("k", k, "[..., kv_heads, dim], of q's dtype");
    op.input("v", v, "[..., kv_heads, dim_v], of q's dtype");
    declare_shared(op);
  }

  void run(Call& call) const {
    q.float_type();
    expect_heads(q);
    expect_keys_of(k, q);
    launch(call, q, k, v, q);
  }
};

struct RopeAndAppendQkv : RotatedAppend {
  static constexpr const char* kName = "rope_and_append_qkv";
  Tensor qkv, out;

  void declare(Declaration& op) const {
    op.doc("As rope_and_append, from one array that holds the heads of q, k and v and is only read.");
    op.input("qkv", qkv, "[..., heads + 2 * kv_heads, dim], float16, bfloat16 or float32");
    op.output("out", out, "[..., heads, dim], of qkv's dtype: the new q");
    declare_shared(op);
  }

  void run(Call& call) const {
    qkv.float_type();
    expect_heads(qkv);
    const bool head_major = is_head_major(caches.layout);
    caches.k_cache.expect_ndim(
        4, head_major ? "[pages, heads, page_size, dim]" : "[pages, page_size, heads, dim]");
    const int64_t kv_heads = caches.k_cache.size(head_major ? 1 : 2);
    require(qkv.size(-2) / 2 >= kv_heads, "qkv has shape ", qkv.shape(),
            ", expected [..., heads + 2 * kv_heads, dim], and k_cache has ", kv_heads, " heads");
    const int64_t heads = qkv.size(-2) - 2 * kv_heads;
    out.expect_type_of(qkv);
    expect_heads(out);
    expect_leading_axes_of(out, 2, qkv, 2);
    require(out.size(-2) == heads && out.size(-1) == qkv.size(-1), "out has shape ", out.shape(),
            ", expected [..., heads, dim] = [..., ", heads, ", ", qkv.size(-1), "]");
    const HeadRange q(qkv, 0, heads), k(qkv, heads, kv_heads), v(qkv, heads + kv_heads, kv_heads);
    launch(call, q.tensor(), k.tensor(), v.tensor(), out);
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(rope_and_append, kernrt::ffi::RopeAndAppend);
KERNRT_EXPORT_OP(rope_and_append_qkv, kernrt::ffi::RopeAndAppendQkv);
