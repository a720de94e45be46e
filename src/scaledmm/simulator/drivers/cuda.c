/* A stand-in for NVIDIA's driver. Each thread has a stack of contexts, and most calls need one on it. */
#include "stub.h"

enum { UNSUPPORTED_PTX_VERSION = 222, DEFAULT_SHARED = 48 << 10, MAX_DYNAMIC_SHARED = 8, POOL_OF_POINTER = 17 };
typedef struct { Image *module; char *name, *header; unsigned shared_limit; } Function;

static int contexts[MOST_DEVICES]; /* each holds its device */
static __thread int *stack[16], depth;

#define DEVICE (*stack[depth - 1])
#define NEEDS_CONTEXT if (!depth) return BROKEN(INVALID_CONTEXT, "%s is called with no current context", __func__)

static int capability(int device) { return atoi(architectures[device] + strlen("sm_")); }

int cuInit(void) { return device_count ? SUCCESS : NO_DEVICE; }
int cuDriverGetVersion(int *out) { return get_driver_version(out); }
int cuDeviceGetCount(int *out) { return count_devices(out); }
int cuDeviceGet(int *out, int index) { *out = index; return is_device(index) ? SUCCESS : INVALID_DEVICE; }
int cuDeviceGetName(char *out) { strcpy(out, "Stub GPU"); return SUCCESS; }
int cuDevicePrimaryCtxRetain(int **out, int device) { *(*out = &contexts[device]) = device; return SUCCESS; }
int cuCtxGetCurrent(int **out) { *out = depth ? stack[depth - 1] : 0; return SUCCESS; }
int cuCtxPushCurrent_v2(int *context) { stack[depth++] = context; return SUCCESS; }
int cuCtxPopCurrent_v2(int **out) { NEEDS_CONTEXT; if (out) *out = stack[depth - 1]; depth--; return SUCCESS; }
int cuCtxSynchronize(void) { return last_fault(); }
int cuCtxSetCurrent(int *context) { depth -= depth > 0; return context ? cuCtxPushCurrent_v2(context) : SUCCESS; }
int cuMemPoolSetAttribute(Pool *pool, int attribute, uint64_t *value) { return set_pool_attribute(pool, attribute, value); }

int cuDeviceGetAttribute(int *out, int attribute, int device) {
  switch (attribute) {
    case 1: case 2: case 3: case 4: *out = 1024; break; /* threads in a block */
    case 10: *out = 32; break;                          /* warp size */
    case 75: *out = capability(device) / 10; break;
    case 76: *out = capability(device) % 10; break;
    case 97: *out = shared_limit; break;
    default: *out = 1;                                  /* memory pools and read-only registration, among others */
  }
  return SUCCESS;
}

int cuPointerGetAttribute(Pool **out, int attribute, char *memory) {
  if (attribute != POOL_OF_POINTER || !in_arena(memory)) return INVALID_VALUE;
  *out = allocation_of(memory)->pool;
  return SUCCESS;
}

