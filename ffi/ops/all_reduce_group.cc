#include "ffi/ops/all_reduce_group.h"

#include <unistd.h>

#include <cstring>
#include <fstream>
#include <random>

namespace kernrt::ffi {
namespace {

using namespace all_reduce;

template <size_t kSize>
struct Text {
  char chars[kSize] = {};

  void set(std::string_view text) { text.copy(chars, kSize - 1); }
  std::string_view view() const { return {chars, strnlen(chars, kSize)}; }
};

struct Outcome {
  int64_t kind = -1;  // an ErrorKind
  Text<400> message;
};

// What each rank tells the others first.
struct Card {
  Text<32> version;  // what is shared has no stable layout
  Text<40> machine;
  int64_t rank, world_size, gpu;
  Address address;
  Outcome outcome;
};

uint64_t random_token() {
  std::random_device source;
  return uint64_t{source()} << 32 | source();
}

std::string machine_id() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

template <class Body>
Outcome attempt(Body body) {
  Outcome outcome;
  try {
    body();
  } catch (const std::exception& error) {
    const auto* own = dynamic_cast<const Error*>(&error);
    outcome.kind = static_cast<int64_t>(own ? own->kind : ErrorKind::kRuntime);
    outcome.message.set(error.what());
  }
  return outcome;
}

void expect_success(const Outcome& outcome, int rank) {
  if (outcome.kind < 0) return;
  fail(outcome.kind == static_cast<int64_t>(ErrorKind::kValue) ? ErrorKind::kValue : ErrorKind::kRuntime,
       "on rank ", rank, ", ", outcome.message.view());
}

template <class Message>
std::vector<Message> gathered(const AllGather& all_gather, const Message& own, int ranks) {
  std::vector<Message> all(ranks);
  if (!all_gather(&own, all.data(), sizeof own)) fail(ErrorKind::kRuntime, "all_gather failed");
  return all;
}

std::unique_ptr<Board> make_board(const AllReduceConfig& config, uint64_t token) {
  require(config.timeout >= 1e-3 && config.timeout <= 1e9, "timeout is ", config.timeout,
          ", expected 0.001 to 1e9 seconds");
  const Membership membership{static_cast<int>(config.rank), static_cast<int>(config.world_size),
                              static_cast<int64_t>(config.timeout * 1e9), token};
  if (config.gpu == -1) return make_cpu_board(membership);
  if constexpr (kBuiltWithCuda) {
    require(config.gpu >= 0 && config.gpu < gpu_count(), "the GPU's index is ", config.gpu,
            ", expected one of the ", gpu_count(), " that this process sees, or the CPU");
    return make_gpu_board(membership, static_cast<int>(config.gpu));
  }
  fail(ErrorKind::kRuntime, "the device is a GPU, and this build of kernrt has the CPU kernels only");
}

// Every rank has the same cards, and so comes to the same verdict.
void check_agreement(const std::vector<Card>& cards) {
  const Card& first = cards[0];
  for (int rank = 0; rank < std::ssize(cards); ++rank) {
    const Card& card = cards[rank];
    require(card.version.view() == first.version.view(), "rank ", rank, " has kernrt '", card.version.view(),
            "', expected that of rank 0, '", first.version.view(), "'");
    require(card.rank == rank && card.world_size == std::ssize(cards), "all_gather gave, in place ", rank,
            " of ", cards.size(), ", the bytes of rank ", card.rank, " of ", card.world_size,
            "; expected every rank's, in order");
    expect_success(card.outcome, rank);
    require((card.gpu < 0) == (first.gpu < 0), "rank ", rank, " is on ", card.gpu < 0 ? "the CPU" : "a GPU",
            " and rank 0 is not, expected one kind of device");
    if (card.machine.view() != first.machine.view()) {
      fail(ErrorKind::kRuntime, "rank ", rank, " is on another machine than rank 0. Across machines use ",
           card.gpu < 0 ? "Gloo" : "NCCL", ", as through torch.distributed or jax.lax.psum");
    }
  }
}

}  // namespace

void AllReduceConfig::declare(Declaration& record) const {
  record.doc("One rank's place in an all-reduce.");
  record.option("rank", rank, "from 0, below world_size");
  record.option("world_size", world_size, "the number of ranks, 1 to 8");
  record.option("gpu", gpu, "the index of this rank's GPU, or -1 for the CPU");
  record.option("timeout", timeout, "the seconds that a call waits for another rank before it fails");
}

void Group::check() const {
  if (const Failure failure = board->failure())
    fail(ErrorKind::kRuntime, describe(failure), ". The ranks are out of step, and need a new handle");
}

Group join_group(const AllReduceConfig& config, const AllGather& all_gather) {
  static const uint64_t process_token = random_token();
  require(config.world_size >= 1 && config.world_size <= kMaxRanks, "world_size is ", config.world_size,
          ", expected 1 to ", kMaxRanks);
  const auto ranks = static_cast<int>(config.world_size);
  require(config.rank >= 0 && config.rank < ranks, "rank is ", config.rank, ", expected 0 to ", ranks - 1);

  Group group{
      .device = config.gpu < 0 ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, static_cast<int>(config.gpu)},
      .process_id = getpid()};
  Card own{
      .rank = config.rank,
      .world_size = ranks,
      .gpu = config.gpu,
      .address = {.process_id = group.process_id, .process_token = process_token, .token = random_token()}};
  own.version.set(KERNRT_VERSION);
  own.machine.set(machine_id());
  own.outcome = attempt([&] {
    group.board = make_board(config, own.address.token);
    group.board->describe(own.address);
  });
  const std::vector<Card> cards = gathered(all_gather, own, ranks);
  check_agreement(cards);
  require(cards[config.rank].address.token == own.address.token, "all_gather gave other bytes for rank ",
          config.rank, " than its own; expected each rank to have a number to itself");

  std::vector<Address> addresses;
  for (const Card& card : cards) addresses.push_back(card.address);
  // This also keeps each rank's memory alive until all have reached it.
  const std::vector<Outcome> outcomes =
      gathered(all_gather, attempt([&] { group.board->connect(addresses); }), ranks);
  for (int rank = 0; rank < ranks; ++rank) expect_success(outcomes[rank], rank);
  return group;
}

}  // namespace kernrt::ffi
