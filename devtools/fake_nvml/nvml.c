/* A stand-in for libnvidia-ml.so.1, so that the real pynvml can be tested without a GPU.
 *
 * It answers from the file named by FAKE_NVML, read again when it changes. Each line is "<device>.<key>=<value>".
 * A missing key is NotSupported, and a value of "!15" is that error. With -DOLD_DRIVER the newer symbols are absent.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef unsigned int uint;
typedef unsigned long long ull;
/* GPU n is n + 1, and its MIG device m is 100 * (n + 1) + m. The system itself is 0. */
typedef unsigned long device;

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10, OTHER_VERSION = 25 };

static char text[1 << 20];

static const char *find(device owner, const char *key) {
    static struct stat loaded;
    struct stat now;
    if (stat(getenv("FAKE_NVML"), &now) == 0 && (now.st_ino != loaded.st_ino || now.st_mtim.tv_nsec != loaded.st_mtim.tv_nsec)) {
        FILE *file = fopen(getenv("FAKE_NVML"), "r");
        text[0] = '\n';
        text[1 + fread(text + 1, 1, sizeof text - 2, file)] = 0;
        fclose(file);
        loaded = now;
    }
    char start[64];
    int length = sprintf(start, "\n%lu.%s=", owner, key);
    const char *line = strstr(text, start);
    return line ? line + length : NULL;
}

static int lookup(device owner, const char *key, const char **value) {
    while (find(owner, "hang")) usleep(20000);
    if (!(*value = find(owner, "every")) && !(*value = find(owner, key))) return NOT_SUPPORTED;
    return **value == '!' ? atoi(*value + 1) : OK;
}

#define READ(owner, key) \
    const char *value; \
    int code = lookup(owner, key, &value); \
    if (code) return code

static int string(device owner, const char *key, char *out) { READ(owner, key); sscanf(value, "%[^\n]", out); return OK; }
static int number(device owner, const char *key, uint *out) { READ(owner, key); *out = atol(value); return OK; }
static int large(device owner, const char *key, ull *out) { READ(owner, key); *out = atoll(value); return OK; }
static int pair(device owner, const char *key, uint *a, uint *b) { READ(owner, key); sscanf(value, "%u %u", a, b); return OK; }

int nvmlInitWithFlags(uint flags) { READ(0, "init"); return OK; }
int nvmlShutdown(void) {
    char path[4096];
    sprintf(path, "%s.shut-down", getenv("FAKE_NVML"));
    return fclose(fopen(path, "w"));
}
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetNVMLVersion(char *out, uint size) { return string(0, "nvml", out); }
int nvmlSystemGetDriverVersion(char *out, uint size) { return string(0, "driver", out); }
int nvmlSystemGetCudaDriverVersion(uint *out) { return number(0, "cuda", out); }
int nvmlDeviceGetCount_v2(uint *out) { return number(0, "count", out); }
int nvmlDeviceGetHandleByIndex_v2(uint index, device *out) { READ(index + 1, "uuid"); *out = index + 1; return OK; }

int nvmlDeviceGetUUID(device d, char *out, uint size) { return string(d, "uuid", out); }
int nvmlDeviceGetName(device d, char *out, uint size) { return string(d, "name", out); }
int nvmlDeviceGetMinorNumber(device d, uint *out) { return number(d, "minor", out); }
int nvmlDeviceGetCudaComputeCapability(device d, uint *a, uint *b) { return pair(d, "capability", a, b); }
int nvmlDeviceGetPciInfo_v3(device d, char *out) { return string(d, "pci", out + 36); }
int nvmlDeviceGetPersistenceMode(device d, uint *out) { return number(d, "persistence", out); }
int nvmlDeviceGetComputeMode(device d, uint *out) { return number(d, "compute_mode", out); }
int nvmlDeviceGetTemperature(device d, uint sensor, uint *out) { return number(d, "temperature", out); }
int nvmlDeviceGetTemperatureThreshold(device d, uint which, uint *out) {
    return number(d, which == 0 ? "shutdown_at" : which == 1 ? "slowdown_at" : which == 3 ? "operating_max" : "none", out);
}
int nvmlDeviceGetRetiredPagesPendingStatus(device d, uint *out) { return number(d, "retirement_pending", out); }
int nvmlDeviceGetUtilizationRates(device d, uint *out) { return pair(d, "utilization", out, out + 1); }
int nvmlDeviceGetPowerUsage(device d, uint *out) { return number(d, "milliwatts", out); }
int nvmlDeviceGetTotalEnergyConsumption(device d, ull *out) { return large(d, "millijoules", out); }
int nvmlDeviceGetCurrentClocksThrottleReasons(device d, ull *out) { return large(d, "throttle", out); }
int nvmlDeviceGetMigMode(device d, uint *current, uint *pending) { return number(d, "mig", current); }
int nvmlDeviceGetMaxMigDeviceCount(device d, uint *out) { *out = 7; return OK; }
int nvmlDeviceGetGpuInstanceId(device d, uint *out) { return number(d, "instance", out); }

