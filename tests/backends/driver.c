/* As much of the CUDA driver as decides whether an event query does harm. Built as libcuda.so.1. */
#include <stdint.h>

enum { DEVICES = 8, GLOBAL_MODE = 0, STRAY_CONTEXT = 1, BROKEN_CAPTURE = 2 };

static int active[DEVICES], capturing;
static __thread int current = -1, mode = GLOBAL_MODE;

int cuDeviceGetCount(int *count) { *count = DEVICES; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is) { *flags = 0; *is = active[device]; return 0; }
int cuCtxSetCurrent(void *context) { current = (int)((intptr_t)context >> 40) - 1; return 0; }

int cuDevicePrimaryCtxRetain(void **context, int device) {
    active[device] = 1;
    *context = (void *)((intptr_t)(device + 1) << 40);
    return 0;
}

int cuThreadExchangeStreamCaptureMode(int *wanted) {
    int before = mode;
    mode = *wanted;
    *wanted = before;
    return 0;
}

void set_device(int device) { active[device] = 1; current = device; }
void set_capturing(int on) { capturing = on; }

/* cudaEventQuery. A thread without a context gets that of device 0. */
int query_event(void) {
    int harm = current < 0 && !active[0] ? STRAY_CONTEXT : 0;
    return harm | (capturing && mode == GLOBAL_MODE ? BROKEN_CAPTURE : 0);
}
