/* What the stand-ins for NVIDIA's and AMD's drivers share. machine.py describes the machine in the environment.

   Memory comes from one arena, which the interpreters' process maps too, and each launch is a message to that process.
   Work runs at once, so a stream or an event only has to know its device. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

/* Both vendors use these numbers. */
enum {
  SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201,
  NO_BINARY_FOR_GPU = 209, INVALID_HANDLE = 400, NOT_FOUND = 500, ALREADY_REGISTERED = 712, NOT_REGISTERED = 713,
  LAUNCH_FAILED = 719, NOT_SUPPORTED = 801,
};
enum { WRITE_COMBINED = 4, READ_ONLY = 8, RELEASE_THRESHOLD = 4 };
enum { ALIGNMENT = 256, MOST_DEVICES = 8, MOST_REGISTERED = 256, HOST = 254 };

/* The arena's first word counts the bytes used. After the arena comes a byte for each of its bytes: 0 if it is free,
   and otherwise 1 more than its owner, which is a device or HOST. */
#define ARENA ((char *)((size_t)1 << 37))
#define ARENA_SIZE ((size_t)1 << 37)

/* Its second word counts the bytes allocated now. A process that dies frees none, so this limit protects the host. */
#define ALLOCATED ((size_t *)ARENA + 1)
#define CAPACITY ((size_t)2 << 30)

typedef struct { int device; size_t used, mapped, threshold; } Pool;
typedef struct { size_t size; int owner; unsigned flags; Pool *pool; } Allocation; /* lies just before its memory */
typedef struct { int device; double seconds; } Handle;                             /* a stream or an event */
typedef struct { char *bytes; size_t size; int device; } Image;

static char *architectures[MOST_DEVICES]; /* such as sm_90 or gfx942 */
static int device_count, driver_version, shared_limit, log_file;
static Pool pools[4 * MOST_DEVICES];
static int pool_count, fault;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Tests read these lines. One that starts with "broken" fails the test, even if the caller ignores the status. */
#define NOTE(format, ...) dprintf(log_file, format "\n", ##__VA_ARGS__)
#define BROKEN(status, format, ...) (NOTE("broken " format, ##__VA_ARGS__), status)

__attribute__((constructor)) static void start(void) {
  for (char *name = strtok(strdup(getenv("STUB_GPUS")), " "); name; name = strtok(0, " "))
    architectures[device_count++] = name;
  driver_version = atoi(getenv("STUB_DRIVER_VERSION")), shared_limit = atoi(getenv("STUB_SHARED_BYTES"));
  log_file = open(getenv("STUB_LOG"), O_WRONLY | O_APPEND | O_CLOEXEC);
  int file = open(getenv("STUB_ARENA"), O_RDWR);
  if (mmap(ARENA, 2 * ARENA_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED_NOREPLACE, file, 0) != ARENA) abort();
  close(file);
}

static int last_fault(void) { return fault; }
static int nothing(void) { return SUCCESS; }
static int unsupported(void) { return NOT_SUPPORTED; }
static int count_devices(int *out) { *out = device_count; return SUCCESS; }
static int get_driver_version(int *out) { *out = driver_version; return SUCCESS; }
static int is_device(int index) { return index >= 0 && index < device_count; }

/* Memory */

static char *reserve(size_t size) {
  size_t taken = (size / ALIGNMENT + 2) * ALIGNMENT;
  size_t start = __atomic_fetch_add((size_t *)ARENA, taken, __ATOMIC_SEQ_CST) + 2 * ALIGNMENT;
  return start + taken > ARENA_SIZE ? 0 : ARENA + start;
}

static int in_arena(const char *memory) { return memory >= ARENA && memory < ARENA + ARENA_SIZE; }
static int owner_of(const char *memory) { return in_arena(memory) ? (uint8_t)memory[ARENA_SIZE] - 1 : HOST; }
static Allocation *allocation_of(char *memory) { return (Allocation *)memory - 1; }

