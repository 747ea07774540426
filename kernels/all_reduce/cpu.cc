// Each rank copies a piece of x to its own board, and reads the others' from theirs.
#include <cstring>

#include "kernels/all_reduce/cpu_board.h"
#include "kernels/all_reduce/params.h"
#include "kernels/common/error.h"
#include "kernels/common/simd.h"

namespace kernrt::all_reduce {
namespace {

// Elements are numbered in C order.
template <class T>
class Reducer {
 public:
  Reducer(const Params& params, CpuBoard& board)
      : params_(params), board_(board), signature_(params.signature()) {}

  bool run() {
    constexpr int64_t kPiece = CpuBoard::kSlotBytes / sizeof(T), kExchangeBytes = 32 * 1024;
    const int64_t elements = params_.shape.rows * params_.shape.width;
    const bool two_shots = takes_two_shots(params_, board_.ranks(), kExchangeBytes);
    for (int64_t first = 0; first < elements; first += kPiece) {
      const int64_t count = lesser(kPiece, elements - first);
      for_each_run(params_.x, first, count, [&](const T* run, int64_t at, int64_t length) {
        std::memcpy(static_cast<T*>(board_.outgoing()) + at, run, length * sizeof(T));
      });
      if (!board_.exchange(signature_)) return false;
      if (two_shots) {
        if (!sum_in_shares(first, count)) return false;
      } else {
        for_each_run(params_.out, first, count,
                     [&](T* run, int64_t at, int64_t length) { sum(at, length, run); });
      }
    }
    return true;
  }

 private:
  // Calls `body(run, elements before it, length)` for each part of a range that lies in one row.
  template <class Body>
  void for_each_run(const Rows& rows, int64_t first, int64_t count, Body body) const {
    const int64_t width = params_.shape.width;
    for (int64_t at = 0, length; at < count; at += length) {
      const int64_t column = (first + at) % width;
      length = lesser(width - column, count - at);
      body(rows.at<T>(static_cast<int32_t>((first + at) / width)) + column, at, length);
    }
  }

  const T* incoming(int from) const { return static_cast<const T*>(board_.incoming(from)); }

  void sum(int64_t first, int64_t count, T* target) const {
    simd::vectorised([&] {
      simd::for_each_vector(count, [&](int64_t start, int lanes) {
        simd::Floats sums = simd::load(incoming(0) + first + start, lanes);
        for (int from = 1; from < board_.ranks(); ++from)
          sums += simd::load(incoming(from) + first + start, lanes);
        simd::store(target + start, sums, lanes);
      });
    });
  }

  bool sum_in_shares(int64_t first, int64_t count) {
    auto start_of = [&](int rank) { return count * rank / board_.ranks(); };
    auto size_of = [&](int rank) { return start_of(rank + 1) - start_of(rank); };
    sum(start_of(board_.rank()), size_of(board_.rank()), static_cast<T*>(board_.outgoing()));
    if (!board_.exchange(signature_)) return false;
    for (int from = 0; from < board_.ranks(); ++from) {
      for_each_run(params_.out, first + start_of(from), size_of(from),
                   [&](T* run, int64_t at, int64_t length) {
                     std::memcpy(run, incoming(from) + at, length * sizeof(T));
                   });
    }
    return true;
  }

  const Params& params_;
  CpuBoard& board_;
  const uint32_t signature_;
};

}  // namespace

void run_cpu(const Params& params) {
  auto& board = static_cast<CpuBoard&>(*params.board);
  if (board.is_in_use.test_and_set()) {
    fail(ErrorKind::kRuntime,
         "another call on this handle is under way, so the ranks cannot agree on their order. "
         "In JAX, order independent calls with `after`");
  }
  const bool is_summed =
      dispatch_float(params.shape.dtype, [&]<class T>() { return Reducer<T>(params, board).run(); });
  board.is_in_use.clear();
  if (is_summed && params.normalises()) norm::run_cpu(norm::RmsParams{params.shape, params.norm, params.out});
}

}  // namespace kernrt::all_reduce
