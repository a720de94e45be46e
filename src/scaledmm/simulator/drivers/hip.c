/* A stand-in for ROCm's HIP runtime. Each thread has a current device, which starts as the first, and a context is
   only a name for one. What is made on one device cannot be used on another. */
#include "stub.h"

#include <elf.h>

enum { INVALID_CONFIGURATION = 9, LDS_OF_DEVICE = 74, MOST_THREADS = 1024, NAME_OF_ARCHITECTURE = 396 };
typedef struct { Image *module; char *name; int arguments; } Function;

static int contexts[MOST_DEVICES] = {0, 1, 2, 3, 4, 5, 6, 7};
static __thread int current, depth;

/* Devices and contexts */

int hipInit(void) { return device_count ? SUCCESS : NO_DEVICE; }
int hipGetDeviceCount(int *out) { count_devices(out); return hipInit(); }
int hipDeviceGet(int *out, int index) { *out = index; return is_device(index) ? SUCCESS : INVALID_DEVICE; }
int hipDeviceGetName(char *out) { strcpy(out, "Stub GPU"); return SUCCESS; }
int hipGetDevice(int *out) { *out = current; return SUCCESS; }
int hipSetDevice(int index) { return is_device(index) ? current = index, SUCCESS : INVALID_DEVICE; }
int hipDevicePrimaryCtxRetain(int **out, int device) { *out = &contexts[device]; return SUCCESS; }
int hipCtxGetCurrent(int **out) { *out = &contexts[current]; return SUCCESS; }
int hipCtxSetCurrent(int *context) { depth += !depth; return hipSetDevice(*context); }
int hipCtxPushCurrent(int *context) { depth++; return hipSetDevice(*context); }
int hipCtxPopCurrent(void) { return depth ? depth--, SUCCESS : INVALID_CONTEXT; } /* the device stays current */
const char *hipGetErrorName(int code) { return code == OUT_OF_MEMORY ? "hipErrorOutOfMemory" : "hipErrorUnknown"; }
const char *hipGetErrorString(int code) { char *text; return asprintf(&text, "stub error %d", code) < 0 ? "" : text; }

int hipGetDeviceProperties(char *out, int index) {
  if (!is_device(index)) return INVALID_DEVICE;
  sprintf(out + NAME_OF_ARCHITECTURE, "%s:xnack-", architectures[index]);
  return hipDeviceGetName(out);
}

/* The other attributes that IREE asks for are the sizes of a workgroup, and features such as memory pools. */
int hipDeviceGetAttribute(int *out, int attribute) {
  *out = attribute == LDS_OF_DEVICE ? shared_limit : MOST_THREADS;
  return SUCCESS;
}

/* Memory, streams and events */

int hipMalloc(char **out, size_t size) { *out = 0; return size ? allocate(out, size, current) : SUCCESS; }
int hipStreamCreateWithFlags(Handle **out) { return create_handle(out, current); }

#define SAME_AS(function, name) int name() __attribute__((alias(#function)));
SAME_AS(hipMalloc, hipMallocManaged) SAME_AS(pin, hipHostMalloc) SAME_AS(device_pointer, hipHostGetDevicePointer)
SAME_AS(release, hipFree) SAME_AS(release, hipFreeAsync) SAME_AS(release, hipHostFree)
SAME_AS(register_host, hipHostRegister) SAME_AS(unregister_host, hipHostUnregister)
SAME_AS(create_pool, hipMemPoolCreate) SAME_AS(set_pool_attribute, hipMemPoolSetAttribute)
SAME_AS(allocate_from_pool, hipMallocFromPoolAsync)
SAME_AS(copy, hipMemcpy) SAME_AS(copy, hipMemcpyAsync) SAME_AS(copy, hipMemcpyHtoDAsync)
SAME_AS(fill8, hipMemsetD8Async) SAME_AS(fill16, hipMemsetD16Async) SAME_AS(fill32, hipMemsetD32Async)
SAME_AS(hipStreamCreateWithFlags, hipEventCreate) SAME_AS(hipStreamCreateWithFlags, hipEventCreateWithFlags)
SAME_AS(record_event, hipEventRecord) SAME_AS(elapsed_milliseconds, hipEventElapsedTime)
SAME_AS(synchronise, hipEventSynchronize) SAME_AS(synchronise, hipStreamSynchronize)
SAME_AS(call_back, hipLaunchHostFunc) SAME_AS(last_fault, hipDeviceSynchronize)

/* Code objects */

static size_t size_of_elf(const Elf64_Ehdr *elf) {
  const Elf64_Shdr *sections = (const void *)((const char *)elf + elf->e_shoff);
  size_t size = elf->e_shoff + elf->e_shnum * sizeof *sections;
  for (const Elf64_Shdr *section = sections; section < sections + elf->e_shnum; section++)
    if (section->sh_type != SHT_NOBITS && section->sh_offset + section->sh_size > size)
      size = section->sh_offset + section->sh_size;
  return size;
}

static char *find(char *from, char *end, const char *text) { return memmem(from, end - from, text, strlen(text)); }

int hipModuleLoadDataEx(Image **out, char *elf) {
  char target[64];
  size_t size = size_of_elf((Elf64_Ehdr *)elf);
  snprintf(target, sizeof target, "-%s", architectures[current]);
  return find(elf, elf + size, target) ? load_image(out, elf, size, current) : NO_BINARY_FOR_GPU;
}

