// NCCL's ops. An op's kernel finishes once every member's GPU has reached the same op, with the same size.
#include <algorithm>
#include <cstring>
#include <thread>

#include "communicator.h"
#include "faults.h"
#include "gpu.h"

using namespace standin;

namespace {

// One collective, send or recv. The calls between ncclGroupStart and ncclGroupEnd become one kernel.
struct Call {
  ncclComm* comm;
  cudaStream_t stream;
  // Calls on one lane are matched by their order. A lane is all collectives, or one sender and receiver.
  std::string lane;
  std::vector<int> members;
  // What NCCL connects at its first use: an algorithm, or a peer.
  std::string connection;
  // Equal on members that agree about the call.
  int64_t signature = 0;
  // Its place in the lane, once the GPU has reached it.
  int64_t number = 0;

  std::atomic<int64_t>& reached_by(int member) const { return comm->counter(lane + "/" + std::to_string(member)); }

  // A member is never more than one kernel ahead, so old signatures can be overwritten.
  std::atomic<int64_t>& signature_of(int member) const {
    return comm->counter(lane + "/" + std::to_string(member) + "/" + std::to_string(number % 64));
  }

  void reach() {
    number = reached_by(comm->rank) + 1;
    signature_of(comm->rank) = signature;
    reached_by(comm->rank) = number;
  }

  bool is_done() const {
    auto agrees = [this](int member) { return reached_by(member) >= number && signature_of(member) == signature; };
    return comm->aborted || (!faults.network_down && std::all_of(members.begin(), members.end(), agrees));
  }
};

thread_local int group_depth = 0;
thread_local std::vector<Call> grouped;

// nccl2 gathers a list by one broadcast from each rank, and DDP checks what that brings.
struct Broadcast {
  const void* own;
  void* buffer;
  size_t bytes;
};
thread_local std::vector<Broadcast> broadcasts;

void copy_own_broadcast() {
  for (const Broadcast& from : broadcasts) {
    for (const Broadcast& to : broadcasts) {
      if (from.own && from.bytes == to.bytes) std::memmove(to.buffer, from.own, to.bytes);
    }
  }
  broadcasts.clear();
}

// On the host, before anything is launched.
void connect(const std::vector<Call>& calls) {
  std::vector<const Call*> first_uses;
  for (const Call& call : calls) {
    if (!call.comm->connected.insert(call.connection).second) continue;
    call.comm->counter("connect " + call.connection)++;
    first_uses.push_back(&call);
  }
  for (const Call* call : first_uses) {
    auto& arrived = call->comm->counter("connect " + call->connection);
    wait_until([&] { return arrived >= int64_t(call->members.size()) || call->comm->aborted; });
  }
}

// Kernels that were launched and have not finished. NCCL's proxy thread spins while there are any.
std::atomic<int> unfinished{0};

void run_proxy() {
  for (;;) {
    while (!unfinished) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    spin_until([] { return !unfinished; });
  }
}

Task kernel_of(std::vector<Call> calls, bool captured) {
  auto finished = std::make_shared<bool>(false);
  std::vector<std::shared_ptr<bool>> earlier;
  // A replay keeps the order of its capture, and gives the proxy its work only as the GPU comes to it.
  if (!captured) {
    Locked locked(gpu().mutex);
    for (const Call& call : calls) earlier.push_back(call.comm->last_kernel);
    for (const Call& call : calls) call.comm->last_kernel = finished;
    unfinished++;
  }
  return [calls = std::move(calls), captured, earlier, finished]() mutable {
    if (!std::all_of(earlier.begin(), earlier.end(), [](auto& has_finished) { return *has_finished; })) return false;
    if (!calls[0].number) {
      unfinished += captured;
      std::for_each(calls.begin(), calls.end(), std::mem_fn(&Call::reach));
    }
    if (!std::all_of(calls.begin(), calls.end(), std::mem_fn(&Call::is_done))) return false;
    unfinished--;
    return *finished = true;
  };
}

ncclResult_t launch_grouped() {
  if (group_depth || grouped.empty()) return ncclSuccess;
  std::vector<Call> calls;
  calls.swap(grouped);
  copy_own_broadcast();
  connect(calls);
  Stream* stream = stream_of(calls[0].stream);
  static std::once_flag started;
  if (spins()) std::call_once(started, [] { std::thread(run_proxy).detach(); });
  launch(stream, kernel_of(std::move(calls), stream->capture));
  return ncclSuccess;
}

ncclResult_t collective(const char* name, const char* algorithm, size_t count, ncclComm* comm, cudaStream_t stream) {
  std::vector<int> members;
  for (int rank = 0; rank < comm->size; rank++) members.push_back(rank);
  int64_t signature = std::hash<std::string>()(name) + count;
  grouped.push_back({comm, stream, "collectives", members, algorithm, signature});
  return launch_grouped();
}

ncclResult_t transfer(int sender, int receiver, ncclComm* comm, cudaStream_t stream) {
  std::string lane = std::to_string(sender) + ">" + std::to_string(receiver);
  if (sender != receiver) grouped.push_back({comm, stream, lane, {sender, receiver}, lane});
  return launch_grouped();
}

size_t bytes_of(size_t count, ncclDataType_t type) {
  if (type == ncclInt64 || type == ncclUint64 || type == ncclFloat64) return 8 * count;
  if (type == ncclInt32 || type == ncclUint32 || type == ncclFloat32) return 4 * count;
  return type == ncclFloat16 || type == ncclBfloat16 ? 2 * count : count;
}

}  // namespace

