// out = the sum of all ranks' x, in fp32 and in the order of the ranks, rounded once.
#pragma once

#include "kernels/all_reduce/board.h"
#include "kernels/norm/params.h"

namespace kernrt::all_reduce {

struct Params {
  Board* board;
  RowShape shape;
  Rows x, out;
  // With a residual, add_rmsnorm follows on `out`.
  norm::RmsInput norm;
  int32_t forced_shots;  // 1 or 2 for tests; 0 leaves the choice to `choose`
  bool waits;            // for the GPU, so that the caller can report a failure

  KERNRT_HD bool normalises() const { return static_cast<bool>(norm.residual); }

  uint32_t signature() const {
    uint64_t hash = 0xcbf29ce484222325;
    for (int64_t field : {int64_t{shape.rows}, int64_t{shape.width}, static_cast<int64_t>(shape.dtype),
                          int64_t{normalises()}, int64_t{forced_shots}}) {
      hash = (hash ^ field) * 0x9e3779b97f4a7c15;
      hash ^= hash >> 32;
    }
    return static_cast<uint32_t>(hash);
  }
};

// In one shot each rank sums everything. In two, each sums a share and passes it on: one more exchange, for
// 2 / ranks of the traffic. The bits are the same.
inline bool takes_two_shots(const Params& params, int ranks, int64_t most_saved_bytes) {
  if (params.forced_shots > 0) return params.forced_shots == 2;
  const int64_t bytes = params.shape.rows * params.shape.width * size_of(params.shape.dtype);
  return bytes / ranks * (ranks - 1) * (ranks - 2) > most_saved_bytes;
}

// The arrays are not empty, and are on the board's device.
void run_cpu(const Params& params);
void run_cuda(const Params& params, const Stream& stream);

}  // namespace kernrt::all_reduce
