/* A stand-in for libnvidia-ml.so.1, loaded by the real pynvml.
 *
 * STUB_GPUS lists the GPUs, with ";" between them and ":" between the fields of nvml.py's `Gpu`.
 * STUB_INIT is what nvmlInit returns, or "hang", or "crash".
 * While the file STUB_IDLE.N exists, GPU number N shows no utilisation.
 * Built with -DOLD_DRIVER, it lacks the functions that old drivers lack.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { MAX_MIG_INSTANCES = 7, HANGS = -1000 };

typedef struct {
    char name[64], uuid[64];
    unsigned architecture;
    int major, gpm, handle_error, mig_instances, number;
    long long utilization_percent, memory_used_bytes, power_milliwatts;
    unsigned process_count;
} Gpu;

static Gpu gpus[16], instances[16][MAX_MIG_INSTANCES];
static unsigned count;

static void hang(void) {
    pid_t parent = getppid();
    while (getppid() == parent) usleep(50000);
    _exit(1);
}

/* The result of a call that reads this value. A negative value stands for a fault. */
static int result_of(long long value) {
    if (value == HANGS) hang();
    return value < 0 ? -value : 0;
}

int nvmlInitWithFlags(unsigned flags) {
    const char *init = getenv("STUB_INIT") ?: "0"; /* a job-less nsys gets few variables */
    if (!strcmp(init, "crash")) abort();
    if (!strcmp(init, "hang")) hang();
    char *list = strdup(getenv("STUB_GPUS") ?: "");
    count = 0;
    for (char *entry = strtok(list, ";"); entry; entry = strtok(NULL, ";")) {
        Gpu *gpu = &gpus[count];
        sscanf(entry, "%63[^:]:%u:%d:%d:%d:%d:%d:%lld:%lld:%lld:%u", gpu->name, &gpu->architecture,
               &gpu->major, &gpu->gpm, &gpu->handle_error, &gpu->mig_instances, &gpu->number,
               &gpu->utilization_percent, &gpu->memory_used_bytes, &gpu->power_milliwatts,
               &gpu->process_count);
        sprintf(gpu->uuid, "GPU-%x0c0ffee-1111-2222-3333-444444444444", gpu->number);
        count++;
    }
    return atoi(init);
}

int nvmlShutdown(void) { return 0; }

const char *nvmlErrorString(int code) { return "stub error"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "570.86.15");
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *result) {
    *result = count;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **handle) {
    *handle = &gpus[index];
    return gpus[index].handle_error;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu **handle) {
    for (*handle = gpus; *handle < gpus + count; ++*handle)
        if (!strcmp((*handle)->uuid, uuid)) return (*handle)->handle_error;
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) {
    snprintf(text, size, "%s", gpu->uuid);
    return 0;
}

int nvmlDeviceGetPciInfo_v3(Gpu *gpu, char *info) {
    sprintf(info + 36, "00000000:%02X:00.0", 0x1A + 0x10 * gpu->number); /* the field busId */
    return 0;
}

int nvmlDeviceGetUtilizationRates(Gpu *gpu, unsigned *gpu_and_memory) {
    char idle[4096];
    snprintf(idle, sizeof idle, "%s.%d", getenv("STUB_IDLE") ?: "/nonexistent", gpu->number);
    gpu_and_memory[0] = access(idle, F_OK) ? gpu->utilization_percent : 0;
    return result_of(gpu->utilization_percent);
}

/* The first version counts the memory that the driver reserves as used. */
int nvmlDeviceGetMemoryInfo(Gpu *gpu, long long *total_free_used) {
    total_free_used[2] = gpu->memory_used_bytes + (1 << 20);
    return result_of(gpu->memory_used_bytes);
}

int nvmlDeviceGetPowerUsage(Gpu *gpu, unsigned *milliwatts) {
    *milliwatts = gpu->power_milliwatts;
    return result_of(gpu->power_milliwatts);
}

int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) {
    snprintf(text, size, "%s", gpu->name);
    return 0;
}

int nvmlDeviceGetCudaComputeCapability(Gpu *gpu, int *major, int *minor) {
    *major = gpu->major;
    *minor = 0;
    return 0;
}

int nvmlDeviceGetMinorNumber(Gpu *gpu, unsigned *minor) {
    *minor = gpu->number;
    return 0;
}

#ifndef OLD_DRIVER
/* The processes' ids stay 0, which is as useless as a host's ids are in a container. */
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *room, void *processes) {
    int result = *room < gpu->process_count ? INSUFFICIENT_SIZE : 0;
    *room = gpu->process_count;
    return result;
}

int nvmlDeviceGetArchitecture(Gpu *gpu, unsigned *architecture) {
    *architecture = gpu->architecture;
    return 0;
}

int nvmlGpmQueryDeviceSupport(Gpu *gpu, unsigned *version_and_support) {
    version_and_support[1] = gpu->gpm;
    return 0;
}

int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, long long *version_total_reserved_free_used) {
    version_total_reserved_free_used[4] = gpu->memory_used_bytes;
    return result_of(gpu->memory_used_bytes);
}

/* With -1 instances, the GPU is in MIG mode and has none. */
int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *current, unsigned *pending) {
    *current = *pending = gpu->mig_instances != 0;
    return 0;
}

int nvmlDeviceGetMaxMigDeviceCount(Gpu *gpu, unsigned *result) {
    *result = MAX_MIG_INSTANCES;
    return gpu->mig_instances ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *gpu, unsigned index, Gpu **handle) {
    *handle = &instances[gpu - gpus][index];
    sprintf((*handle)->uuid, "MIG-%x%xc0ffee-5555-6666-7777-888888888888", gpu->number, index);
    return (int)index < gpu->mig_instances ? 0 : NOT_FOUND;
}
#endif
