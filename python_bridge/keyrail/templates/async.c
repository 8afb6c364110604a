// The asynchronous device "acme" for Keyrail. Build it and try it:
//
//   cc -std=c11 -shared -fPIC -I"$(keyrail include-dir)" acme.c -o acme.so
//   KEYRAIL_PLUGIN_PATH="$PWD" keyrail check acme
//
// Kernels and copies only queue their work on a stream, so a failure of that work comes late: the
// next wait reports it. Here each stream is a thread: put your driver's calls in its place.

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "keyrail/keyrail.h"

static const KrApi* api;  // Keyrail's functions. A plugin links no library of Keyrail's.

// ---- The stand-in for a driver.

typedef struct Stream Stream;
typedef struct Task Task;

// The moment at which a stream has finished its first `position` tasks.
typedef struct Event {
  Stream* stream;
  uint64_t position;
} Event;

// It holds addresses and numbers, because a kernel's tensors may be gone when it runs. Keyrail
// keeps their memory alive.
struct Task {
  void (*run)(const Task* task);
  void* out;
  const void* in[2];
  int64_t count, limit;
  Event awaited;
  Task* next;
};

struct Stream {
  Task *first, *last;  // `lock` guards these and `closed`.
  bool closed;
  _Atomic uint64_t queued, finished;
  atomic_int users;  // Its thread and its events, which may outlive `stream_destroy`.
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static atomic_bool bad_index;  // A task has failed, and no wait has reported that yet.

static KrError* no_memory(void) {
  return api->error_new(KR_ERROR_MEMORY, "acme is out of memory", NULL);
}

static void drop(Stream* stream) {
  if (--stream->users == 0) free(stream);
}

static Event end_of(Stream* stream) { return (Event){stream, stream->queued}; }

static void wait_for(Event event) {
  pthread_mutex_lock(&lock);
  while (event.stream->finished < event.position) pthread_cond_wait(&changed, &lock);
  pthread_mutex_unlock(&lock);
}

static KrError* push(Stream* stream, Task task) {
  Task* queued = malloc(sizeof task);
  if (!queued) return no_memory();
  *queued = task;
  pthread_mutex_lock(&lock);
  *(stream->first ? &stream->last->next : &stream->first) = queued;
  stream->last = queued;
  ++stream->queued;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
  return NULL;
}

static void* serve(void* handle) {
  Stream* stream = handle;
  pthread_mutex_lock(&lock);
  while (stream->first || !stream->closed) {
    Task* task = stream->first;
    if (!task) {
      pthread_cond_wait(&changed, &lock);
      continue;
    }
    stream->first = task->next;
    pthread_mutex_unlock(&lock);
    task->run(task);
    free(task);
    pthread_mutex_lock(&lock);
    ++stream->finished;
    pthread_cond_broadcast(&changed);
  }
  pthread_mutex_unlock(&lock);
  drop(stream);
  return NULL;
}

// ---- Streams and events. Any thread may call these, and several may at once.

static KrError* stream_create(const KrDevice* device, void** handle) {
  (void)device;  // `device->index` says which one, if you have several.
  Stream* stream = calloc(1, sizeof *stream);
  if (!stream) return no_memory();
  stream->users = 1;
  pthread_t thread;
  if (pthread_create(&thread, NULL, serve, stream) != 0) {
    free(stream);
    return no_memory();
  }
  pthread_detach(thread);
  *handle = stream;
  return NULL;
}

// What is queued still has to run.
static void stream_destroy(const KrDevice* device, void* stream) {
  (void)device;
  pthread_mutex_lock(&lock);
  ((Stream*)stream)->closed = true;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
}

static void run_wait(const Task* task) {
  wait_for(task->awaited);
  drop(task->awaited.stream);
}

// The stream waits, and the caller does not. The event may be destroyed before then.
static KrError* stream_wait(const KrDevice* device, void* stream, void* handle) {
  (void)device;
  const Event* event = handle;
  ++event->stream->users;
  KrError* error = push(stream, (Task){.run = run_wait, .awaited = *event});
  if (error) drop(event->stream);
  return error;
}

static KrError* event_record(const KrDevice* device, void* stream, void** handle) {
  (void)device;
  Event* event = *handle = malloc(sizeof *event);
  if (!event) return no_memory();
  *event = end_of(stream);
  ++event->stream->users;
  return NULL;
}

static int32_t event_done(const KrDevice* device, void* handle) {
  (void)device;
  const Event* event = handle;
  return event->stream->finished >= event->position;
}

// Waits, and then reports a late failure, once.
static KrError* event_synchronize(const KrDevice* device, void* event) {
  (void)device;
  wait_for(*(Event*)event);
  if (!atomic_exchange(&bad_index, false)) return NULL;
  return api->error_new(KR_ERROR_INDEX, "an earlier gather on acme had a bad index", NULL);
}

static void event_destroy(const KrDevice* device, void* event) {
  (void)device;
  drop(((Event*)event)->stream);
  free(event);
}

// ---- Memory. A handle can be any pointer-sized token: Keyrail never looks inside it.

static KrError* allocate(const KrDevice* device, uint64_t nbytes, void** handle) {
  (void)device;
  *handle = malloc(nbytes);
  return *handle ? NULL : no_memory();
}

// No queued work uses the block any more.
static void release(const KrDevice* device, void* handle, uint64_t nbytes) {
  (void)device, (void)nbytes;
  free(handle);
}

static void run_copy(const Task* task) { memcpy(task->out, task->in[0], task->count); }

// A side whose `device` is NULL is host memory, which the caller may use as soon as this returns.
static KrError* copy(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* stream) {
  KrError* error = push(stream, (Task){.run = run_copy,
                                       .out = (char*)to->handle + to->offset,
                                       .in = {(char*)from->handle + from->offset},
                                       .count = (int64_t)nbytes});
  if (error) return error;
  Event copied = end_of(stream);
  if (!to->device) return event_synchronize(from->device, &copied);
  if (!from->device) wait_for(copied);
  return NULL;
}

// ---- Kernels. Keyrail has checked the shapes and allocated the result.

static void* elements(KrValue value) {
  return (char*)value.as.tensor->dl.data + value.as.tensor->dl.byte_offset;
}

static void run_add(const Task* task) {
  const float *a = task->in[0], *b = task->in[1];
  for (int64_t i = 0; i < task->count; ++i) ((float*)task->out)[i] = a[i] + b[i];
}

// add(Operand x1, Operand x2) -> Tensor
static KrError* add(KrCall* call, const KrValue* args, KrValue* results) {
  return push(call->stream, (Task){.run = run_add,
                                   .out = elements(results[0]),
                                   .in = {elements(args[0]), elements(args[1])},
                                   .count = results[0].as.tensor->numel});
}

static void run_gather(const Task* task) {
  const float* x = task->in[0];
  const int64_t* indices = task->in[1];
  for (int64_t i = 0; i < task->count; ++i) {
    if (indices[i] < -task->limit || indices[i] >= task->limit) {
      bad_index = true;  // The kernel returned long ago, so the next wait has to tell.
      return;
    }
  }
  for (int64_t i = 0; i < task->count; ++i) {
    ((float*)task->out)[i] = x[indices[i] < 0 ? indices[i] + task->limit : indices[i]];
  }
}

// gather(Tensor x, Tensor indices, int axis) -> Tensor
static KrError* gather(KrCall* call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  if (x->dl.ndim != 1 || x->itemsize != sizeof(float)) {
    return api->error_new(KR_ERROR_DECLINED, "acme gathers only from float32 vectors", NULL);
  }
  return push(call->stream, (Task){.run = run_gather,
                                   .out = elements(results[0]),
                                   .in = {elements(args[0]), elements(args[1])},
                                   .count = args[1].as.tensor->numel,
                                   .limit = x->numel});
}

static KrError* register_kernel(KrPlugin* plugin, const char* op, int32_t num_args, uint64_t dtypes,
                                KrKernel kernel) {
  const KrKernelDef def = {
      .size = sizeof def,
      .op = op,
      .target = "acme",
      .role = KR_ROLE_DEVICE,
      .num_args = num_args,
      .dtypes = dtypes,
      .flags = KR_KERNEL_CONTIGUOUS,
      .kernel = kernel,
  };
  return api->kernel_register(plugin, &def, NULL);
}

// The one function that a plugin exports. If it fails, nothing that it registered remains.
KrError* keyrail_plugin_init(const KrApi* host, KrPlugin* plugin) {
  api = host;
  const KrDeviceDef device = {
      .size = sizeof device,
      .name = "acme",
      .allocate = allocate,
      .free = release,
      .copy = copy,
      .stream_create = stream_create,
      .stream_destroy = stream_destroy,
      .stream_wait = stream_wait,
      .event_record = event_record,
      .event_done = event_done,
      .event_synchronize = event_synchronize,
      .event_destroy = event_destroy,
  };
  const uint64_t floats = KR_DTYPE_BIT(KR_DTYPE_FLOAT32), indices = KR_DTYPE_BIT(KR_DTYPE_INT64);

  KrError* error = kr_plugin_begin(api, plugin, "acme");
  if (!error) error = api->device_define(plugin, &device);
  if (!error) error = register_kernel(plugin, "add", 2, floats, add);
  if (!error) error = register_kernel(plugin, "gather", 3, floats | indices, gather);
  return error;
}
