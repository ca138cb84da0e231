/* Stands in for libnvidia-ml.so.1, so that the real pynvml binding can be tested without a GPU.
 *
 * GPUs 0 and 1 have every field. GPU 2 is split into two MIG instances. GPU 3 has only a
 * temperature. FAKE_NVML holds words that change this, and is read at every call:
 *   unloaded, hang-init   nvmlInit fails, or never returns
 *   lost, hang            GPU 1 is lost, or a call to it never returns
 *   slow                  a call takes 20 ms, under the library's lock
 *   idle, mixed           GPU 0 is idle; GPU 3 is another model
 * With -DOLD_DRIVER, the newer functions are left out.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, UNLOADED = 9, LOST = 15, VERSION = 25 };
enum { GPUS = 4, SPLIT = 2, BARE = 3, FIRST_INSTANCE = 4 };
#define GIB (1ULL << 30)
typedef unsigned int uint;
typedef unsigned long long ull;
typedef const int *Device;

static const int devices[] = {0, 1, 2, 3, 4, 5};
static const char *uuids[] = {"GPU-aaaa0000-1", "GPU-aaaa1111-1", "GPU-cccc2222-1",
                              "GPU-dddd3333-1", "MIG-eeee4444-1", "MIG-ffff5555-1"};
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char words[256];

/* Tests change the words through this, since setenv() races with getenv(). */
void fake(const char *text) { snprintf(words, sizeof words, "%s", text); }
__attribute__((constructor)) static void load(void) { fake(getenv("FAKE_NVML") ?: ""); }
static int says(const char *word) { return strstr(words, word) != NULL; }

static int enter(Device device) {
  pthread_mutex_lock(&lock);
  if (says("slow")) usleep(20000);
  pthread_mutex_unlock(&lock);
  while (*device == 1 && says("hang")) usleep(10000);
  return *device == 1 && says("lost") ? LOST : OK;
}
#define NEEDS(condition) { int status = enter(d); if (status) return status; if (!(condition)) return NOT_SUPPORTED; }
#define WHOLE (*d < BARE)

int nvmlInitWithFlags(uint flags) {
  while (says("hang-init")) usleep(10000);
  return says("unloaded") ? UNLOADED : enter(devices);
}
const char *nvmlErrorString(int code) { return "fake"; }
int nvmlDeviceGetCount_v2(uint *count) { *count = GPUS; return OK; }
int nvmlDeviceGetHandleByIndex_v2(uint index, Device *d) { *d = devices + index; return index == 1 && says("lost") ? LOST : OK; }
int nvmlDeviceGetUUID(Device d, char *text, uint size) { snprintf(text, size, "%s", uuids[*d]); return OK; }
int nvmlDeviceGetName(Device d, char *text, uint size) {
  snprintf(text, size, *d >= FIRST_INSTANCE ? "Fake A MIG 1g.10gb" : *d == BARE && says("mixed") ? "Fake B" : "Fake A");
  return OK;
}
int nvmlDeviceGetMigMode(Device d, uint *now, uint *next) { *now = *next = *d == SPLIT; return WHOLE ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetMaxMigDeviceCount(Device d, uint *count) { *count = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device d, uint slot, Device *instance) {
  *instance = devices + FIRST_INSTANCE + (slot == 2);
  return slot == 0 || slot == 2 ? OK : NOT_FOUND;
}
int nvmlDeviceGetGpuInstanceId(Device d, uint *id) { *id = *d + 3; return OK; }
int nvmlDeviceGetComputeInstanceId(Device d, uint *id) { *id = 0; return OK; }

int nvmlDeviceGetUtilizationRates(Device d, uint rates[2]) {
  NEEDS(*d < SPLIT) rates[0] = says("idle") ? 0 : 80; rates[1] = 30; return OK;
}
int nvmlDeviceGetMemoryInfo(Device d, ull total_free_used[3]) {
  NEEDS(*d < SPLIT) total_free_used[0] = 80 * GIB; total_free_used[1] = 59 * GIB; total_free_used[2] = 21 * GIB; return OK;
}
int nvmlDeviceGetPowerUsage(Device d, uint *milliwatts) { NEEDS(WHOLE) *milliwatts = 250500; return OK; }
int nvmlDeviceGetTotalEnergyConsumption(Device d, ull *millijoules) { NEEDS(WHOLE) *millijoules = 9000000000500ULL; return OK; }
int nvmlDeviceGetTemperature(Device d, uint sensor, uint *celsius) { NEEDS(*d <= BARE) *celsius = 61; return OK; }
int nvmlDeviceGetClockInfo(Device d, uint clock, uint *megahertz) { NEEDS(WHOLE) *megahertz = clock == 1 ? 1980 : 2619; return OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(Device d, ull *bits) { NEEDS(WHOLE) *bits = 0x1 | 0x4; return OK; }
int nvmlDeviceGetTotalEccErrors(Device d, uint kind, uint counter, ull *errors) { NEEDS(WHOLE) *errors = kind ? 0 : 3; return OK; }

#ifndef OLD_DRIVER
typedef struct { uint version; ull total, reserved, free, used; } Memory;
typedef struct { uint version, sensor; int celsius; } Temperature;
typedef struct { uint pid; ull used; uint gpu_instance, compute_instance; } Process;

int nvmlDeviceGetMemoryInfo_v2(Device d, Memory *memory) {
  NEEDS(*d < SPLIT || *d >= FIRST_INSTANCE)
  if (memory->version != (sizeof(Memory) | 2 << 24)) return VERSION;
  *memory = *d < SPLIT ? (Memory){0, 80 * GIB, GIB, 59 * GIB, 20 * GIB} : (Memory){0, 10 * GIB, 0, 9 * GIB, GIB};
  return OK;
}
int nvmlDeviceGetTemperatureV(Device d, Temperature *reading) { NEEDS(*d <= BARE) reading->celsius = 61; return OK; }
int nvmlDeviceGetCurrentClocksEventReasons(Device d, ull *bits) { return nvmlDeviceGetCurrentClocksThrottleReasons(d, bits); }
int nvmlDeviceGetComputeRunningProcesses_v3(Device d, uint *count, Process *processes) {
  NEEDS(*d < SPLIT)
  int fits = *count >= 2;
  *count = 2;
  if (!fits) return TOO_SMALL;
  processes[0] = (Process){getpid() + 1, 7 * GIB};
  processes[1] = (Process){getpid(), *d ? ~0ULL : 5 * GIB}; /* All ones is "not available". */
  return OK;
}
#endif