int nvmlDeviceGetMigDeviceHandleByIndex(device d, uint index, device *out) {
    *out = 100 * d + index;
    return find(*out, "uuid") ? OK : NOT_FOUND;
}
int nvmlDeviceGetTotalEccErrors(device d, uint uncorrected, uint aggregate, ull *out) {
    return large(d, aggregate ? "ecc_lifetime" : uncorrected ? "ecc_uncorrected" : "ecc_corrected", out);
}
int nvmlDeviceGetRemappedRows(device d, uint *a, uint *b, uint *pending, uint *failed) {
    READ(d, "rows");
    sscanf(value, "%u %u %u %u", a, b, pending, failed);
    return OK;
}

/* "total reserved used". Version 1 counts the reserve as used. */
int nvmlDeviceGetMemoryInfo(device d, ull *out) {
    READ(d, "memory");
    ull reserved, used;
    sscanf(value, "%llu %llu %llu", &out[0], &reserved, &used);
    out[2] = reserved + used;
    out[1] = out[0] - out[2];
    return OK;
}

/* "pid:bytes ...", where -1 is a size that the driver does not know. */
struct process { uint pid; ull bytes; uint gpu_instance, compute_instance; };
static int processes(device d, const char *key, uint *count, struct process *out) {
    READ(d, key);
    struct process each = {0};
    uint found = 0;
    for (int used; *value != '\n' && sscanf(value, "%u:%llu%n", &each.pid, &each.bytes, &used) == 2; value += used, found++)
        if (found < *count) out[found] = each;
    code = found > *count ? TOO_SMALL : OK;
    *count = found;
    return code;
}
#define PROCESS_LISTS(version) \
    int nvmlDeviceGetComputeRunningProcesses_##version(device d, uint *n, void *out) { return processes(d, "compute", n, out); } \
    int nvmlDeviceGetGraphicsRunningProcesses_##version(device d, uint *n, void *out) { return processes(d, "graphics", n, out); } \
    int nvmlDeviceGetMPSComputeRunningProcesses_##version(device d, uint *n, void *out) { return processes(d, "mps", n, out); }
PROCESS_LISTS(v2)

/* "pid:percent ...", each newer than the one before. */
struct sample { uint pid; ull at; uint sm, memory, encoder, decoder; };
int nvmlDeviceGetProcessUtilization(device d, struct sample *out, uint *count, ull since) {
    READ(d, "activity");
    struct sample each = {.at = since};
    uint found = 0;
    for (int used; *value != '\n' && sscanf(value, "%u:%u%n", &each.pid, &each.sm, &used) == 2; value += used, found++) {
        each.at++;
        if (out) out[found] = each;
    }
    *count = found;
    return !found ? NOT_FOUND : out ? OK : TOO_SMALL;
}

/* A device's "xid" is reported once, whenever it changes. */
static device watched[16];
static ull reported[16];
int nvmlEventSetCreate(void **out) { *out = watched; return OK; }
int nvmlEventSetFree(void *set) { return OK; }
int nvmlDeviceRegisterEvents(device d, ull types, void *set) { READ(d, "xid"); watched[d] = d; return OK; }
int nvmlEventSetWait_v2(void *set, ull *event, uint milliseconds) {
    for (device d = 1; d < 16; d++)
        if (watched[d] && large(d, "xid", &event[2]) == OK && event[2] != reported[d]) {
            event[0] = d, event[1] = 8, reported[d] = event[2];
            if (event[2]) return OK;
        }
    return TIMEOUT;
}

#ifndef OLD_DRIVER
PROCESS_LISTS(v3)
int nvmlDeviceGetTemperatureV(device d, uint *out) { return number(d, "temperature", out + 2); }
int nvmlDeviceGetCurrentClocksEventReasons(device d, ull *out) { return large(d, "throttle", out); }
int nvmlDeviceGetMemoryInfo_v2(device d, ull *out) {
    READ(d, "memory");
    if ((uint)out[0] != 0x02000028) return OTHER_VERSION;
    sscanf(value, "%llu %llu %llu", &out[1], &out[2], &out[4]);
    out[3] = out[1] - out[2] - out[4];
    return OK;
}
struct field { uint id, scope; long long at, latency; uint type, code; ull value; };
int nvmlDeviceGetFieldValues(device d, int count, struct field *out) {
    out->code = out->id == 230 ? large(d, "recovery", &out->value) : NOT_SUPPORTED;
    return OK;
}
#endif

struct limits { const char *cgroup; ull soft, hard, used; };
/* "limit" is the bytes, and the folder of the one cgroup that has any. */
int nvmlDeviceGetMemoryLimits_v1(device d, struct limits *out) {
    char folder[4096];
    READ(d, "limit");
    sscanf(value, "%llu %4095s", &out->hard, folder);
    return strcmp(folder, out->cgroup) ? NOT_FOUND : OK;
}
