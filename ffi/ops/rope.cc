#include "ffi/ops/apart.h"
#include "ffi/ops/rope_arguments.h"
#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"

namespace kernrt::ffi {
namespace {

struct Rope {
  static constexpr const char* kName = "rope";
  Tensor q, k;
  RopeArguments rotation;

  void declare(Declaration& op) const {
    op.doc("Rotates pair i of each head's channels by the angle position * theta^(-2 i / rotary_dim).");
    op.updated("q", q, "[..., heads, dim], float16, bfloat16 or float32").rowwise();
    op.updated("k", k, "[..., kv_heads, dim], of q's dtype").optional().rowwise();
    rotation.declare(op);
  }

  void run(Call& call) const {
    const DType dtype = q.float_type();
    expect_heads(q);
    if (k) expect_keys_of(k, q);
    const rope::Angles angles = rotation.checked(call, q);
    expect_apart(call, q, rotation.cos_sin);
    if (k) expect_apart(call, k, rotation.cos_sin);
    const bool aligned = angles.pairs * size_of(dtype) % kPackBytes == 0 && q.rows_aligned_to(kPackBytes) &&
                         (!k || k.rows_aligned_to(kPackBytes));
    call.launch(rope::Params{
        .shape = {count_rows(q, 2), static_cast<int32_t>(q.size(-2)),
                  k ? static_cast<int32_t>(k.size(-2)) : 0, angles.pairs, dtype, aligned},
        .angles = angles,
        .q = heads_of(q),
        .k = heads_of(k),
    });
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(rope, kernrt::ffi::Rope);
