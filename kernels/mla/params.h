// Multi-head latent attention is attention with one KV head, whose keys come in two parts and whose values
// are the first of them. It runs on attention's schedules.
#pragma once

#include "kernels/attention/params.h"

namespace kernrt::mla {

inline constexpr int32_t kLatentDim = 512, kRopeDim = 64, kKeyDim = kLatentDim + kRopeDim;
inline constexpr int32_t kMaxHeads = 128;

KERNRT_HD bool is_latent(const attention::Shape& shape) { return shape.head_dim == kKeyDim; }

// The shape has a head_dim of kKeyDim and a head_dim_v of kLatentDim. `q`, `k` and `v` are the latent parts,
// and the cache's scale is both k_scale and v_scale.
struct Params : attention::RunParams {
  attention::TokenArray q_pe;
  attention::KvArray k_pe;
};

// On the CPU, the caller has checked the lengths and the page table.
void run_cpu(const Params& params);
void run_cuda(const Params& params, const Stream& stream);

}  // namespace kernrt::mla
