// The GPU: streams of tasks that finish in order. One thread runs the streams of the whole process.
#pragma once
#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <mutex>
#include <shared_mutex>
#include <vector>

namespace standin {

constexpr int kDevices = 8;

// Called until it returns true. A graph runs a fresh copy at each replay, so a task may keep state.
using Task = std::function<bool()>;

struct Graph {
  std::vector<Task> tasks;
  cudaStreamCaptureMode mode;
  unsigned long long id;
  bool broken = false;
};

struct Stream {
  std::deque<Task> queue;
  // While it is set, tasks go into this graph and do not run.
  Graph* capture = nullptr;
};

struct Gpu {
  // Guards all that is below, and is held while a task runs.
  std::recursive_mutex mutex;
  std::vector<Stream*> streams;
  Graph* capture = nullptr;
  bool has_context[kDevices] = {};
  // Queries share it. See Faults::free_holds_lock.
  std::shared_mutex context_lock;
};
using Locked = std::lock_guard<std::recursive_mutex>;

struct Thread {
  int device = 0;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  cudaError_t last_error = cudaSuccess;
};
extern thread_local Thread current;

Gpu& gpu();
double seconds_now();
void wait_until(const std::function<bool()>& condition);
// The same where CUDA or NCCL would use a whole core for it. With STANDIN_SPIN=0 it sleeps all the same.
void spin_until(const std::function<bool()>& condition);
bool spins();
// Remembers the error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);
// What any runtime call does: it makes a context on the calling thread's device, if that has none.
void use_context();

Stream* new_stream();
Stream* stream_of(cudaStream_t handle);
// Blocks while the launch queue is full.
void launch(Stream* stream, Task task);
// With no stream, it waits for all.
cudaError_t synchronize(Stream* stream = nullptr);

}  // namespace standin
