/* NVIDIA's driver, with enough of its runtime library for PyTorch to make CUDA tensors and copy them. It is preloaded.

   PyTorch's own kernels do not run. Its copies within a device wait until it synchronises, as on a busy stream. */
#include "cuda.c"

enum { DEVICE_TO_DEVICE = 3, MOST_QUEUED = 1024, MAJOR_OFFSET = 360, PROPERTIES_SIZE = 512 };
static struct { char *to, *from; size_t size; } queue[MOST_QUEUED];
static int queued;

int cudaStreamSynchronize(void) {
  pthread_mutex_lock(&lock);
  for (int i = 0; i < queued; i++) copy(queue[i].to, queue[i].from, queue[i].size);
  queued = 0;
  pthread_mutex_unlock(&lock);
  return SUCCESS;
}

int cudaMemcpyAsync(char *to, char *from, size_t size, int kind) {
  if (kind != DEVICE_TO_DEVICE || queued == MOST_QUEUED) return cudaStreamSynchronize(), copy(to, from, size);
  pthread_mutex_lock(&lock);
  queue[queued].to = to, queue[queued].from = from, queue[queued++].size = size;
  pthread_mutex_unlock(&lock);
  return SUCCESS;
}

int cudaGetDevice(int *out) { *out = depth ? DEVICE : 0; return SUCCESS; }

int cudaSetDevice(int device) {
  int *context;
  cuDevicePrimaryCtxRetain(&context, device);
  return cuCtxSetCurrent(context);
}

int cudaGetDeviceProperties(char *out, int device) {
  memset(out, 0, PROPERTIES_SIZE);
  cuDeviceGetName(out);
  memcpy(out + MAJOR_OFFSET, (int[]){capability(device) / 10, capability(device) % 10}, 2 * sizeof(int));
  return SUCCESS;
}

int cudaMalloc(char **out, size_t size) { return allocate(out, size, depth ? DEVICE : 0); }
int cudaFree(char *memory) { return cudaStreamSynchronize(), release(memory); }
int cudaGetDeviceCount(int *out) { return count_devices(out); }
int cudaDriverGetVersion(int *out) { return get_driver_version(out); }
int cudaDeviceSynchronize(void) { return cudaStreamSynchronize(); }
int cudaEventCreateWithFlags(Handle **out) { return create_handle(out, 0); }
int cudaEventRecord(Handle *event) { return record_event(event, 0); }
int cudaEventRecordWithFlags(Handle *event) { return record_event(event, 0); }
int cudaEventSynchronize(void) { return cudaStreamSynchronize(); }
int cudaEventElapsedTime(float *out, Handle *start, Handle *end) { return elapsed_milliseconds(out, start, end); }
int cudaEventQuery(void) { return SUCCESS; }
int cudaEventDestroy(void) { return SUCCESS; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0, *greatest = -1; return SUCCESS; }
int cudaStreamCreateWithPriority(Handle **out) { return create_handle(out, 0); }
int cudaStreamIsCapturing(void *stream, int *out) { *out = 0; return SUCCESS; }
int cudaStreamGetCaptureInfo(void *stream, int *out) { *out = 0; return SUCCESS; }
int cudaThreadExchangeStreamCaptureMode(void) { return SUCCESS; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0, *active = 1; return SUCCESS; }

static __thread int last_error;
int cudaLaunchKernel(void) { return last_error = NOT_SUPPORTED; }
int __cudaLaunchKernel(void) { return cudaLaunchKernel(); }
int cudaGetLastError(void) { int error = last_error; last_error = SUCCESS; return error; }

int cudaGetDriverEntryPointByVersion(const char *symbol, void **out, unsigned version, uint64_t flags, int *status) {
  if (status) *status = SUCCESS;
  if (strcmp(symbol, "cuDevicePrimaryCtxGetState")) return cuGetProcAddress(symbol, out);
  *out = cuDevicePrimaryCtxGetState;
  return SUCCESS;
}
