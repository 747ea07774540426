// A board in memory that has no name, so the system frees it when its last process has gone, however it went.
#pragma once

#include <atomic>
#include <vector>

#include "kernels/all_reduce/board.h"

namespace kernrt::all_reduce {

class CpuBoard final : public Board {
 public:
  static constexpr int64_t kSlotBytes = 1 << 20;

  explicit CpuBoard(const Membership& membership);
  ~CpuBoard() override;

  void describe(Address& address) const override;
  void connect(std::span<const Address> addresses) override;
  Failure failure() const override { return pages_[membership_.rank]->failure; }

  int rank() const { return membership_.rank; }
  int ranks() const { return membership_.ranks; }

  // Where this rank writes for the next exchange, and what a rank wrote for the last.
  void* outgoing() const { return pages_[rank()]->slots[(exchange_ + 1) % 2]; }
  const void* incoming(int from) const { return pages_[from]->slots[exchange_ % 2]; }
  // False after a failure.
  bool exchange(uint32_t signature);

  std::atomic_flag is_in_use;

 private:
  struct Page {
    uint64_t token;
    std::atomic<Failure> failure;
    alignas(64) std::atomic<uint64_t> flags[2];
    alignas(64) char slots[2][kSlotBytes];
  };
  struct Unmap {
    void operator()(Page* page) const;
  };
  using Mapping = std::unique_ptr<Page, Unmap>;

  static Mapping map(int descriptor);
  bool wait_for(int peer, uint32_t signature);
  void fail_all(Cause cause, int culprit);

  Membership membership_;
  int descriptor_;
  std::vector<Mapping> pages_;
  uint32_t exchange_ = 0;
};

}  // namespace kernrt::all_reduce