extern "C" {

ncclResult_t ncclGroupStart() { return group_depth++, ncclSuccess; }
ncclResult_t ncclGroupEnd() { return group_depth--, launch_grouped(); }

ncclResult_t ncclAllReduce(const void*, void*, size_t count, ncclDataType_t, ncclRedOp_t, ncclComm_t comm,
                           cudaStream_t stream) {
  return collective("all_reduce", "tree", count, comm, stream);
}

// DDP checks what this gathers, so every part is a copy of the rank's own.
ncclResult_t ncclAllGather(const void* own, void* all, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  for (int rank = 0; rank < comm->size; rank++) std::memmove(static_cast<char*>(all) + rank * bytes, own, bytes);
  return collective("all_gather", "ring", count, comm, stream);
}

ncclResult_t ncclReduceScatter(const void*, void*, size_t count, ncclDataType_t, ncclRedOp_t, ncclComm_t comm,
                               cudaStream_t stream) {
  return collective("reduce_scatter", "ring", count, comm, stream);
}

ncclResult_t ncclBcast(void*, size_t count, ncclDataType_t, int, ncclComm_t comm, cudaStream_t stream) {
  return collective("broadcast", "ring", count, comm, stream);
}

ncclResult_t ncclBroadcast(const void* own, void* buffer, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  broadcasts.push_back({root == comm->rank ? own : nullptr, buffer, bytes_of(count, type)});
  return ncclBcast(buffer, count, type, root, comm, stream);
}

ncclResult_t ncclReduce(const void*, void*, size_t count, ncclDataType_t, ncclRedOp_t, int, ncclComm_t comm,
                        cudaStream_t stream) {
  return collective("reduce", "ring", count, comm, stream);
}

ncclResult_t ncclAlltoAll(const void*, void*, size_t count, ncclDataType_t, ncclComm_t comm, cudaStream_t stream) {
  return collective("all_to_all", "peers", count, comm, stream);
}

ncclResult_t ncclGather(const void*, void*, size_t count, ncclDataType_t, int, ncclComm_t comm, cudaStream_t stream) {
  return collective("gather", "peers", count, comm, stream);
}

ncclResult_t ncclSend(const void*, size_t, ncclDataType_t, int peer, ncclComm_t comm, cudaStream_t stream) {
  return transfer(comm->rank, peer, comm, stream);
}

ncclResult_t ncclRecv(void*, size_t, ncclDataType_t, int peer, ncclComm_t comm, cudaStream_t stream) {
  return transfer(peer, comm->rank, comm, stream);
}

}  // extern "C"
