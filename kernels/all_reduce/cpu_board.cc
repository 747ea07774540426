#include "kernels/all_reduce/cpu_board.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <system_error>
#include <thread>

#include "kernels/common/error.h"

namespace kernrt::all_reduce {
namespace {

std::string last_system_error() { return std::generic_category().message(errno); }

}  // namespace

void CpuBoard::Unmap::operator()(Page* page) const { munmap(page, sizeof(Page)); }

CpuBoard::Mapping CpuBoard::map(int descriptor) {
  struct stat status;
  if (fstat(descriptor, &status) != 0 || status.st_size != sizeof(Page)) return nullptr;
  void* memory = mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  return Mapping(memory == MAP_FAILED ? nullptr : static_cast<Page*>(memory));
}

CpuBoard::CpuBoard(const Membership& membership) : membership_(membership), pages_(membership.ranks) {
  descriptor_ = memfd_create("kernrt-all-reduce", MFD_CLOEXEC);
  if (descriptor_ >= 0 && ftruncate(descriptor_, sizeof(Page)) == 0) pages_[rank()] = map(descriptor_);
  if (!pages_[rank()]) {
    const std::string reason = last_system_error();
    if (descriptor_ >= 0) close(descriptor_);
    fail(ErrorKind::kRuntime, "cannot make shared memory: ", reason);
  }
  pages_[rank()]->token = membership.token;
}

CpuBoard::~CpuBoard() { close(descriptor_); }

void CpuBoard::describe(Address& address) const { address.descriptor = descriptor_; }

void CpuBoard::connect(std::span<const Address> addresses) {
  for (int peer = 0; peer < ranks(); ++peer) {
    if (peer == rank()) continue;
    const Address& address = addresses[peer];
    const std::string path =
        "/proc/" + std::to_string(address.process_id) + "/fd/" + std::to_string(address.descriptor);
    const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    const std::string reason = descriptor < 0 ? last_system_error() : "it is some other file";
    if (descriptor >= 0) {
      pages_[peer] = map(descriptor);
      close(descriptor);
    }
    if (!pages_[peer] || pages_[peer]->token != address.token) {
      fail(ErrorKind::kRuntime, "cannot share the memory of rank ", peer, " through ", path, ": ", reason,
           ". Ranks must be one user's processes and see each other; otherwise use Gloo or MPI");
    }
  }
}

bool CpuBoard::exchange(uint32_t signature) {
  if (failure()) return false;
  ++exchange_;
  pages_[rank()]->flags[exchange_ % 2].store(flag_of(exchange_, signature), std::memory_order_release);
  for (int peer = 0; peer < ranks(); ++peer) {
    if (!wait_for(peer, signature)) return false;
  }
  return true;
}

bool CpuBoard::wait_for(int peer, uint32_t signature) {
  using namespace std::chrono;
  const std::atomic<uint64_t>& flag = pages_[peer]->flags[exchange_ % 2];
  for (const auto start = steady_clock::now();;) {
    // Before the flag, or a rank that was itself suspended would blame one that has long arrived.
    const nanoseconds waited = steady_clock::now() - start;
    const uint64_t seen = flag.load(std::memory_order_acquire);
    if (seen == flag_of(exchange_, signature)) return true;
    if (exchange_of(seen) == exchange_) fail_all(Cause::kDisagrees, peer);
    if (waited.count() > membership_.timeout_ns) fail_all(Cause::kAbsent, peer);
    if (failure()) return false;
    // Ranks may outnumber cores, and a long wait should not hold one.
    waited < 1ms ? std::this_thread::yield()
                 : std::this_thread::sleep_for(std::min<nanoseconds>(waited / 16, 5ms));
  }
}

void CpuBoard::fail_all(Cause cause, int culprit) {
  for (const Mapping& page : pages_) {
    Failure none = 0;
    page->failure.compare_exchange_strong(none, failure_of(cause, culprit, rank()));
  }
}

std::unique_ptr<Board> make_cpu_board(const Membership& membership) {
  return std::make_unique<CpuBoard>(membership);
}

}  // namespace kernrt::all_reduce
