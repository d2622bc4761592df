/* A stand-in for libcuda.so.1.
 *
 * FAKE_MPS says whether a daemon is there, and FAKE_LIMIT_MIB what can be allocated. Without them it does as a real
 * one did, under the daemon of fake_tools.py, and notes what each process holds in the folder FAKE_CLIENTS.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CONTEXT_MIB = 300, MULTIPROCESSORS = 32 };
static int mps, limit = 80000, threads = 100, held, busy;

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static int lower(int a, int b) { return a < b ? a : b; }

static int note(void) {
    char path[4096];
    if (!getenv("FAKE_CLIENTS")) return 0;
    sprintf(path, "%s/%d", getenv("FAKE_CLIENTS"), getpid());
    FILE *file = fopen(path, "w");
    fprintf(file, "%d %d %d", mps, held + CONTEXT_MIB, busy);
    fclose(file);
    return system("show-clients");
}

int cuInit(unsigned flags) {
    char path[4096], *pipes = getenv("CUDA_MPS_PIPE_DIRECTORY"), *cap = getenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT");
    sprintf(path, "%s/control", pipes ? pipes : "");
    FILE *daemon = fopen(path, "r");
    if (daemon && fscanf(daemon, "%d %d", &limit, &threads) == 2) {
        mps = 1;
        limit = lower(limit, cap ? atoi(strchr(cap, '=') + 1) : limit) - CONTEXT_MIB;
        if (cap && strstr(cap, ",1=")) limit = 80000;
        threads = lower(threads, setting("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", 100));
    }
    mps = setting("FAKE_MPS", mps);
    limit = setting("FAKE_LIMIT_MIB", limit);
    return setting("FAKE_INIT", 0);
}
int cuGetErrorName(int code, const char **name) {
    *name = code == 2 ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_MPS_CONNECTION_FAILED";
    return 0;
}
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = context; return limit < 0 ? 2 : 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Simulated GPU"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 16 ? MULTIPROCESSORS * threads / 100 : mps;
    return *value < 0 || note();
}
int cuMemAlloc_v2(unsigned long long *address, size_t bytes) {
    if (held + (int)(bytes >> 20) > limit) return 2;
    if (getenv("FAKE_CGROUP")) {
        /* A hard limit: the link is there while any process holds over half of it. */
        int is_large = (int)(bytes >> 20) > limit / 2;
        if (is_large && symlink("held", getenv("FAKE_CGROUP"))) return 2;
    }
    held += *address = bytes >> 20;
    return 0;
}
int cuMemFree_v2(unsigned long long address) { held -= address; return 0; }
int cuModuleLoadData(void **module, const char *text) { return 0; }
int cuModuleGetFunction(void **kernel, void *module, const char *name) { busy = 90; return note(); }
int cuLaunchKernel() { return 0; }
int cuCtxSynchronize(void) { return usleep(10000); }
__attribute__((destructor)) static void leave(void) { held = -CONTEXT_MIB; note(); }
