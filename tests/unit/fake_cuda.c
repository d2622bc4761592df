/* A stand-in for libcuda.so.1. FAKE_MPS says whether a daemon is there, and FAKE_LIMIT_MIB what can be allocated. */
#include <stdlib.h>
#include <string.h>

static int setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }

int cuInit(unsigned flags) { return setting("FAKE_INIT"); }
int cuGetErrorName(int code, const char **name) { *name = "CUDA_ERROR_MPS_CONNECTION_FAILED"; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = context; return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Simulated GPU"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 16 ? 32 : setting("FAKE_MPS");
    return *value < 0;
}
int cuMemAlloc_v2(unsigned long long *address, size_t bytes) { return bytes >> 20 > setting("FAKE_LIMIT_MIB") ? 2 : 0; }
int cuMemFree_v2(unsigned long long address) { return 0; }
