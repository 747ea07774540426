// The one Hopper kernel of dense, batched and grouped products in 16, 8 and 4 bits.
//
// One to three consumer warpgroups multiply (hopper_mainloop.cuh) and store (hopper_epilogue.cuh). The warp
// after them loads (hopper_loader.cuh), and three more may gather scales (hopper_scales.cuh). Tiles, stages
// and scales each pass through a ring of barriers. docs/gemm-kernels.md derives the design.
#pragma once

#include "kernels/gemm/hopper.cuh"
#include "kernels/gemm/hopper_dumper.cuh"
#include "kernels/gemm/hopper_gate.cuh"
#include "kernels/gemm/hopper_loader.cuh"
#include "kernels/gemm/hopper_mainloop.cuh"
#include "kernels/gemm/hopper_scales.cuh"
#include "kernels/gemm/hopper_stager.cuh"

namespace kernrt::gemm {

template <class S>
__device__ __forceinline__ void consume(const Arguments& arguments, S& storage, const Role& role, int warp) {
  Mainloop<S> mainloop(arguments.config, storage, role, warp);
  Epilogue<S> epilogue{arguments, storage, role, warp};
  std::conditional_t<S::kKind.gated, GatedStager<S>, Stager<S>> stager(epilogue);
  if (warp == 0) prefetch_until_first_tile(arguments.config.prefetches, storage);
  typename S::Sums sums = {};
  wait_for_predecessor();
  stager.prepare();
  storage.for_each_tile([&](const Tile& tile) __attribute__((always_inline)) {
    if (uniform(tile.matrix) < 0) return S::kKind.gated ? void() : epilogue.fill(tile);
    epilogue.load_factors(tile);
    mainloop.run(sums, uniform(tile.tokens));
    if constexpr (S::kKind.gated) {
      stager.store(tile, sums);
    } else {
      arguments.config.staged_chunks ? stager.store(tile, sums) : Dumper<S>(epilogue).store(tile, sums);
    }
  });
  stager.drain();
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kCtasPerSm)
    multiply_sm90(const __grid_constant__ Arguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  auto& storage = *reinterpret_cast<S*>(shared);
  const HopperConfig& config = arguments.config;
  const int warp = warp_id();
  const Role role(config, rank_in_cluster());
  if (warp < S::kConsumerWarps) {
    if (warp < 4) storage.init(arguments, warp);
    S::wait_for_init(config);
    if constexpr (S::kTradesRegisters) cutlass::arch::warpgroup_reg_alloc<S::kConsumerRegisters>();
    consume(arguments, storage, role, warp);
  } else {
    if constexpr (S::kTradesRegisters) cutlass::arch::warpgroup_reg_dealloc<S::kProducerRegisters>();
    if (warp == S::kConsumerWarps) {
      Loader<S>(arguments, storage, role).run();
    } else if constexpr (S::kHasStepScales) {
      ScaleLoader<S>(arguments, storage, role, warp - S::kConsumerWarps - 1).run();
    } else {
      S::wait_for_init(config);
      wait_for_predecessor();
    }
  }
#endif
}

template <Kind kKind, TileClass kTile>
void launch_tile(const Arguments& arguments, const Stream& stream) {
  if constexpr (has_tile(kTile, kKind.method, kKind.coarse(), kKind.gated)) {
    using S = Storage<kKind, kTile>;
    const HopperConfig& config = arguments.config;
    launch<multiply_sm90<S>>({.grid = config.clusters * config.cluster(),
                              .block = S::kThreads,
                              .shared_bytes = config.shared_bytes(),
                              .cluster = config.cluster(),
                              .most_shared_bytes = kMostSharedBytes},
                             stream, arguments);
  }
}

// Launches the kernel of whichever of these kinds the arguments are.
template <Kind... kKinds>
void launch_among(const Arguments& arguments, const Stream& stream) {
  auto launch_kind = [&]<Kind kKind>() {
    using enum TileClass;
    switch (arguments.config.tile) {
      case kNarrow64: return launch_tile<kKind, kNarrow64>(arguments, stream);
      case kNarrow128: return launch_tile<kKind, kNarrow128>(arguments, stream);
      case kWide128: return launch_tile<kKind, kWide128>(arguments, stream);
      case kWide192: return launch_tile<kKind, kWide192>(arguments, stream);
      case kWide256: return launch_tile<kKind, kWide256>(arguments, stream);
    }
  };
  const Kind kind = kind_of(arguments);
  if (!((kind == kKinds && (launch_kind.template operator()<kKinds>(), true)) || ...))
    fail(ErrorKind::kRuntime, "no Hopper kernel was compiled for these types");
}

template <Element kElement>
void launch_16bit(const Arguments& arguments, const Stream& stream) {
  using enum Method;
  launch_among<Kind{kElement, kElement, kPlain, false, false}, Kind{kElement, kElement, kPlain, false, true},
               Kind{kElement, kElement, kPlain, true, false}, Kind{kElement, kElement, kPlain, true, true}>(
      arguments, stream);
}

}  // namespace kernrt::gemm