/* New memory holds NaNs, and a gap follows it, so that a kernel that strays gives itself away. */
static int allocate(char **out, size_t size, int owner) {
  if (!size) return INVALID_VALUE;
  if (*ALLOCATED + size > CAPACITY || !(*out = reserve(size))) return OUT_OF_MEMORY;
  __atomic_fetch_add(ALLOCATED, size, __ATOMIC_SEQ_CST);
  *allocation_of(*out) = (Allocation){size, owner};
  memset(*out, 0xFF, size);
  memset(*out + ARENA_SIZE, owner + 1, size);
  if (owner != HOST) NOTE("allocate %zu %d", size, owner);
  return SUCCESS;
}

static void clear(char *memory, size_t size) {
  size_t page = getpagesize(), head = -(size_t)memory % page;
  size_t whole = size > head ? (size - head) / page * page : 0;
  if (!whole) head = 0;
  madvise(memory + head, whole, MADV_REMOVE);
  memset(memory, 0, head), memset(memory + head + whole, 0, size - head - whole);
}

static int release(char *memory) {
  if (!memory) return SUCCESS;
  if (!in_arena(memory) || owner_of(memory) < 0) return BROKEN(INVALID_VALUE, "memory is freed twice");
  Allocation allocation = *allocation_of(memory);
  if (allocation.pool) __atomic_fetch_sub(&allocation.pool->used, allocation.size, __ATOMIC_SEQ_CST);
  __atomic_fetch_sub(ALLOCATED, allocation.size, __ATOMIC_SEQ_CST);
  clear(memory, allocation.size), clear(memory + ARENA_SIZE, allocation.size);
  if (allocation.owner != HOST) NOTE("free %zu %d", allocation.size, allocation.owner);
  return SUCCESS;
}

static int pin(char **out, size_t size, unsigned flags) {
  NOTE("%s %zu", flags & WRITE_COMBINED ? "pin_write_combined" : "pin", size);
  return allocate(out, size, HOST);
}

static int is_live(const char *memory, size_t size) {
  return !size || (owner_of(memory) >= 0 && owner_of(memory + size - 1) == owner_of(memory));
}

static int copy(char *to, const char *from, size_t size) {
  if (!is_live(to, size) || !is_live(from, size)) return BROKEN(INVALID_VALUE, "a copy strays");
  int up = owner_of(from) == HOST, down = owner_of(to) == HOST;
  NOTE("%s %zu", up == down ? "copy" : up ? "upload" : "download", size);
  memmove(to, from, size);
  return SUCCESS;
}

#define FILL(bits)                                                                            \
  static int fill##bits(uint##bits##_t *to, uint##bits##_t value, size_t count) {             \
    if (!is_live((char *)to, count * bits / 8)) return BROKEN(INVALID_VALUE, "a fill strays"); \
    while (count--) *to++ = value;                                                            \
    return SUCCESS;                                                                           \
  }
FILL(8) FILL(16) FILL(32)

static int device_pointer(void **out, void *host) { *out = host; return SUCCESS; }

/* Host registration: no range twice, and no read-only pages unless the caller says that they are. */

static struct { char *start; size_t size; } registered[MOST_REGISTERED];

static int is_writable(char *memory) {
  int ends[2];
  if (pipe(ends)) abort();
  int writable = write(ends[1], memory, 1) == 1 && read(ends[0], memory, 1) == 1;
  close(ends[0]), close(ends[1]);
  return writable;
}

static int register_host(char *start, size_t size, unsigned flags) {
  if (!size || (!(flags & READ_ONLY) && !is_writable(start))) return INVALID_VALUE;
  int status = SUCCESS, spare = -1;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < MOST_REGISTERED; i++) {
    if (!registered[i].size) spare = i;
    else if (start < registered[i].start + registered[i].size && registered[i].start < start + size)
      status = ALREADY_REGISTERED;
  }
  if (spare < 0) status = OUT_OF_MEMORY;
  if (!status) registered[spare].start = start, registered[spare].size = size;
  pthread_mutex_unlock(&lock);
  NOTE("register %zu %d", size, status);
  return status;
}

