// Hopper's asynchronous machinery, through CuTe: barriers in shared memory, tensor copies and WGMMA.
// Only code that is compiled for sm_90a may call these.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

// The less usual widths are a quarter of the time that a user's variant takes to compile.
#ifndef KERNRT_USUAL_WIDTHS_ONLY
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#endif

#include "kernels/common/dtype.h"
#include "kernels/common/launch.cuh"

namespace kernrt::hopper {

inline constexpr int kWarpgroupSize = 4 * kWarpSize;

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// Holds a barrier's present phase open until this thread's cp.async copies so far have landed.
__device__ __forceinline__ void hold_for_copies(Barrier& barrier) {
  cutlass::arch::cpasync_barrier_arrive(reinterpret_cast<uint64_t*>(&barrier));
}

// Between ordinary or cp.async writes to shared memory and WGMMA's reads of it.
__device__ __forceinline__ void fence_for_wgmma() { cutlass::arch::fence_view_async_shared(); }

// An array of barriers in some CTA of the cluster, for a lane that arrives there. A whole warp makes it.
class RemoteBarriers {
 public:
  __device__ RemoteBarriers(Barrier* barriers, uint32_t rank, bool arrives) {
    uint32_t address = 0;
    if (arrives)
      asm("mapa.shared::cluster.u32 %0, %1, %2;"
          : "=r"(address)
          : "r"(cute::cast_smem_ptr_to_uint(barriers)), "r"(rank));
    address_ = opaque(address);
  }

  __device__ void arrive(uint32_t index) const {
    if (address_ != 0)
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_ + 8 * index) : "memory");
  }

 private:
  uint32_t address_;
};

// One side's place in a ring: a count of uses if the stages are a power of two, and else the stage, with the
// parity of the lap in the top bit.
template <int kStages>
class Turn {
 public:
  __device__ uint32_t stage() const { return kCounts ? bits_ % kStages : bits_ & ~kLap; }
  __device__ uint32_t parity() const { return kCounts ? bits_ / kStages % 2 : bits_ >> 31; }

  __device__ Turn next() const {
    return Turn(bits_ + (!kCounts && stage() == kStages - 1 ? kLap - (kStages - 1) : 1));
  }

  Turn() = default;

  __device__ static Turn after(uint32_t uses) {
    return Turn(kCounts ? uses : uses % kStages | uses / kStages << 31);
  }

 private:
  static constexpr bool kCounts = (kStages & (kStages - 1)) == 0;
  static constexpr uint32_t kLap = 1u << 31;

  __device__ explicit Turn(uint32_t bits) : bits_(bits) {}

  uint32_t bits_ = 0;
};

// Buffers that producer warps fill and consumer warps drain, in a ring.
template <int kStages>
struct Ring {
  Barrier filled[kStages], drained[kStages];

  __device__ void init(int producer_arrivals, int consumer_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      filled[stage].init(producer_arrivals);
      drained[stage].init(consumer_warps * kWarpSize);
    }
  }

  __device__ void wait_drained(Turn<kStages> turn) { drained[turn.stage()].wait(turn.parity() ^ 1); }
  __device__ void wait_filled(Turn<kStages> turn) { filled[turn.stage()].wait(turn.parity()); }
  __device__ bool is_filled(Turn<kStages> turn) { return filled[turn.stage()].test_wait(turn.parity()); }

  // Each of these is called by a whole warp.
  __device__ void mark_filled(Turn<kStages> turn) { arrive_once(filled[turn.stage()], 1); }
  __device__ void mark_drained(Turn<kStages> turn) { arrive_once(drained[turn.stage()], kWarpSize); }
  // For a stage that the lanes have written or read themselves: racecheck lets no lane arrive for another.
  __device__ void mark_filled_by_lanes(Turn<kStages> turn) { filled[turn.stage()].arrive(); }
  __device__ void mark_drained_by_lanes(Turn<kStages> turn) { drained[turn.stage()].arrive(); }

 private:
  __device__ static void arrive_once(Barrier& barrier, uint32_t count) {
    __syncwarp();
    if (!cute::elect_one_sync()) return;
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(cute::cast_smem_ptr_to_uint(&barrier)),
                 "r"(count)
                 : "memory");
  }
};

