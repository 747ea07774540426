#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"
#include "kernels/cache/params.h"

namespace kernrt::ffi {
namespace {

// Checks a cache against what is appended to it.
cache::Pages pages_of(const Tensor& paged, const Tensor& source, bool head_major, int64_t pages,
                      int64_t page_size) {
  const int64_t heads = source.size(-2), dim = source.size(-1);
  paged.expect_type_of(source);
  if (head_major) {
    paged.expect_shape({pages, heads, page_size, dim}, "[pages, heads, page_size, dim]");
  } else {
    paged.expect_shape({pages, page_size, heads, dim}, "[pages, page_size, heads, dim]");
  }
  paged.expect_dense_rows();
  return {paged.data(), paged.stride(0), paged.stride(head_major ? 2 : 1), paged.stride(head_major ? 1 : 2)};
}

struct AppendKv {
  static constexpr const char* kName = "append_kv";
  Tensor k, v, k_cache, v_cache, slots;
  std::string_view layout = "NHD";

  void declare(Declaration& op) const {
    op.doc("Copies each token's keys and values to its slot of a paged cache.");
    op.input("k", k, "[..., heads, dim], float16, bfloat16 or float32");
    op.input("v", v, "[..., heads, dim_v], of k's dtype");
    op.updated("k_cache", k_cache, "[pages, page_size, heads, dim], of k's dtype");
    op.updated("v_cache", v_cache, "[pages, page_size, heads, dim_v], of k's dtype");
    op.input("slots", slots, "[...], int32 or int64: page * page_size + offset, or -1 to skip the token");
    op.option("layout", layout, "NHD, or HND for caches of [pages, heads, page_size, dim]");
  }

  void run(Call& call) const {
    const bool head_major = is_head_major(layout);
    const DType dtype = k.float_type();
    expect_heads(k);
    v.expect_type_of(k);
    expect_heads(v);
    expect_leading_axes_of(v, 1, k, 1);
    expect_leading_axes_of(slots, 0, k, 2);
    const cache::Pages k_pages = pages_of(k_cache, k, head_major, kAnySize, kAnySize);
    const int64_t pages = k_cache.size(0), page_size = k_cache.size(head_major ? 2 : 1);
    const cache::Pages v_pages = pages_of(v_cache, v, head_major, pages, page_size);
    const bool aligned = is_in_packs(k) && is_in_packs(v) && is_in_packs(k_cache) && is_in_packs(v_cache);
    const cache::Params params{
        .shape = {count_rows(k, 2), static_cast<int32_t>(k.size(-2)), static_cast<int32_t>(k.size(-1)),
                  static_cast<int32_t>(v.size(-1)), dtype, aligned},
        .page_size = page_size,
        .slot_count = pages * page_size,
        .k_cache = k_pages,
        .v_cache = v_pages,
        .slots = index_rows_of(slots),
        .k = heads_of(k),
        .v = heads_of(v),
    };
    if (call.checks_values()) check_slots(call, params);
    call.launch(params);
  }

 private:
  void check_slots(Call& call, const cache::Params& params) const {
    const IntegerRows on_host{rows_on_host(call, slots, params.slots.rows), params.slots.type};
    for (int32_t token = 0; token < params.shape.tokens; ++token) {
      const int64_t slot = on_host[token];
      require(slot == cache::kPadding || params.has_slot(slot), "slots holds ", slot, " for token ", token,
              ", expected 0 to ", params.slot_count - 1, ", or -1 for padding");
    }
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(append_kv, kernrt::ffi::AppendKv);
