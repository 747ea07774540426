// Each lane takes a range of x, in packs of 16 bytes with every row padded to whole ones, and works through
// it a slot at a time. It pushes to the other ranks, since a store needs no round trip and x may be any
// memory.
//
//   one shot   all of a piece to every rank; exchange; sum
//   two shots  a share of it to each rank; exchange; sum one's own share, to every rank; exchange; copy
#include <cub/block/block_reduce.cuh>

#include "kernels/all_reduce/lane.cuh"
#include "kernels/common/pack.cuh"

namespace kernrt::all_reduce {
namespace {

struct Arguments {
  Params params;
  Peers peers;
  Config config;
  Divisor row_packs;
  uint32_t signature;
};

template <class T>
class Reducer {
 public:
  __device__ explicit Reducer(const Arguments& arguments)
      : arguments_(arguments), peers_(arguments.peers), lane_(arguments.peers, arguments.signature) {}

  __device__ void run(int32_t begin, int32_t end) {
    const bool two_shots = arguments_.config.two_shots;
    const int32_t piece = two_shots ? peers_.ranks * kSlotPacks : kSlotPacks;
    bool is_summed = true;
    for (int32_t first = begin; is_summed && first < end; first += piece) {
      const int32_t count = lesser(piece, end - first);
      is_summed = two_shots ? sum_in_shares(first, count) : sum_whole(first, count);
    }
    lane_.end();
    for (int32_t at = begin + threadIdx.x; !is_summed && at < end; at += kThreads)
      store(at, Pack<T>::of([](int) { return NAN; }));
  }

 private:
  static constexpr int kSize = kFullPack<T>;

  __device__ bool sum_whole(int32_t first, int32_t count) {
    for (int32_t at = threadIdx.x; at < count; at += kThreads) send_to_all(at, load(first + at));
    if (!lane_.exchange()) return false;
    for (int32_t at = threadIdx.x; at < count; at += kThreads) store(first + at, sum_at(at));
    return true;
  }

  __device__ bool sum_in_shares(int32_t first, int32_t count) {
    const int32_t share = ceil_div(count, peers_.ranks);
    // All loads come before the stores, so that they are in flight together.
    auto move_shares = [&](auto from, auto to) {
      for (int32_t at = threadIdx.x; at < share; at += kThreads) {
        Pack<T> packs[kMaxRanks];
        for_each_peer([&](int turn, int peer) {
          if (peer * share + at < count) packs[turn] = from(peer, at);
        });
        for_each_peer([&](int turn, int peer) {
          if (peer * share + at < count) to(peer, at, packs[turn]);
        });
      }
    };
    move_shares([&](int peer, int32_t at) { return load(first + peer * share + at); },
                [&](int peer, int32_t at, const Pack<T>& pack) { send(peer, at, pack); });
    if (!lane_.exchange()) return false;
    for (int32_t at = threadIdx.x; at < lesser(share, count - peers_.rank * share); at += kThreads)
      send_to_all(at, sum_at(at));
    if (!lane_.exchange()) return false;
    move_shares([&](int peer, int32_t at) { return receive(peer, at); },
                [&](int peer, int32_t at, const Pack<T>& pack) { store(first + peer * share + at, pack); });
    return true;
  }

  // Each rank begins with another, so that they do not all write to one at once.
  template <class Body>
  __device__ __forceinline__ void for_each_peer(Body body) const {
#pragma unroll
    for (int turn = 0; turn < kMaxRanks; ++turn) {
      const int peer = peers_.rank + 1 + turn;
      if (turn < peers_.ranks) body(turn, peer < peers_.ranks ? peer : peer - peers_.ranks);
    }
  }

  __device__ void send(int to, int32_t at, const Pack<T>& pack) const {
    pack.store(reinterpret_cast<T*>(lane_.outgoing(to) + at));
  }

  __device__ void send_to_all(int32_t at, const Pack<T>& pack) const {
    for_each_peer([&](int, int peer) { send(peer, at, pack); });
  }

  __device__ Pack<T> receive(int from, int32_t at) const {
    const uint4 words = __ldcg(lane_.incoming(from) + at);
    return {words.x, words.y, words.z, words.w};
  }

  __device__ __forceinline__ Pack<T> sum_at(int32_t at) const {
    Pack<T> packs[kMaxRanks];
#pragma unroll
    for (int from = 0; from < kMaxRanks; ++from) {
      if (from < peers_.ranks) packs[from] = receive(from, at);
    }
    return Pack<T>::of([&](int element) {
      float sum = packs[0][element];
#pragma unroll
      for (int from = 1; from < kMaxRanks; ++from) {
        if (from < peers_.ranks) sum += packs[from][element];
      }
      return sum;
    });
  }