// In elements. The first axis must be dense.
struct MapAxis {
  int64_t size, stride, box;
};

struct MapFormat {
  int element_bytes = 2;           // or 1
  int swizzle_bytes = 128;         // or 64, or 32
  bool fetches_256_bytes = false;  // into L2, for each miss
};

// False for sizes or strides that a map cannot hold.
template <int kAxes>
bool encode_map(CUtensorMap& map, const void* data, const MapAxis (&axes)[kAxes],
                const MapFormat& format = {}) {
  static const auto encode_tiled = [] {
    void* function = nullptr;
    check_cuda(
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "finding the driver's functions");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  cuuint64_t sizes[kAxes], strides[kAxes];
  cuuint32_t box[kAxes], steps[kAxes];
  for (int at = 0; at < kAxes; ++at) {
    const MapAxis& axis = axes[at];
    if (axis.size < 1 || axis.size > INT32_MAX || (axis.size > 1 && axis.stride <= 0)) return false;
    sizes[at] = axis.size;
    strides[at] = axis.size > 1 ? format.element_bytes * axis.stride : 128;
    box[at] = static_cast<cuuint32_t>(axis.box);
    steps[at] = 1;
  }
  return encode_tiled != nullptr &&
         encode_tiled(
             &map, format.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8,
             kAxes, const_cast<void*>(data), sizes, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             format.swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
             : format.swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                          : CU_TENSOR_MAP_SWIZZLE_32B,
             format.fetches_256_bytes ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                      : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

__device__ __forceinline__ uint64_t cache_hint(bool read_once) {
  using Hint = cute::TMA::CacheHintSm90;
  return static_cast<uint64_t>(read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
}

// Starts the copy of one box of `bytes`, and holds the barrier open until it has landed.
__device__ __forceinline__ void copy_box(void* target, const CUtensorMap& map, const int32_t (&at)[5],
                                         uint32_t bytes, Barrier& barrier, bool read_once = false) {
  barrier.expect_transaction(bytes);
  cute::SM90_TMA_LOAD_5D::copy(&map, reinterpret_cast<uint64_t*>(&barrier), cache_hint(read_once), target,
                               at[0], at[1], at[2], at[3], at[4]);
}

// In a map of three axes.
struct BoxPlace {
  int32_t within_line, line, matrix;
};

// Starts the copy of one box, whose bytes the barrier must be told to expect. A multicast gives it to each of
// `ctas`, a mask of ranks, at that address and on that barrier.
template <bool kMulticasts>
__device__ __forceinline__ void load_box(uint32_t target, const CUtensorMap& map, BoxPlace at,
                                         Barrier& barrier, uint16_t ctas, uint64_t hint) {
  auto* word = reinterpret_cast<uint64_t*>(&barrier);
  void* shared = __cvta_shared_to_generic(target);
  if constexpr (kMulticasts) {
    cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, word, ctas, hint, shared, at.within_line, at.line,
                                           at.matrix);
  } else {
    cute::SM90_TMA_LOAD_3D::copy(&map, word, hint, shared, at.within_line, at.line, at.matrix);
  }
}

__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, BoxPlace at) {
  cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, at.within_line, at.line, at.matrix);
}

// Whole, aligned packs of 16 bytes.
__device__ __forceinline__ void prefetch_bytes(const void* data, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(bytes));
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, BoxPlace at, uint32_t source) {
  cute::SM90_TMA_STORE_3D::copy(&map, __cvta_shared_to_generic(source), at.within_line, at.line, at.matrix);
}

// An operand in shared memory, made of swizzled blocks of 8 rows by 128 bytes.
class SharedMatrix {
 public:
  // The next 8 rows lie `group_bytes` on, and the next 128 bytes of a row `line_bytes` on.
  __device__ SharedMatrix(uint32_t address, uint32_t group_bytes, uint32_t line_bytes) {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.layout_type_ = static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
    descriptor.bitfield.stride_byte_offset_ = group_bytes / 16;
    descriptor.bitfield.leading_byte_offset_ = line_bytes / 16;

    low_ = descriptor.reg32_[0] + address / 16 % (1 << 14);

    high_ = descriptor.reg32_[1];
  }

