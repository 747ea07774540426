#include "ffi/ops/mla_cache.h"

#include "ffi/ops/apart.h"
#include "ffi/ops/cache_arguments.h"
#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"
#include "kernels/mla/params.h"

namespace kernrt::ffi {

void LatentCache::declare_scale(Declaration& op) const {
  op.option("kv_scale", scale.scalar, "real = stored * scale");
  op.input("kv_scales", scale.array, "in place of the number: float32, one element").optional();
}

void LatentCache::check() const {
  if (pe_cache) {
    cache.expect_shape({kAnySize, kAnySize, mla::kLatentDim}, "(with pe_cache) [pages, page_size, 512]");
    pe_cache.expect_shape({cache.size(0), cache.size(1), mla::kRopeDim}, "[pages, page_size, 64]");
    pe_cache.expect_type_of(cache);
    pe_cache.expect_dense_rows();
  } else {
    cache.expect_shape({kAnySize, kAnySize, mla::kKeyDim}, "(with no pe_cache) [pages, page_size, 576]");
  }
  cache.expect_dense_rows();
  if (const Tensor& scales = scale.array)
    require(scales.numel() == 1, scales.name(), " has shape ", scales.shape(), ", expected one element");
}

char* LatentCache::pe_data() const {
  const uintptr_t offset = pe_cache ? 0 : mla::kLatentDim * cache.element_bytes();
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(pe_holder().data()) + offset);
}

namespace {

// To the append kernel, the latents are the keys of a single head and the rotary channels its values.
struct AppendMla {
  static constexpr const char* kName = "append_mla";
  Tensor latent, k_pe, slots;
  LatentCache paged;

  void declare(Declaration& op) const {
    op.doc("Stores each token's latent and rotary key, divided by the scale, in its slot of MLA's cache.");
    op.input("latent", latent, "[..., 512], float16, bfloat16, float32, or the FP8 dtype of the cache");
    op.input("k_pe", k_pe, "[..., 64], of latent's dtype");
    op.updated("cache", paged.cache, LatentCache::kDoc);
    op.updated("pe_cache", paged.pe_cache, LatentCache::kPeDoc).optional();
    op.input("slots", slots, "[...], int32 or int64: page * page_size + offset, or -1 to skip the token");
    paged.declare_scale(op);
  }

  void run(Call& call) const {
    const Tensor &cache = paged.cache, &pe_holder = paged.pe_holder();
    const DType dtype = latent.stored_type(), cache_dtype = checked_cache_type(cache, latent);
    k_pe.expect_type_of(latent);
    expect_rows_of(latent, mla::kLatentDim);
    expect_rows_of(k_pe, mla::kRopeDim);
    expect_leading_axes_of(k_pe, 1, latent, 1);
    expect_leading_axes_of(slots, 0, latent, 1);
    paged.check();
    for (const Tensor* source : {&latent, &k_pe}) {
      expect_apart(call, cache, *source);
      expect_apart(call, pe_holder, *source);
    }
    const HeadScale scale = checked_scale(call, paged.scale, "kv_scale", latent, 1);
    const cache::Params params{
        .shape = {count_rows(latent, 1), 1, mla::kLatentDim, mla::kRopeDim, dtype, cache_dtype,
                  dtype == cache_dtype && scale.is_one(), alignment_of({&latent, &k_pe, &cache, &pe_holder})},
        .page_size = cache.size(1),
        .slot_count = cache.size(0) * cache.size(1),
        .k_cache = {cache.data(), cache.stride(0), cache.stride(1)},
        .v_cache = {paged.pe_data(), pe_holder.stride(0), pe_holder.stride(1)},
        .slots = index_rows_of(slots),
        .k = {rows_of(latent, 1)},
        .v = {rows_of(k_pe, 1)},
        .k_scale = scale,
        .v_scale = scale,
    };
    if (call.checks_values()) check_slots(call, slots, params);
    call.launch(params);
  }

 private:
  static void expect_rows_of(const Tensor& tensor, int64_t width) {
    require(tensor.ndim() >= 1 && tensor.size(-1) == width, tensor.name(), " has shape ", tensor.shape(),
            ", expected [..., ", width, "]");
    tensor.expect_dense_rows();
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(append_mla, kernrt::ffi::AppendMla);
