// What ranks tell each other, on either device.
//
// Ranks meet in numbered exchanges. Each has written its data for one before it raises its flag, and reads
// the others' only after it has seen theirs. Data and flags alternate between two places: a rank that has
// seen every flag of exchange n + 1 knows that all have finished reading n, so it may write n + 2 over that.
#pragma once

#include <string>

#include "kernels/common/portable.h"

namespace kernrt::all_reduce {

inline constexpr int kMaxRanks = 8;

// An exchange's number, and a hash of the call's arguments.
KERNRT_HD uint64_t flag_of(uint32_t exchange, uint32_t signature) {
  return uint64_t{exchange} << 32 | signature;
}

KERNRT_HD uint32_t exchange_of(uint64_t flag) { return static_cast<uint32_t>(flag >> 32); }

// Why the ranks are out of step, for good. The rank that finds out tells all. 0 until then.
using Failure = uint32_t;

enum class Cause : uint32_t { kAbsent = 1, kDisagrees = 2 };

KERNRT_HD Failure failure_of(Cause cause, int culprit, int witness) {
  return static_cast<uint32_t>(cause) << 16 | culprit << 8 | witness;
}

inline std::string describe(Failure failure) {
  const std::string culprit = "rank " + std::to_string(failure >> 8 & 0xff),
                    witness = "rank " + std::to_string(failure & 0xff);
  return static_cast<Cause>(failure >> 16) == Cause::kAbsent
             ? culprit + " did not arrive within the timeout of " + witness
             : culprit + " made another call than " + witness + ": the op, the dtype or the shape differs";
}

}  // namespace kernrt::all_reduce
