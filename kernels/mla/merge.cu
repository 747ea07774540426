// The last launch of a run: merges partial results, and fills the rows that no item writes.
//
// A tile in n pieces has about n merge jobs, each with an equal share of its vectors of eight columns. Every
// thread has about ten loads in flight: of several vectors if n is small, and of a part of one's pieces if it
// is large. The order of the sum depends on n alone.
#include "kernels/common/async_copy.cuh"
#include "kernels/mla/endings.cuh"

namespace kernrt::mla {
namespace {

using attention::MergeJob;

constexpr int kThreads = 128;
constexpr int kRowVectors = kLatentDim / 8;
constexpr int kMostSlots = 10;  // for a thread at once

// Eight columns of a row over some of its pieces.
struct VectorState {
  float sums[8] = {};
  float peak = -INFINITY, mass = 0.f;

  // Of this lane's pieces, and those of the lanes that are a multiple of `stride` away.
  template <class T, int kSlots>
  __device__ __forceinline__ static VectorState merged(const uint4 (&pieces)[kSlots],
                                                       const float (&lse)[kSlots], int stride) {
    VectorState state;
#pragma unroll
    for (const float own : lse) state.peak = fmaxf(state.peak, own);
#pragma unroll 1
    for (int distance = stride; distance < kWarpSize; distance *= 2)
      state.peak = fmaxf(state.peak, __shfl_xor_sync(kAllLanes, state.peak, distance));
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const float weight = approximate_exp2(lse[slot] - attention::exponent_base(state.peak));
      const uint32_t words[4] = {pieces[slot].x, pieces[slot].y, pieces[slot].z, pieces[slot].w};
      state.mass += weight;
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const float2 pair = unpack_pair<T>(words[at]);
        state.sums[2 * at] += weight * pair.x, state.sums[2 * at + 1] += weight * pair.y;
      }
    }
#pragma unroll 1
    for (int distance = stride; distance < kWarpSize; distance *= 2) {
#pragma unroll
      for (float& sum : state.sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
      state.mass += __shfl_xor_sync(kAllLanes, state.mass, distance);
    }
    return state;
  }
};

template <class T>
__device__ __forceinline__ void store_vector(const Launch& launch, const MergeJob& job, uint32_t vector,
                                             const VectorState& state, float v_scale) {
  const auto place = launch.query_of(job.q_begin, 0, job.row_begin + vector / kRowVectors);
  const attention::RowEnd end = attention::row_end(state.peak, state.mass);
  auto pair = [&, factor = end.factor * v_scale](int at) {
    return pack_pair<T>(state.sums[2 * at] * factor, state.sums[2 * at + 1] * factor);
  };
  reinterpret_cast<uint4*>(launch.out.at<T>(place.token, place.head))[vector % kRowVectors] = {
      pair(0), pair(1), pair(2), pair(3)};
  if (vector % kRowVectors == 0) attention::store_lse(launch, place, end.lse_log2);
}

// Of the number of lanes that divide a vector's pieces.
__device__ __forceinline__ int lane_bits_of(const MergeJob& job) {
  return 32 - __clz(clamped(job.slots - 1, 0, attention::kMaxCtas - 1) / kMostSlots);
}

// Merges the vectors from `begin` to `end`. Only with one vector at a time do lanes divide the pieces. All
// that can comes before the wait, since a warp's own instructions are what a merge takes its time for.
template <class T, int kVectors, int kSlots>
__device__ __forceinline__ void merge_vectors(const Launch& launch, const MergeJob& job, int begin, int end) {
  const attention::Partials& partials = launch.list.partials;
  const int lane_bits = kVectors == 1 ? lane_bits_of(job) : 0;
  const int across = kWarpSize >> lane_bits, first_slot = lane_id() >> (5 - lane_bits);
  const int slots = (job.slots - first_slot + (1 << lane_bits) - 1) >> lane_bits,
            slot_rows = partials.rows << lane_bits;
  const uint32_t first_row = (job.first_slot + first_slot) * partials.rows;
  const uint4* values = reinterpret_cast<const uint4*>(partials.values) + first_row * kRowVectors;
  const float* totals = partials.lse + first_row;
  int first = begin + threadIdx.x / kWarpSize * across;
  wait_for_predecessor();
  const float v_scale = launch.scoring.v_scale[0];
#pragma unroll 1
  for (; first < end; first += kVectors * kThreads >> lane_bits) {
    auto vector_at = [&](int at) -> uint32_t { return first + (lane_id() & (across - 1)) + at * kThreads; };
    uint4 pieces[kVectors][kSlots];
    float lse[kVectors][kSlots];
#pragma unroll
    for (int at = 0; at < kVectors; ++at) {
      const uint4* piece = values + vector_at(at);
      const float* total = totals + vector_at(at) / kRowVectors;
      const int count = vector_at(at) < end ? slots : 0;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot, piece += slot_rows * kRowVectors, total += slot_rows) {
        pieces[at][slot] = slot < count ? *piece : uint4{};
        lse[at][slot] = slot < count ? *total : -INFINITY;
      }
    }
#pragma unroll
    for (int at = 0; at < kVectors; ++at) {
      const VectorState state = VectorState::merged<T>(pieces[at], lse[at], across);
      if (vector_at(at) < end && first_slot == 0) store_vector<T>(launch, job, vector_at(at), state, v_scale);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    merge_latent(const __grid_constant__ Launch launch, int job_ctas) {
  // The schedule may be read before the wait, since the mainloop lets its successor start only after its own.
  const int index = blockIdx.x / job_ctas;
  const attention::Header header = load_from_l2(launch.schedule.header);
  MergeJob job = load_from_l2(launch.list.merges + index);
  const bool is_planned = header.fingerprint == launch.schedule.fingerprint;
  if (!is_planned || (launch.list.is_long && index >= header.long_merges)) job = {};
  const int rows = lesser(job.rows, (launch.tokens - job.q_begin) * launch.group.value() - job.row_begin);
  const int vectors = greater(rows, 0) * kRowVectors;
  const int share =
      round_up(ceil_div(vectors, greater(1, job.shares * job_ctas)), kThreads >> lane_bits_of(job));
  const int begin = (job.share * job_ctas + blockIdx.x % job_ctas) * share,
            end = lesser(begin + share, vectors);
  const bool has_job = begin < end,
             fills = !is_planned || header.tokens < launch.tokens || header.refused > 0;
  let_successor_start();
  // No SM has room for this CTA beside a mainloop's, so it leaves if it can. One is enough to keep the order.
  if (!has_job && !fills && blockIdx.x > 0) return;
  if (has_job && job.slots <= 2) {
    merge_vectors<T, 4, 2>(launch, job, begin, end);
  } else if (has_job && job.slots <= kMostSlots / 2) {
    merge_vectors<T, 2, kMostSlots / 2>(launch, job, begin, end);
  } else if (has_job) {
    merge_vectors<T, 1, kMostSlots>(launch, job, begin, end);
  } else {
    wait_for_predecessor();
  }
  if (fills) attention::fill_unscheduled_rows<T>(launch, header, blockIdx.x, gridDim.x);
}

}  // namespace

void launch_merge(const Launch& launch, const Stream& stream) {
  static_assert(kMostSlots * kWarpSize >= attention::kMaxCtas,
                "a warp takes all of a vector's pieces at once");
  const int job_ctas =
      greater(clamped(ceil_div(launch.list.partials.rows, 4), 1, 8), ceil_div(launch.list.partials.rows, 8));
  dispatch_16bit(launch.shape.dtype, [&]<class T>() {
    kernrt::launch<merge_latent<T>>({.grid = launch.list.workers * job_ctas, .block = kThreads}, stream,
                                    launch, job_ctas);
  });
}

}  // namespace kernrt::mla
