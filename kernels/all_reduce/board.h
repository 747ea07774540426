// A rank's board: the memory that it shares with the others, and its view of theirs.
#pragma once

#include <array>
#include <memory>
#include <span>

#include "kernels/all_reduce/protocol.h"

namespace kernrt::all_reduce {

// How another rank finds a board. It is sent as bytes.
struct Address {
  int64_t process_id;
  uint64_t process_token;  // tells apart processes of different containers
  uint64_t token;          // of the board
  int64_t descriptor;
  int64_t sm_count;
  std::array<char, 16> gpu_uuid;
  std::array<char, 64> ipc_handle;
};

class Board {
 public:
  virtual ~Board() = default;

  // Fills in the fields from `descriptor` on.
  virtual void describe(Address& address) const = 0;
  // Every rank's, in order. Throws if one cannot be reached.
  virtual void connect(std::span<const Address> addresses) = 0;
  // It never waits.
  virtual Failure failure() const = 0;
};

struct Membership {
  int rank, ranks;
  int64_t timeout_ns;
  uint64_t token;
};

std::unique_ptr<Board> make_cpu_board(const Membership& membership);
std::unique_ptr<Board> make_gpu_board(const Membership& membership, int gpu);

}  // namespace kernrt::all_reduce
