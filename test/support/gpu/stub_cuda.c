/* A stand-in for NVIDIA's driver. Memory comes from one arena, and each launch goes to a forked
   process that shares the arena: a Python callback would wait for the lock that IREE's caller holds. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, LAUNCH_FAILED = 719, NOT_SUPPORTED = 801 };
enum { ALIGNMENT = 256, DEFAULT_SHARED = 48 << 10, MAX_DYNAMIC_SHARED_ATTRIBUTE = 8 };
typedef struct { char *ptx, *name, *header; unsigned shared_limit; } Function;

/* Set by the test. A capability of 0 means that there is no GPU. */
int stub_capability, stub_shared_limit, stub_socket;

/* Read by the test. `stub_live` has a 1 for each byte of the arena that is allocated. */
const size_t stub_size = (size_t)1 << 30;
char *stub_arena, *stub_live;
size_t stub_largest;

static size_t used = ALIGNMENT;

__attribute__((constructor)) static void map_arena(void) {
  stub_arena = mmap(0, 2 * stub_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  stub_live = stub_arena + stub_size;
}

static char *reserve(size_t size) {
  return stub_arena + __atomic_fetch_add(&used, (size / ALIGNMENT + 2) * ALIGNMENT, __ATOMIC_SEQ_CST);
}

/* New memory holds NaNs, and a gap follows it, so that a kernel that strays gives itself away. */
static int allocate(char **out, size_t size) {
  size_t start = reserve(size) - stub_arena;
  if (start + size > stub_size) return OUT_OF_MEMORY;
  if (size > stub_largest) stub_largest = size;
  *out = memset(stub_arena + start, 0xFF, size);
  memset(stub_live + start, 1, size);
  return SUCCESS;
}

static int release(char *memory) {
  char *live = stub_live + (memory - stub_arena);
  if (memory) memset(live, 0, strlen(live));
  return SUCCESS;
}

int cuInit(void) { return stub_capability ? SUCCESS : NO_DEVICE; }
int cuDeviceGet(int *out) { *out = 1; return SUCCESS; }
int cuDeviceGetName(char *out) { strcpy(out, "Stub GPU"); return SUCCESS; }

int cuDeviceGetAttribute(int *out, int attribute) {
  switch (attribute) {
    case 1: case 2: case 3: case 4: *out = 1024; break; /* threads in a block */
    case 10: *out = 32; break;                          /* warp size */
    case 75: *out = stub_capability / 10; break;
    case 76: *out = stub_capability % 10; break;
    case 97: *out = stub_shared_limit; break;
    case 115: *out = 0; break;                          /* memory pools */
    default: *out = 1;
  }
  return SUCCESS;
}

static int nothing(void) { return SUCCESS; }
static int unsupported(void) { return NOT_SUPPORTED; }
static int handle(void **out) { *out = calloc(1, 8); return SUCCESS; }
static int version(int *out) { *out = 13000; return SUCCESS; }
static int error_text(int code, const char **out) { *out = "stub driver error"; return SUCCESS; }
static int alias(void **out, void *host) { *out = host; return SUCCESS; }
static int copy(void *to, void *from, size_t size) { memmove(to, from, size); return SUCCESS; }
static int call_back(void *stream, void (*function)(void *), void *data) { function(data); return SUCCESS; }

static int load(char **out, const char *ptx) {
  *out = strcpy(reserve(strlen(ptx) + 1), ptx);
  return SUCCESS;
}

#define FILL(bits) \
  static int fill##bits(uint##bits##_t *to, uint##bits##_t value, size_t count) { \
    while (count--) *to++ = value; \
    return SUCCESS; \
  }
FILL(8) FILL(16) FILL(32)

static int find_function(Function **out, char *ptx, const char *name) {
  char start[512];
  snprintf(start, sizeof start, ".entry %s(", name);
  char *entry = strstr(ptx, start);
  if (!entry) return INVALID_VALUE;
  *out = malloc(sizeof(Function));
  **out = (Function){ptx, strdup(name), strndup(entry, strcspn(entry, ")")), DEFAULT_SHARED};
  return SUCCESS;
}

static int set_attribute(Function *function, int attribute, int value) {
  if (attribute == MAX_DYNAMIC_SHARED_ATTRIBUTE) function->shared_limit = value;
  return value <= stub_shared_limit ? SUCCESS : INVALID_VALUE;
}

static int launch(Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                  unsigned shared, void *stream, void **parameters) {
  if (!gx || !gy || !gz || gy > 65535 || gz > 65535 || bx * by * bz > 1024 || shared > function->shared_limit)
    return INVALID_VALUE;
  dprintf(stub_socket, "%s %zu %u %u %u %u %u %u %u", function->name, (size_t)function->ptx, gx, gy, gz, bx, by, bz,
          shared);
  /* Like the real driver, read as many parameters as the PTX declares, each at its declared width. */
  for (char *at = function->header; (at = strstr(at + 1, ".param .")); parameters++)
    dprintf(stub_socket, " %zu", atoi(at + 9) == 64 ? *(size_t *)*parameters : *(unsigned *)*parameters);
  dprintf(stub_socket, "\n");
  char done;
  return read(stub_socket, &done, 1) == 1 ? SUCCESS : LAUNCH_FAILED;
}

int cuGetProcAddress(const char *symbol, void **out);

static const struct { const char *name; void *function; } functions[] = {
    {"cuGetProcAddress", cuGetProcAddress}, {"cuInit", cuInit}, {"cuDriverGetVersion", version},
    {"cuDeviceGetCount", cuDeviceGet}, {"cuDeviceGet", cuDeviceGet}, {"cuDeviceGetName", cuDeviceGetName},
    {"cuDeviceGetAttribute", cuDeviceGetAttribute}, {"cuGetErrorName", error_text}, {"cuGetErrorString", error_text},
    {"cuDevicePrimaryCtxRetain", handle}, {"cuStreamCreate", handle}, {"cuEventCreate", handle},
    {"cuMemAlloc", allocate}, {"cuMemAllocManaged", allocate}, {"cuMemHostAlloc", allocate},
    {"cuMemFree", release}, {"cuMemFreeHost", release}, {"cuMemHostRegister", unsupported},
    {"cuMemHostGetDevicePointer", alias}, {"cuMemcpyAsync", copy}, {"cuMemcpyHtoDAsync", copy},
    {"cuMemsetD8Async", fill8}, {"cuMemsetD16Async", fill16}, {"cuMemsetD32Async", fill32},
    {"cuLaunchHostFunc", call_back}, {"cuModuleLoadDataEx", load}, {"cuModuleGetFunction", find_function},
    {"cuFuncSetAttribute", set_attribute}, {"cuLaunchKernel", launch}, {"cuGraphCreate", unsupported},
};

int cuGetProcAddress(const char *symbol, void **out) {
  *out = nothing;
  for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
    if (!strcmp(functions[i].name, symbol)) *out = functions[i].function;
  return SUCCESS;
}
