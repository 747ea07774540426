// Clusters of CTAs, on sm_90 and later. On earlier GPUs a cluster is one CTA.
#pragma once

namespace kernrt {

__device__ __forceinline__ int rank_in_cluster() {
#if __CUDA_ARCH__ >= 900
  return static_cast<int>(__clusterRelativeBlockRank());
#else
  return 0;
#endif
}

// In a grid along x.
__device__ __forceinline__ unsigned cluster_index() {
#if __CUDA_ARCH__ >= 900
  return __clusterIdx().x;
#else
  return blockIdx.x;
#endif
}

// A barrier for every thread of the cluster, once they have used what they read from each other.
__device__ __forceinline__ void sync_cluster_after_reads() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
#endif
}

// The same, and it shows each CTA's writes to its shared memory to the others. A full fence would also wait
// for global memory.
__device__ __forceinline__ void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#endif
  sync_cluster_after_reads();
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