  __device__ __forceinline__ Pack<T> load(int32_t pack) const {
    const Params& params = arguments_.params;
    const int64_t column = int64_t{arguments_.row_packs.remainder(pack)} * kSize;
    return Pack<T>::load_up_to(params.x.at<T>(arguments_.row_packs.quotient(pack)) + column,
                               params.shape.width - column, params.shape.aligned);
  }

  __device__ __forceinline__ void store(int32_t pack, const Pack<T>& values) const {
    const Params& params = arguments_.params;
    const int64_t column = int64_t{arguments_.row_packs.remainder(pack)} * kSize;
    values.store_up_to(params.out.at<T>(arguments_.row_packs.quotient(pack)) + column,
                       params.shape.width - column, params.shape.aligned);
  }

  const Arguments& arguments_;
  const Peers& peers_;
  Lane lane_;
};

// add_rmsnorm on a row of the sum, by a whole CTA. Both kernels share it, so that a row's bits do not depend
// on the number of rows.
template <class T>
__device__ void normalise(const Params& params, int32_t row) {
  using Reduce = cub::BlockReduce<float, kThreads>;
  __shared__ Reduce::TempStorage storage;
  __shared__ float row_scale;
  constexpr int kSize = kFullPack<T>;
  const norm::RmsInput& norm = params.norm;
  const int64_t width = params.shape.width;
  const bool aligned = params.shape.aligned;
  T *x = params.out.at<T>(row), *residual = norm.residual.at<T>(row);
  auto load = [&](const T* array, int64_t column) {
    return Pack<T>::load_up_to(array + column, width - column, aligned);
  };

  float squares = 0.f;
  for (int64_t column = threadIdx.x * kSize; column < width; column += kThreads * kSize) {
    const Pack<T> sums = load(x, column), residuals = load(residual, column);
#pragma unroll
    for (int at = 0; at < kSize; ++at)
      squares = fmaf(sums[at] + residuals[at], sums[at] + residuals[at], squares);
  }
  squares = Reduce(storage).Sum(squares);
  if (threadIdx.x == 0) row_scale = rsqrtf(fmaf(squares, norm.inverse_width, norm.eps));
  __syncthreads();
  const float scale = row_scale;
  for (int64_t column = threadIdx.x * kSize; column < width; column += kThreads * kSize) {
    const Pack<T> sums = load(x, column), residuals = load(residual, column),
                  weights = load(static_cast<const T*>(norm.weight), column);
    auto total = [&](int at) { return sums[at] + residuals[at]; };
    Pack<T>::of(total).store_up_to(residual + column, width - column, aligned);
    Pack<T>::of([&](int at) {
      return total(at) * scale * (weights[at] + norm.weight_offset);
    }).store_up_to(x + column, width - column, aligned);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) sum_ranks(const __grid_constant__ Arguments arguments) {
  const Config& config = arguments.config;
  // A successor that starts early could take the SMs of a rank that this one waits for.
  arguments.peers.shares_gpu ? wait_and_hold_successor() : wait_for_predecessor();
  const int32_t begin = blockIdx.x * config.lane_packs, end = lesser(begin + config.lane_packs, config.packs);
  Reducer<T>(arguments).run(begin, end);
  if (!config.fuses_norm) return;
  for (int32_t row = arguments.row_packs.quotient(begin); row < arguments.row_packs.quotient(end); ++row) {
    __syncthreads();
    normalise<T>(arguments.params, row);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) normalise_rows(const __grid_constant__ Params params) {
  wait_for_predecessor();
  normalise<T>(params, blockIdx.x);
}

}  // namespace

void load_kernels() {
  for (DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    dispatch_float(dtype, [&]<class T>() {
      cudaFuncAttributes attributes;
      check_cuda(cudaFuncGetAttributes(&attributes, sum_ranks<T>), "loading a kernel");
      check_cuda(cudaFuncGetAttributes(&attributes, normalise_rows<T>), "loading a kernel");
    });
  }
}

void run_cuda(const Params& params, const Stream& stream) {
  const auto& board = static_cast<const GpuBoard&>(*params.board);
  const Config config = choose(params, board.peers().ranks, board.lanes());
  const Arguments arguments{params, board.peers(), config, Divisor(config.row_packs), params.signature()};
  dispatch_float(params.shape.dtype, [&]<class T>() {
    launch<sum_ranks<T>>({.grid = dim3(config.lanes), .block = kThreads}, stream, arguments);
    if (params.normalises() && !config.fuses_norm)
      launch<normalise_rows<T>>({.grid = dim3(params.shape.rows), .block = kThreads}, stream, params);
  });
  if (params.waits)
    check_cuda(cudaStreamSynchronize(static_cast<cudaStream_t>(stream.handle)), "waiting for the stream");
}

}  // namespace kernrt::all_reduce
