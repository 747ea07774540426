#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "kernels/all_reduce/gpu_board.cuh"

namespace kernrt::all_reduce {
namespace {

// CUDA does not open a process's own IPC handles, so ranks within one find each other here.
class LocalBoards {
 public:
  void add(uint64_t token, const std::shared_ptr<void>& memory) {
    const std::lock_guard lock(mutex_);
    std::erase_if(by_token_, [](const auto& entry) { return entry.second.expired(); });
    by_token_[token] = memory;
  }

  std::shared_ptr<void> find(uint64_t token) {
    const std::lock_guard lock(mutex_);
    return by_token_[token].lock();
  }

 private:
  std::mutex mutex_;
  std::map<uint64_t, std::weak_ptr<void>> by_token_;
};

LocalBoards local_boards;

// A failure to free leaves nothing to do, but must not be taken for that of the next launch.
template <auto kFree>
std::shared_ptr<void> owned(void* memory) {
  return {memory, [](void* each) {
            if (kFree(each) != cudaSuccess) cudaGetLastError();
          }};
}

std::array<char, 16> uuid_of(int gpu) {
  cudaDeviceProp properties;
  check_cuda(cudaGetDeviceProperties(&properties, gpu), "querying the GPU");
  return std::bit_cast<std::array<char, 16>>(properties.uuid);
}

// -1 if this process does not see it.
int index_of(const std::array<char, 16>& uuid) {
  for (int gpu = 0; gpu < gpu_count(); ++gpu) {
    if (uuid_of(gpu) == uuid) return gpu;
  }
  return -1;
}

[[noreturn]] void refuse(int peer, const char* reason) {
  cudaGetLastError();
  fail(ErrorKind::kRuntime, "there is no peer access to the GPU of rank ", peer, " (", reason,
       "). Use NCCL, as through torch.distributed or jax.lax.psum");
}

}  // namespace

GpuBoard::GpuBoard(const Membership& membership, int gpu)
    : gpu_(gpu_at(gpu).index),
      peers_{.timeout_ns = membership.timeout_ns, .rank = membership.rank, .ranks = membership.ranks},
      boards_(membership.ranks) {
  const DeviceGuard guard(gpu_);
  void* memory = nullptr;
  check_cuda(cudaHostAlloc(&memory, sizeof(Failure), cudaHostAllocMapped | cudaHostAllocPortable),
             "allocating host memory");
  report_ = owned<cudaFreeHost>(memory);
  *(peers_.report = static_cast<Failure*>(memory)) = 0;

  const size_t slot_bytes = size_t{kMaxLanes} * 2 * membership.ranks * kSlotPacks * kPackBytes;
  check_cuda(cudaMalloc(&memory, sizeof(BoardHeader) + slot_bytes), "allocating the ranks' shared memory");
  local_boards.add(membership.token, boards_[peers_.rank] = owned<cudaFree>(memory));
  check_cuda(cudaMemsetAsync(memory, 0, sizeof(BoardHeader), cudaStreamPerThread), "clearing the flags");
  check_cuda(cudaStreamSynchronize(cudaStreamPerThread), "clearing the flags");
  load_kernels();
}

GpuBoard::~GpuBoard() {
  try {
    const DeviceGuard guard(gpu_);
    if (cudaDeviceSynchronize() != cudaSuccess) cudaGetLastError();
    boards_.clear();
  } catch (const Error&) {  // the GPU is lost, and its memory with it
  }
}

void GpuBoard::describe(Address& address) const {
  const DeviceGuard guard(gpu_);
  address.sm_count = gpu_at(gpu_).sm_count;
  address.gpu_uuid = uuid_of(gpu_);
  cudaIpcMemHandle_t handle{};
  // Ranks in other processes will refuse an empty handle. Those in this one need none.
  if (cudaIpcGetMemHandle(&handle, boards_[peers_.rank].get()) != cudaSuccess) cudaGetLastError();
  address.ipc_handle = std::bit_cast<std::array<char, 64>>(handle);
}

std::shared_ptr<void> GpuBoard::reach(int peer, const Address& address, const Address& own) const {
  const int other = address.gpu_uuid == own.gpu_uuid ? gpu_ : index_of(address.gpu_uuid);
  const bool is_other_gpu = other >= 0 && other != gpu_;
  if (is_other_gpu) {
    int has_access = 0;
    check_cuda(cudaDeviceCanAccessPeer(&has_access, gpu_, other), "querying peer access");
    if (!has_access) refuse(peer, "the driver offers none");
  }
  if (address.process_id == own.process_id && address.process_token == own.process_token) {
    const cudaError_t status = is_other_gpu ? cudaDeviceEnablePeerAccess(other, 0) : cudaSuccess;
    if (status != cudaSuccess && status != cudaErrorPeerAccessAlreadyEnabled)
      refuse(peer, cudaGetErrorString(status));
    cudaGetLastError();
    if (std::shared_ptr<void> board = local_boards.find(address.token)) return board;
    refuse(peer, "its memory is gone");
  }
  void* memory = nullptr;
  const cudaError_t status = cudaIpcOpenMemHandle(
      &memory, std::bit_cast<cudaIpcMemHandle_t>(address.ipc_handle), cudaIpcMemLazyEnablePeerAccess);
  if (status != cudaSuccess) refuse(peer, cudaGetErrorString(status));
  return owned<cudaIpcCloseMemHandle>(memory);
}

void GpuBoard::connect(std::span<const Address> addresses) {
  const DeviceGuard guard(gpu_);
  lanes_ = kMaxLanes;
  for (int peer = 0; peer < peers_.ranks; ++peer) {
    const Address& address = addresses[peer];
    if (peer != peers_.rank) boards_[peer] = reach(peer, address, addresses[peers_.rank]);
    peers_.boards[peer] = static_cast<BoardHeader*>(boards_[peer].get());
    const auto sharers =
        static_cast<int32_t>(std::ranges::count(addresses, address.gpu_uuid, &Address::gpu_uuid));
    lanes_ = lesser(lanes_, most_lanes(static_cast<int32_t>(address.sm_count), sharers));
    if (peer == peers_.rank) peers_.shares_gpu = sharers > 1;
  }
}

std::unique_ptr<Board> make_gpu_board(const Membership& membership, int gpu) {
  return std::make_unique<GpuBoard>(membership, gpu);
}

}  // namespace kernrt::all_reduce
