// A double of the driver's libnvidia-ml.so.1, with two GPUs. Tests set its variables through ctypes.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10, GPUS = 2, MOST_EVENTS = 64 };
typedef unsigned long long u64;
typedef struct { int index, error, registered; u64 ecc_errors, throttle_bits; } Gpu;
typedef struct { Gpu *device; u64 type, data; unsigned gpu_instance, compute_instance; } Event;

Gpu gpus[GPUS] = {{0}, {1}};
volatile int init_error, init_hangs, gpu_hangs, calls_hanging;
static Event events[MOST_EVENTS];
static int raised, taken;

static void hang_while(volatile int *flag) {
    if (!*flag) return;
    __sync_fetch_and_add(&calls_hanging, 1);
    while (*flag) usleep(10000);
    __sync_fetch_and_sub(&calls_hanging, 1);
}

// As in the driver, only those who have registered hear of an event.
void raise_xid(int index, int xid) {
    if (gpus[index].registered) events[raised++] = (Event){&gpus[index], 8, xid};
}

int nvmlInitWithFlags(unsigned flags) { hang_while(&init_hangs); return init_error; }
const char *nvmlErrorString(int error) { return "error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) { *gpu = &gpus[index]; return (*gpu)->error; }
int nvmlEventSetCreate(void **set) { *set = events; return OK; }

int nvmlDeviceGetUUID(Gpu *gpu, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-0000000%d-aaaa-bbbb-cccc-dddddddddddd", gpu->index);
    return gpu->error;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, Gpu **gpu) {
    char uuid[96];
    for (*gpu = gpus; *gpu < gpus + GPUS; ++*gpu) {
        int error = nvmlDeviceGetUUID(*gpu, uuid, sizeof uuid);
        if (!strcmp(uuid, wanted)) return error;
    }
    return NOT_FOUND;
}

int nvmlDeviceRegisterEvents(Gpu *gpu, u64 types, void *set) {
    gpu->registered = set == events && types & 8;
    return gpu->error;
}

int nvmlEventSetWait_v2(void *set, Event *event, unsigned timeout_ms) {
    if (taken == raised) return TIMEOUT;
    *event = events[taken++];
    return OK;
}

int nvmlDeviceGetTotalEccErrors(Gpu *gpu, int uncorrected, int aggregate, u64 *count) {
    hang_while(&gpu_hangs);
    *count = gpu->ecc_errors;
    return uncorrected == 1 ? gpu->error : NOT_SUPPORTED;
}

int nvmlDeviceGetCurrentClocksEventReasons(Gpu *gpu, u64 *bits) {
    hang_while(&gpu_hangs);
    *bits = gpu->throttle_bits;
    return gpu->error;
}

// Its name before release 535.
int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu *gpu, u64 *bits) {
  return nvmlDeviceGetCurrentClocksEventReasons(gpu, bits);
}
