#include "gpu.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "faults.h"

namespace standin {
namespace {

constexpr int kLaunchQueue = 1024;
std::atomic<int> queued{0};

bool advance_streams() {
  Locked locked(gpu().mutex);
  bool moved = false;
  for (Stream* stream : gpu().streams) {
    for (; !stream->queue.empty() && stream->queue.front()(); moved = true) {
      stream->queue.pop_front();
      queued--;
    }
  }
  return moved;
}

}  // namespace

thread_local Thread current;

// It is never destroyed, since torch's threads make calls while the process exits.
Gpu& gpu() {
  static Gpu* instance = new Gpu;
  return *instance;
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// It looks less often the longer it waits, so that a hung job leaves the cores to others.
void wait_until(const std::function<bool()>& condition) {
  for (int pause_us = 50; !condition(); pause_us = std::min(2 * pause_us, 10000)) usleep(pause_us);
}

bool spins() {
  static const char* setting = std::getenv("STANDIN_SPIN");
  static const bool on = !setting || setting[0] != '0';
  return on;
}

// A condition takes the GPU's mutex, so it is left alone for most of the time.
void spin_until(const std::function<bool()>& condition) {
  if (!spins()) return wait_until(condition);
  while (!condition()) {
    for (double until = seconds_now() + 50e-6; seconds_now() < until;) continue;
    std::this_thread::yield();
  }
}

cudaError_t fail(cudaError_t error) { return current.last_error = error; }

void use_context() {
  Locked locked(gpu().mutex);
  bool* has = gpu().has_context;
  if (!has[current.device] && std::count(has, has + kDevices, true)) harm("a context on a second GPU");
  has[current.device] = true;
}

Stream* new_stream() {
  Locked locked(gpu().mutex);
  return gpu().streams.emplace_back(new Stream);
}

// The default stream has the handles 0, 1 and 2.
Stream* stream_of(cudaStream_t handle) {
  static Stream* default_stream = new_stream();
  return reinterpret_cast<uintptr_t>(handle) <= 2 ? default_stream : reinterpret_cast<Stream*>(handle);
}

void launch(Stream* stream, Task task) {
  if (queued >= kLaunchQueue && !stream->capture) spin_until([] { return queued < kLaunchQueue; });
  Locked locked(gpu().mutex);
  if (stream->capture) {
    stream->capture->tasks.push_back(std::move(task));
  } else if (!stream->queue.empty() || !task()) {
    static std::once_flag started;
    std::call_once(started, [] { std::thread([] { for (;;) wait_until(advance_streams); }).detach(); });
    stream->queue.push_back(std::move(task));
    queued++;
  }
}

cudaError_t synchronize(Stream* stream) {
  spin_until([stream] {
    Locked locked(gpu().mutex);
    return faults.cuda_error || (stream ? stream->queue.empty() : queued == 0);
  });
  return faults.cuda_error ? fail(cudaError_t(faults.cuda_error.load())) : cudaSuccess;
}

}  // namespace standin
