// Streams and events. A query is where a careless thread harms a job, so the checks are there.
#include <memory>
#include <unordered_set>

#include "faults.h"
#include "gpu.h"

using namespace standin;

namespace {

struct Event {
  // When the stream reached the last record, or 0 until then. Null if it was never recorded.
  std::shared_ptr<double> reached_at;
  // The graph that captured the last record, if one did.
  Graph* captured_by = nullptr;
};

std::unordered_set<void*>& live_events() {
  static auto* events = new std::unordered_set<void*>;
  return *events;
}

Event* event_of(cudaEvent_t handle) { return reinterpret_cast<Event*>(handle); }

bool breaks_capture(Event* event) {
  Graph* capture = gpu().capture;
  if (!capture) return false;
  bool global = capture->mode == cudaStreamCaptureModeGlobal && current.capture_mode == capture->mode;
  return global || (event && event->captured_by == capture);
}

}  // namespace

extern "C" {

int standin_streams() {
  Locked locked(gpu().mutex);
  return gpu().streams.size();
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  use_context();
  *stream = reinterpret_cast<cudaStream_t>(new_stream());
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronize(stream_of(stream)); }
cudaError_t cudaDeviceSynchronize() { return synchronize(); }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  std::shared_lock context(gpu().context_lock);
  Locked locked(gpu().mutex);
  if (!gpu().has_context[current.device]) harm("a query that makes a context on another GPU");
  if (stream_of(stream)->capture || breaks_capture(nullptr)) {
    harm("a query during a capture");
    gpu().capture->broken = true;
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  if (faults.cuda_error) return fail(cudaError_t(faults.cuda_error.load()));
  return stream_of(stream)->queue.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) {
  use_context();
  Locked locked(gpu().mutex);
  *handle = reinterpret_cast<cudaEvent_t>(new Event);
  live_events().insert(*handle);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, 0); }

// The memory is kept, so that no later event gets the same handle.
cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  Locked locked(gpu().mutex);
  live_events().erase(handle);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream_handle) {
  if (faults.cuda_error) return fail(cudaError_t(faults.cuda_error.load()));
  Stream* stream = stream_of(stream_handle);
  auto reached_at = std::make_shared<double>(0);
  if (!stream->capture) launch(stream, [reached_at] { return *reached_at = seconds_now(), true; });
  Locked locked(gpu().mutex);
  *event_of(handle) = {reached_at, stream->capture};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream, unsigned) {
  return cudaEventRecord(handle, stream);
}

// A stream that waits for a captured event joins the capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
  Event event = *event_of(handle);
  if (event.captured_by) {
    if (event.captured_by == gpu().capture) stream_of(stream)->capture = event.captured_by;
  } else if (event.reached_at) {
    launch(stream_of(stream), [event] { return *event.reached_at > 0; });
  }
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  std::shared_lock context(gpu().context_lock);
  Locked locked(gpu().mutex);
  if (!live_events().count(handle)) {
    harm("a query of a freed event");
    return fail(cudaErrorInvalidResourceHandle);
  }
  if (!gpu().has_context[current.device]) harm("a query that makes a context on another GPU");
  Event* event = event_of(handle);
  if (breaks_capture(event)) {
    harm("a query during a capture");
    gpu().capture->broken = true;
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  if (faults.cuda_error) return fail(cudaError_t(faults.cuda_error.load()));
  if (event->captured_by) return fail(cudaErrorCapturedEvent);
  return !event->reached_at || *event->reached_at ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  cudaError_t result;
  spin_until([&] { return (result = cudaEventQuery(handle)) != cudaErrorNotReady; });
  return result;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  Locked locked(gpu().mutex);
  if (!*event_of(start)->reached_at || !*event_of(end)->reached_at) return cudaErrorNotReady;
  *milliseconds = float((*event_of(end)->reached_at - *event_of(start)->reached_at) * 1e3);
  return cudaSuccess;
}

}  // extern "C"