static int error_name(int code, const char **out) { *out = code == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR"; return SUCCESS; }
static int error_text(int code, const char **out) { return asprintf((char **)out, "stub error %d", code) < 0; }
static int device_memory(char **out, size_t size) { NEEDS_CONTEXT; return allocate(out, size, DEVICE); }
static int host_memory(char **out, size_t size, unsigned flags) { NEEDS_CONTEXT; return pin(out, size, flags); }
static int free_memory(char *memory) { NEEDS_CONTEXT; return release(memory); }
static int register_memory(char *at, size_t size, unsigned flags) { NEEDS_CONTEXT; return register_host(at, size, flags); }
static int stream_or_event(Handle **out) { NEEDS_CONTEXT; return create_handle(out, DEVICE); }

/* The release of CUDA that brought a version of PTX, by the PTX manual's release notes: 12.2 for 8.2, and so on. */
static int first_reader(int major, int minor) { return (major + 4) * 1000 + (minor + (major == 8 && minor > 5)) * 10; }

static int load_module(Image **out, const char *ptx) {
  NEEDS_CONTEXT;
  int major, minor, target;
  char suffix;
  sscanf(strstr(ptx, "\n.version "), " .version %d.%d", &major, &minor);
  sscanf(strstr(ptx, "\n.target "), " .target sm_%d%c", &target, &suffix);
  if (first_reader(major, minor) > driver_version) return UNSUPPORTED_PTX_VERSION;
  if (suffix == 'a' ? target != capability(DEVICE) : target > capability(DEVICE)) return NO_BINARY_FOR_GPU;
  return load_image(out, ptx, strlen(ptx), DEVICE);
}

static int find_function(Function **out, Image *module, const char *name) {
  char start[512];
  snprintf(start, sizeof start, ".entry %s(", name);
  char *entry = strstr(module->bytes, start);
  if (!entry) return NOT_FOUND;
  *out = malloc(sizeof(Function));
  **out = (Function){module, strdup(name), strndup(entry, strcspn(entry, ")")), DEFAULT_SHARED};
  return SUCCESS;
}

static int set_attribute(Function *function, int attribute, int value) {
  if (attribute == MAX_DYNAMIC_SHARED) function->shared_limit = value;
  return value <= shared_limit ? SUCCESS : INVALID_VALUE;
}

typedef struct { Function *function; unsigned grid[3], block[3], shared; void **parameters; } KernelNode;

static int prepare(Launch *out, KernelNode *node) {
  Function *function = node->function;
  unsigned *grid = node->grid, *block = node->block;
  if (!grid[0] || !grid[1] || !grid[2] || grid[1] > 65535 || grid[2] > 65535) return INVALID_VALUE;
  if (block[0] * block[1] * block[2] > 1024 || node->shared > function->shared_limit) return INVALID_VALUE;
  *out = (Launch){function->module, function->name, {grid[0], grid[1], grid[2], block[0], block[1], block[2]}, node->shared};
  /* Like the real driver, read as many parameters as the PTX declares, each at its declared width. */
  void **next = node->parameters;
  for (char *at = function->header; (at = strstr(at + 1, ".param .")); next++)
    out->values[out->count++] = atoi(at + strlen(".param .u")) == 64 ? *(uint64_t *)*next : *(uint32_t *)*next;
  return SUCCESS;
}

static int launch_kernel(Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                         unsigned bz, unsigned shared, Handle *stream, void **parameters) {
  NEEDS_CONTEXT;
  if (function->module->device != stream->device) return BROKEN(INVALID_HANDLE, "a kernel is on another device");
  Launch launch;
  return prepare(&launch, &(KernelNode){function, {gx, gy, gz}, {bx, by, bz}, shared, parameters}) ?: run_launch(&launch);
}

static int add_kernel_node(Node **out, Graph *graph, Node **needs, size_t count, KernelNode *kernel) {
  NEEDS_CONTEXT;
  Node node = {KERNEL};
  return prepare(&node.launch, kernel) ?: add_node(out, graph, needs, count, node);
}

typedef struct { size_t x, y, z, level; int type; char *host, *device; void *array, *reserved; size_t pitch, height; } Side;
typedef struct { Side from, to; size_t size; } CopyNode;
typedef struct { char *to; size_t pitch; unsigned pattern, width; size_t count; } FillNode;

static int add_copy_node(Node **out, Graph *graph, Node **needs, size_t count, CopyNode *copy) {
  char *from = (copy->from.host ?: copy->from.device) + copy->from.x;
  return add_node(out, graph, needs, count, (Node){COPY, .to = copy->to.device + copy->to.x, from, copy->size});
}

static int add_fill_node(Node **out, Graph *graph, Node **needs, size_t count, FillNode *fill) {
  return add_node(out, graph, needs, count, (Node){FILL, .to = fill->to, 0, fill->count * fill->width, fill->width, fill->pattern});
}

int cuGetProcAddress(const char *symbol, void **out);

#define SAME(name) {#name, name}
static const struct { const char *name; void *function; } functions[] = {
    SAME(cuGetProcAddress), SAME(cuInit), SAME(cuDriverGetVersion), SAME(cuDeviceGetCount), SAME(cuDeviceGet),
    SAME(cuDeviceGetName), SAME(cuDeviceGetAttribute), SAME(cuDevicePrimaryCtxRetain), SAME(cuCtxSetCurrent),
    SAME(cuMemPoolSetAttribute), {"cuCtxPushCurrent", cuCtxPushCurrent_v2}, {"cuCtxPopCurrent", cuCtxPopCurrent_v2},
    {"cuGetErrorName", error_name}, {"cuGetErrorString", error_text},
    {"cuStreamCreate", stream_or_event}, {"cuEventCreate", stream_or_event}, {"cuEventRecord", record_event},
    {"cuEventElapsedTime", elapsed_milliseconds}, {"cuEventSynchronize", synchronise},
    {"cuStreamSynchronize", synchronise}, {"cuLaunchHostFunc", call_back},
    {"cuMemAlloc", device_memory}, {"cuMemAllocManaged", device_memory}, {"cuMemHostAlloc", host_memory},
    {"cuMemFree", free_memory}, {"cuMemFreeHost", free_memory}, {"cuMemHostRegister", register_memory},
    {"cuMemHostUnregister", unregister_host}, {"cuMemHostGetDevicePointer", device_pointer},
    {"cuMemPoolCreate", create_pool}, {"cuMemAllocFromPoolAsync", allocate_from_pool}, {"cuMemFreeAsync", release},
    {"cuMemcpyAsync", copy}, {"cuMemcpyHtoDAsync", copy},
    {"cuMemsetD8Async", fill8}, {"cuMemsetD16Async", fill16}, {"cuMemsetD32Async", fill32},
    {"cuModuleLoadDataEx", load_module}, {"cuModuleGetFunction", find_function}, {"cuFuncSetAttribute", set_attribute},
    {"cuLaunchKernel", launch_kernel}, {"cuGraphCreate", create_graph}, {"cuGraphAddEmptyNode", add_empty_node},
    {"cuGraphAddKernelNode", add_kernel_node}, {"cuGraphAddMemcpyNode", add_copy_node},
    {"cuGraphAddMemsetNode", add_fill_node}, {"cuGraphInstantiate", instantiate_graph}, {"cuGraphLaunch", launch_graph},
};

int cuGetProcAddress(const char *symbol, void **out) {
  *out = nothing;
  for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
    if (!strcmp(functions[i].name, symbol)) *out = functions[i].function;
  return SUCCESS;
}
