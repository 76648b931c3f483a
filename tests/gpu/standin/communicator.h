// A communicator. Its members, which are processes, meet through named counters in a file that all map.
#pragma once
// nccl.h includes these headers, which need one that no wheel has. Nothing here uses their types.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>

#include <atomic>
#include <memory>
#include <set>
#include <string>

struct ncclComm {
  // The file's path. It is what ncclGetUniqueId hands out.
  std::string id;
  int size = 0;
  int rank = 0;
  int splits = 0;
  std::atomic<bool> aborted{false};
  // The algorithms and peers that it has used.
  std::set<std::string> connected;
  // Whether the last kernel that was launched on it has finished. The next waits for that, on any stream.
  std::shared_ptr<bool> last_kernel = std::make_shared<bool>(true);
  void* table = nullptr;

  ncclComm(std::string id, int size, int rank);
  // Zero until a member sets it.
  std::atomic<int64_t>& counter(const std::string& name);
  // Blocks the host until all members have called it with this name.
  void meet(const std::string& name);
};
