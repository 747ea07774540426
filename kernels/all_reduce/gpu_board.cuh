// A board in a GPU's memory. Ranks write to each other's, and read only their own.
#pragma once

#include <vector>

#include "kernels/all_reduce/config.h"
#include "kernels/common/launch.cuh"

namespace kernrt::all_reduce {

// The slots follow it, as [lane][turn][sender][kSlotPacks].
struct alignas(256) BoardHeader {
  struct alignas(128) LaneFlags {
    uint64_t by_turn[2][kMaxRanks];
  };

  LaneFlags flags[kMaxLanes];
  uint32_t exchanges[kMaxLanes];  // here, so that a graph's replays count too
  Failure failure;
};

// What a kernel knows of the ranks.
struct Peers {
  BoardHeader* boards[kMaxRanks];
  Failure* report;  // in the host's memory
  int64_t timeout_ns;
  int rank, ranks;
  bool shares_gpu;
};

class GpuBoard final : public Board {
 public:
  GpuBoard(const Membership& membership, int gpu);
  ~GpuBoard() override;

  void describe(Address& address) const override;
  void connect(std::span<const Address> addresses) override;
  Failure failure() const override { return *static_cast<const volatile Failure*>(report_.get()); }

  const Peers& peers() const { return peers_; }
  int32_t lanes() const { return lanes_; }

 private:
  std::shared_ptr<void> reach(int peer, const Address& address, const Address& own) const;

  int gpu_;
  Peers peers_;
  int32_t lanes_ = 0;
  std::shared_ptr<void> report_;
  std::vector<std::shared_ptr<void>> boards_;
};

// Loading a kernel at its first launch can wait for those that run, and they may be waiting for this one.
void load_kernels();

}  // namespace kernrt::all_reduce