static int unregister_host(char *start) {
  for (int i = 0; i < MOST_REGISTERED; i++)
    if (registered[i].size && registered[i].start == start) return registered[i].size = 0, SUCCESS;
  return NOT_REGISTERED;
}

/* Pools: at each synchronisation, a pool unmaps what it holds beyond its release threshold. */

static int create_pool(Pool **out, const int *properties) {
  *out = &pools[__atomic_fetch_add(&pool_count, 1, __ATOMIC_SEQ_CST)];
  (*out)->device = properties[3];
  return SUCCESS;
}

static int set_pool_attribute(Pool *pool, int attribute, uint64_t *value) {
  if (attribute == RELEASE_THRESHOLD) pool->threshold = *value;
  return SUCCESS;
}

static int allocate_from_pool(char **out, size_t size, Pool *pool) {
  int status = allocate(out, size, pool->device);
  if (status) return status;
  allocation_of(*out)->pool = pool;
  size_t used = __atomic_add_fetch(&pool->used, size, __ATOMIC_SEQ_CST);
  if (used > pool->mapped) pool->mapped = used;
  return SUCCESS;
}

static int synchronise(void) {
  for (Pool *pool = pools; pool < pools + pool_count; pool++)
    if (pool->mapped > pool->used && pool->mapped > pool->threshold)
      NOTE("unmap %zu", pool->mapped - pool->used), pool->mapped = pool->used;
  return SUCCESS;
}

/* Streams, events and launches */

static int create_handle(Handle **out, int device) {
  *(*out = malloc(sizeof(Handle))) = (Handle){device};
  return SUCCESS;
}

static int record_event(Handle *event, Handle *stream) {
  if (stream && event->device != stream->device) return BROKEN(INVALID_HANDLE, "an event is on another device");
  NOTE("event"); /* IREE ends each submission with one, and the host waits for it */
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  event->seconds = now.tv_sec + now.tv_nsec / 1e9;
  return SUCCESS;
}

static int elapsed_milliseconds(float *out, Handle *start, Handle *end) {
  *out = 1e3 * (end->seconds - start->seconds);
  return SUCCESS;
}

static int call_back(Handle *stream, void (*function)(void *), void *data) { function(data); return SUCCESS; }

static int load_image(Image **out, const void *bytes, size_t size, int device) {
  *(*out = malloc(sizeof(Image))) = (Image){memcpy(reserve(size + 1), bytes, size), size, device};
  return SUCCESS;
}

/* `shape` is the grid and then the block. */
typedef struct { Image *image; const char *name; unsigned shape[6], shared_bytes; int count; uint64_t values[512]; } Launch;

/* Returns when the kernel has run. */
static int run_launch(const Launch *launch) {
  Image *image = launch->image;
  struct sockaddr_un address = {AF_UNIX};
  strncpy(address.sun_path, getenv("STUB_SOCKET"), sizeof address.sun_path - 1);
  int server = socket(AF_UNIX, SOCK_STREAM, 0);
  if (connect(server, (struct sockaddr *)&address, sizeof address)) abort();
  NOTE("launch %s %d", launch->name, image->device);
  dprintf(server, "%s %d %zu %zu", launch->name, image->device, (size_t)(image->bytes - ARENA), image->size);
  dprintf(server, " %u", launch->shared_bytes);
  for (int i = 0; i < 6; i++) dprintf(server, " %u", launch->shape[i]);
  for (int i = 0; i < launch->count; i++) dprintf(server, " %zu", (size_t)launch->values[i]);
  dprintf(server, "\n");
  char done;
  int status = read(server, &done, 1) == 1 ? SUCCESS : (fault = LAUNCH_FAILED);
  close(server);
  return status;
}

#include "graphs.h"