/* Like the real runtime, it takes the number of arguments from the metadata. That is MessagePack with sorted keys, so
   a kernel's arguments come before its symbol. A string's length takes one byte, or two from 32 characters on. */
int hipModuleGetFunction(Function **out, Image *module, const char *name) {
  char *end = module->bytes + module->size, *start = module->bytes, symbol[512];
  int length = snprintf(symbol, sizeof symbol, "%s.kd", name);
  for (char *key; (key = find(start, end, ".symbol")); start = key + 1) {
    if (memcmp(key + strlen(".symbol") + (length < 32 ? 1 : 2), symbol, length)) continue;
    *(*out = malloc(sizeof(Function))) = (Function){module, strdup(name)};
    while ((start = find(start + 1, key, ".value_kind")))
      (*out)->arguments += !!memcmp(start + strlen(".value_kind") + 1, "hidden", strlen("hidden"));
    return SUCCESS;
  }
  return NOT_FOUND;
}

/* IREE asks for a kernel's LDS. The interpreter checks that against the architecture's. */
int hipFuncGetAttribute(int *out) { *out = 0; return SUCCESS; }

typedef struct { unsigned block[3]; void *extra; Function *function; unsigned grid[3]; uint64_t **parameters; unsigned lds; } KernelNode;

/* IREE gives every parameter eight bytes, of which the interpreter keeps as many as the kernel declares. */
static int prepare(Launch *out, KernelNode *node) {
  Function *function = node->function;
  unsigned *grid = node->grid, *block = node->block;
  if (!grid[0] || !grid[1] || !grid[2] || (uint64_t)grid[0] * block[0] >> 32) return INVALID_CONFIGURATION;
  if (block[0] * block[1] * block[2] > MOST_THREADS) return INVALID_CONFIGURATION;
  *out = (Launch){function->module, function->name, {grid[0], grid[1], grid[2], block[0], block[1], block[2]}, node->lds};
  for (; out->count < function->arguments; out->count++) out->values[out->count] = *node->parameters[out->count];
  return SUCCESS;
}

int hipModuleLaunchKernel(Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                          unsigned bz, unsigned lds, Handle *stream, uint64_t **parameters) {
  if (function->module->device != stream->device) return BROKEN(INVALID_HANDLE, "a kernel is on another device");
  if (current != stream->device) return BROKEN(INVALID_DEVICE, "a kernel is launched from another device");
  Launch launch;
  return prepare(&launch, &(KernelNode){{bx, by, bz}, 0, function, {gx, gy, gz}, parameters, lds}) ?: run_launch(&launch);
}

/* Graphs. The structures are those of ROCm 6 and 7. */

typedef struct { size_t x, y, z, level; int type; char *host, *device; void *array; size_t pitch, height; } Side;
typedef struct { Side from, to; size_t size; } CopyNode;
typedef struct { char *to; unsigned width; size_t height, pitch; unsigned pattern; size_t count; } FillNode;

int hipGraphAddKernelNode(Node **out, Graph *graph, Node **needs, size_t count, KernelNode *kernel) {
  Node node = {KERNEL};
  return prepare(&node.launch, kernel) ?: add_node(out, graph, needs, count, node);
}

int hipDrvGraphAddMemcpyNode(Node **out, Graph *graph, Node **needs, size_t count, CopyNode *copy) {
  char *from = (copy->from.host ?: copy->from.device) + copy->from.x;
  return add_node(out, graph, needs, count, (Node){COPY, .to = copy->to.device + copy->to.x, from, copy->size});
}

int hipGraphAddMemsetNode(Node **out, Graph *graph, Node **needs, size_t count, FillNode *fill) {
  return add_node(out, graph, needs, count, (Node){FILL, .to = fill->to, 0, fill->count * fill->width, fill->width, fill->pattern});
}

SAME_AS(create_graph, hipGraphCreate) SAME_AS(add_empty_node, hipGraphAddEmptyNode)
SAME_AS(instantiate_graph, hipGraphInstantiate) SAME_AS(launch_graph, hipGraphLaunch)

/* IREE needs the rest to exist. */

#define NOTHING(name) SAME_AS(nothing, hip##name)
NOTHING(DeviceGetUuid) NOTHING(DevicePrimaryCtxRelease) NOTHING(DeviceEnablePeerAccess) NOTHING(GetLastError)
NOTHING(EventDestroy) NOTHING(EventQuery) NOTHING(StreamDestroy) NOTHING(StreamWaitEvent) NOTHING(ModuleUnload)
NOTHING(MemPoolDestroy) NOTHING(MemPoolGetAttribute) NOTHING(MemPoolTrimTo) NOTHING(MemPrefetchAsync)
NOTHING(GraphDestroy) NOTHING(GraphExecDestroy)
int hipDeviceCanAccessPeer(int *out) { *out = 0; return SUCCESS; }

#define UNSUPPORTED(name) SAME_AS(unsupported, hip##name)
UNSUPPORTED(GraphAddEventRecordNode) UNSUPPORTED(FuncSetAttribute) UNSUPPORTED(LaunchKernel)
UNSUPPORTED(MallocAsync) UNSUPPORTED(Memset) UNSUPPORTED(MemsetAsync) UNSUPPORTED(ModuleGetGlobal)
UNSUPPORTED(ModuleLoadData)
