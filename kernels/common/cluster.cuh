// Clusters of CTAs, on sm_90 and later. On earlier GPUs a cluster is one CTA.
#pragma once

namespace kernrt {

// A barrier for every thread of the cluster, which also orders their accesses to shared memory.
__device__ __forceinline__ void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
#else
  __syncthreads();
#endif
}

// The same place in the shared memory of another CTA, which must not exit while it may be accessed.
template <class T>
__device__ __forceinline__ T* in_cta(T* shared, [[maybe_unused]] int rank) {
#if __CUDA_ARCH__ >= 900
  return static_cast<T*>(__cluster_map_shared_rank(shared, rank));
#else
  return shared;
#endif
}

}  // namespace kernrt
