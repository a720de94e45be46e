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
SAME_AS(call_back, hipLaunchHostFunc)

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

/* IREE gives every parameter eight bytes, of which the interpreter keeps as many as the kernel declares. */
int hipModuleLaunchKernel(Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                          unsigned bz, unsigned lds, Handle *stream, uint64_t **parameters) {
  if (function->module->device != stream->device) return BROKEN(INVALID_HANDLE, "a kernel is on another device");
  if (current != stream->device) return BROKEN(INVALID_DEVICE, "a kernel is launched from another device");
  if (!gx || !gy || !gz || bx * by * bz > MOST_THREADS || (uint64_t)gx * bx >> 32) return INVALID_CONFIGURATION;
  uint64_t values[512];
  for (int i = 0; i < function->arguments; i++) values[i] = *parameters[i];
  unsigned shape[] = {gx, gy, gz, bx, by, bz};
  return launch(function->module, function->name, shape, lds, values, function->arguments);
}

/* IREE needs the rest to exist. */

#define NOTHING(name) SAME_AS(nothing, hip##name)
NOTHING(DeviceGetUuid) NOTHING(DevicePrimaryCtxRelease) NOTHING(DeviceEnablePeerAccess) NOTHING(GetLastError)
NOTHING(EventDestroy) NOTHING(EventQuery) NOTHING(StreamDestroy) NOTHING(StreamWaitEvent) NOTHING(ModuleUnload)
NOTHING(MemPoolDestroy) NOTHING(MemPoolGetAttribute) NOTHING(MemPoolTrimTo) NOTHING(MemPrefetchAsync)
int hipDeviceCanAccessPeer(int *out) { *out = 0; return SUCCESS; }

#define UNSUPPORTED(name) SAME_AS(unsupported, hip##name)
UNSUPPORTED(GraphCreate) UNSUPPORTED(GraphDestroy) UNSUPPORTED(GraphInstantiate) UNSUPPORTED(GraphLaunch)
UNSUPPORTED(GraphExecDestroy) UNSUPPORTED(GraphAddEmptyNode) UNSUPPORTED(GraphAddEventRecordNode)
UNSUPPORTED(GraphAddKernelNode) UNSUPPORTED(GraphAddMemsetNode) UNSUPPORTED(FuncSetAttribute) UNSUPPORTED(LaunchKernel)
UNSUPPORTED(MallocAsync) UNSUPPORTED(Memset) UNSUPPORTED(MemsetAsync) UNSUPPORTED(ModuleGetGlobal)
UNSUPPORTED(ModuleLoadData)
