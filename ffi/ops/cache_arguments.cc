#include "ffi/ops/cache_arguments.h"

#include <bit>

#include "ffi/ops/apart.h"
#include "ffi/ops/row_layout.h"

namespace kernrt::ffi {
namespace {

// Checks a cache against what is appended to it.
cache::Pages pages_of(const Tensor& paged, const Tensor& source, bool head_major, int64_t pages,
                      int64_t page_size) {
  const int64_t heads = source.size(-2), dim = source.size(-1);
  if (head_major) {
    paged.expect_shape({pages, heads, page_size, dim}, "[pages, heads, page_size, dim]");
  } else {
    paged.expect_shape({pages, page_size, heads, dim}, "[pages, page_size, heads, dim]");
  }
  paged.expect_dense_rows();
  return {paged.data(), paged.stride(0), paged.stride(head_major ? 2 : 1), paged.stride(head_major ? 1 : 2)};
}

}  // namespace

DType checked_cache_type(const Tensor& k_cache, const Tensor& k) {
  const DType dtype = k.stored_type(), cache_dtype = k_cache.stored_type();
  if (cache_dtype != dtype && (is_fp8(dtype) || !is_fp8(cache_dtype))) {
    fail(ErrorKind::kType, k_cache.name(), " has dtype ", TypeName{k_cache.dtype()}, ", expected that of ",
         k.name(), ", ", TypeName{k.dtype()}, is_fp8(dtype) ? "" : ", or float8_e4m3fn or float8_e5m2");
  }
  return cache_dtype;
}

HeadScale checked_scale(Call& call, const ScaleArgument& scale, const char* name, const Tensor& k,
                        int64_t heads) {
  require(!is_fp8(k.stored_type()) || (scale.scalar == 1 && !scale.array), name, " is given and ", k.name(),
          " has dtype ", TypeName{k.dtype()}, ", expected no scale: FP8 inputs are copied as they are");
  return scale.checked(name, heads, call);
}

void check_slots(Call& call, const Tensor& slots, const cache::Params& params) {
  const IntegerRows on_host{rows_on_host(call, slots, params.slots.rows), params.slots.type};
  for (int32_t token = 0; token < params.shape.tokens; ++token) {
    const int64_t slot = on_host[token];
    require(slot == cache::kPadding || params.has_slot(slot), "slots holds ", slot, " for token ", token,
            ", expected 0 to ", params.slot_count - 1, ", or -1 for padding");
  }
}

int alignment_of(std::initializer_list<const Tensor*> tensors) {
  uint64_t offsets = kPackBytes;
  for (const Tensor* tensor : tensors) {
    if (!*tensor) continue;
    offsets |=
        reinterpret_cast<uintptr_t>(tensor->data()) >> std::countr_zero<unsigned>(tensor->element_bytes());
    offsets |= tensor->size(-1);
    for (int axis = 0; axis < tensor->ndim() - 1; ++axis) offsets |= tensor->stride(axis);
  }
  return 1 << std::countr_zero(offsets);
}

void CacheArguments::declare(Declaration& op) const {
  op.updated("k_cache", k_cache,
             "[pages, page_size, heads, dim], of k's dtype, float8_e4m3fn or float8_e5m2");
  op.updated("v_cache", v_cache, "[pages, page_size, heads, dim_v], of k_cache's dtype");
  op.input("slots", slots, "[...], int32 or int64: page * page_size + offset, or -1 to skip the token");
  op.option("layout", layout, "NHD, or HND for caches of [pages, heads, page_size, dim]");
  k_scale.declare(op, "k_scale", "k_scales");
  v_scale.declare(op, "v_scale", "v_scales");
}

cache::Params CacheArguments::checked(Call& call, const Tensor& k, const Tensor& v) const {
  const bool head_major = is_head_major(layout);
  const DType dtype = k.stored_type(), cache_dtype = checked_cache_type(k_cache, k);
  v_cache.expect_type_of(k_cache);
  expect_heads(k);
  v.expect_type_of(k);
  expect_heads(v);
  expect_leading_axes_of(v, 1, k, 1);
  expect_leading_axes_of(slots, 0, k, 2);
  const cache::Pages k_pages = pages_of(k_cache, k, head_major, kAnySize, kAnySize);
  const int64_t pages = k_cache.size(0), page_size = k_cache.size(head_major ? 2 : 1);
  const cache::Pages v_pages = pages_of(v_cache, v, head_major, pages, page_size);
  for (const Tensor* source : {&k, &v}) {
    expect_apart(call, k_cache, *source);
    expect_apart(call, v_cache, *source);
  }
  const HeadScale k_scales = checked_scale(call, k_scale, "k_scale", k, k.size(-2));
  const HeadScale v_scales = checked_scale(call, v_scale, "v_scale", k, k.size(-2));
  const bool is_copy = dtype == cache_dtype && k_scales.is_one() && v_scales.is_one();
  const cache::Params params{
      .shape = {count_rows(k, 2), static_cast<int32_t>(k.size(-2)), static_cast<int32_t>(k.size(-1)),
                static_cast<int32_t>(v.size(-1)), dtype, cache_dtype, is_copy,
                alignment_of({&k, &v, &k_cache, &v_cache})},
      .page_size = page_size,
      .slot_count = pages * page_size,
      .k_cache = k_pages,
      .v_cache = v_pages,
      .slots = index_rows_of(slots),
      .k = heads_of(k),
      .v = heads_of(v),
      .k_scale = k_scales,
      .v_scale = v_scales,
  };
  if (call.checks_values()) check_slots(call, slots, params);
  return params;
}

}  // namespace kernrt::ffi