  // For an array of matrices of `bytes` each.
  __device__ SharedMatrix following(uint32_t count, uint32_t bytes) const {
    SharedMatrix matrix = *this;
    matrix.low_ += count * (bytes / 16);
    return matrix;
  }

  __device__ uint64_t at(uint32_t offset) const { return uint64_t{high_} << 32 | (low_ + offset / 16); }

 private:
  uint32_t low_, high_;
};

using Major = cute::SM90::GMMA::Major;

// CuTe's atoms for 64 x kColumns x 16, with A from shared memory (SS) or from registers (RS).
template <class T, int kColumns, Major kMajorOfB>
struct Atoms;

#define KERNRT_WGMMA_ATOMS(T, types, columns)                                                \
  template <Major kMajorOfB>                                                                 \
  struct Atoms<T, columns, kMajorOfB> {                                                      \
    using SS = cute::SM90::GMMA::MMA_64x##columns##x16_F32##types##_SS<Major::K, kMajorOfB>; \
    using RS = cute::SM90::GMMA::MMA_64x##columns##x16_F32##types##_RS<Major::K, kMajorOfB>; \
  };
#define KERNRT_WGMMA_WIDTH(columns) \
  KERNRT_WGMMA_ATOMS(Half, F16F16, columns) KERNRT_WGMMA_ATOMS(BFloat16, BF16BF16, columns)
KERNRT_WGMMA_WIDTH(32)
KERNRT_WGMMA_WIDTH(64)
KERNRT_WGMMA_WIDTH(96)
KERNRT_WGMMA_WIDTH(128)
KERNRT_WGMMA_WIDTH(192)
KERNRT_WGMMA_WIDTH(256)

// FP8 goes 32 deep, and takes B only with that axis dense.
template <>
struct Atoms<E4M3, 128, Major::K> {
  using SS = cute::SM90::GMMA::MMA_64x128x32_F32E4M3E4M3_SS_TN<>;
};

#ifndef KERNRT_USUAL_WIDTHS_ONLY
KERNRT_WGMMA_WIDTH(80)
template <>
struct Atoms<E4M3, 72, Major::K> {
  using RS = cute::SM90::GMMA::MMA_64x72x32_F32E4M3E4M3_RS_TN<>;
};
template <>
struct Atoms<E4M3, 136, Major::K> {
  using RS = cute::SM90::GMMA::MMA_64x136x32_F32E4M3E4M3_RS_TN<>;
};
#endif
#undef KERNRT_WGMMA_WIDTH
#undef KERNRT_WGMMA_ATOMS

// Starts sum = a * b, or sum += a * b. `a` is a descriptor or four registers. Each warp's 16 rows lie as in
// tensor_core.cuh.
template <class T, Major kMajorOfB, int kGroups, class A>
__device__ __forceinline__ void start_product(float (&sum)[kGroups][4], const A& a, uint64_t b, bool adds) {
  using Atom = Atoms<T, 8 * kGroups, kMajorOfB>;
  const auto scale = adds ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero;
  [&]<int... kAt>(std::integer_sequence<int, kAt...>) {
    if constexpr (std::is_array_v<A>) {
      Atom::RS::fma(a[0], a[1], a[2], a[3], b, sum[kAt / 4][kAt % 4]..., scale);
    } else {
      Atom::SS::fma(a, b, sum[kAt / 4][kAt % 4]..., scale);
    }
  }(std::make_integer_sequence<int, 4 * kGroups>{});
}

// Keeps the compiler from moving uses of a WGMMA's registers across the waits, which it cannot see through.
template <class Register, int kGroups>
__device__ __forceinline__ void pin(Register (&registers)[kGroups][4]) {
#pragma unroll
  for (int at = 0; at < 4 * kGroups; ++at) cute::warpgroup_fence_operand(registers[at / 4][at % 4]);
}

}  // namespace kernrt::hopper
