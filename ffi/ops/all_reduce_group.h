// How the ranks of an all-reduce find each other.
#pragma once

#include <functional>

#include "ffi/runtime/call.h"
#include "kernels/all_reduce/board.h"

namespace kernrt::ffi {

struct AllReduceConfig {
  static constexpr const char* kName = "all_reduce_config";
  int64_t rank = 0, world_size = 0, gpu = -1;
  double timeout = 120;

  void declare(Declaration& record) const;
};

// One rank's end.
struct Group {
  DLDevice device;
  int64_t process_id;
  std::unique_ptr<all_reduce::Board> board;

  // Throws if the ranks are known to be out of step.
  void check() const;
};

// (own, all, bytes of one rank), and whether it succeeded.
using AllGather = std::function<bool(const void*, void*, size_t)>;

// What fails on one rank, once it knows its place, fails on all, so none is left waiting.
Group join_group(const AllReduceConfig& config, const AllGather& all_gather);

}  // namespace kernrt::ffi
