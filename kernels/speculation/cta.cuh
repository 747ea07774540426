// A CTA as the team that works on one request. Launch it with workspace_bytes() of shared memory.
#pragma once

#include "kernels/common/convert.cuh"
#include "kernels/common/launch.cuh"

namespace kernrt::speculation {

struct Cta {
  int32_t* workspace;

  __device__ __forceinline__ Cta() {
    extern __shared__ int32_t shared_words[];
    workspace = shared_words;
  }

  __device__ __forceinline__ bool leads() const { return threadIdx.x == 0; }

  template <class Body>
  __device__ __forceinline__ void for_each(int32_t count, const Body& body) const {
#pragma unroll 1
    for (int32_t item = threadIdx.x; item < count; item += blockDim.x) body(item);
  }

  __device__ __forceinline__ void sync() const { __syncthreads(); }
  __device__ __forceinline__ bool sync_and(bool own) const { return __syncthreads_and(own); }
  __device__ __forceinline__ void lower(int32_t* shared, int32_t value) const { atomicMin(shared, value); }
  __device__ __forceinline__ int32_t increment(int32_t* shared) const { return atomicAdd(shared, 1); }

  // From 0 to 1, with 0 for NaN.
  template <class T>
  __device__ __forceinline__ static float probability(T stored) {
    return __saturatef(to_float(stored));
  }
};

}  // namespace kernrt::speculation
