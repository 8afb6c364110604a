// The device "first", as a team would have written it for the first ABI. It fills in every entry of
// KrDeviceDef. Its streams finish their work at once, and its handles are not addresses.
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "keyrail/compile.h"
#include "keyrail/keyrail.h"

enum { kDevices = 2, kForeignStream = 77 };

typedef struct {
  atomic_llong ticks;  // Counts the commands, and is also the stream's clock.
} Stream;

static const KrApi* api;
static struct Counts {
  atomic_llong kernels, waits, parts_run, parts_destroyed;
} counts;

static KrError* fail(KrErrorCode code, const char* message) {
  return api->error_new(code, message, NULL);
}

static KrError* out_of_memory_unless(const void* block) {
  return block ? NULL : fail(KR_ERROR_MEMORY, "first is full");
}

// ---- Memory

static void* flip(void* pointer) { return (void*)~(uintptr_t)pointer; }

static KrError* start(void* data, int32_t* count) {
  *count = kDevices;
  return data == &counts ? NULL : fail(KR_ERROR_DEVICE, "start got other data");
}

static KrError* allocate(const KrDevice* device, uint64_t nbytes, void** handle) {
  if (device->data != &counts || device->index >= kDevices)
    return fail(KR_ERROR_DEVICE, "not mine");
  void* block = malloc(nbytes);
  *handle = flip(block);
  return out_of_memory_unless(block);
}

static void release(const KrDevice* device, void* handle, uint64_t nbytes) {
  (void)device, (void)nbytes;
  free(flip(handle));
}

static char* bytes_at(const KrLocation* place) {
  return (char*)(place->device ? flip(place->handle) : place->handle) + place->offset;
}

static KrError* copy(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* stream) {
  ++((Stream*)stream)->ticks;
  memcpy(bytes_at(to), bytes_at(from), nbytes);
  return NULL;
}

// ---- Streams, and events, which hold a stream's ticks

static KrError* stream_create(const KrDevice* device, void** stream) {
  (void)device;
  return out_of_memory_unless(*stream = calloc(1, sizeof(Stream)));
}

static void destroy(const KrDevice* device, void* stream_or_event) {
  (void)device;
  free(stream_or_event);
}

static KrError* stream_wait(const KrDevice* device, void* stream, void* event) {
  (void)device, (void)stream, (void)event;
  ++counts.waits;
  return NULL;
}

static KrError* event_record(const KrDevice* device, void* stream, void** event) {
  (void)device;
  long long* ticks = *event = malloc(sizeof(long long));
  if (ticks) *ticks = ((Stream*)stream)->ticks;
  return out_of_memory_unless(ticks);
}

static int32_t event_done(const KrDevice* device, void* event) { return device && event; }

static KrError* event_synchronize(const KrDevice* device, void* event) {
  (void)device, (void)event;
  return NULL;
}

static KrError* event_elapsed(const KrDevice* device, void* from, void* to, double* seconds) {
  (void)device;
  *seconds = (double)(*(long long*)to - *(long long*)from) / 1024;
  return NULL;
}

static KrError* dlpack_stream_wait(const KrDevice* device, int64_t foreign_stream, void* event) {
  (void)foreign_stream;
  return stream_wait(device, NULL, event);
}

static int64_t dlpack_stream(const KrDevice* device, void* stream) {
  (void)device, (void)stream;
  return kForeignStream;
}

// ---- Reports

static double peak_matrix_flops(void* data, KrDType dtype) {
  return data == &counts && dtype == KR_DTYPE_FLOAT32 ? 3e9 : 0;
}

static KrError* stats(const KrDevice* device, KrValue* pairs) {
  (void)device;
  const KrValue rows[][2] = {{kr_string("kernels", 7), kr_int(counts.kernels)},
                             {kr_string("waits", 5), kr_int(counts.waits)},
                             {kr_string("parts_run", 9), kr_int(counts.parts_run)},
                             {kr_string("parts_destroyed", 15), kr_int(counts.parts_destroyed)}};
  KrValue items[4];
  for (int i = 0; i < 4; ++i) items[i] = kr_list(rows[i], 2);
  const KrValue list = kr_list(items, 4);
  return api->value_copy(&list, pairs);
}

// ---- Kernels

static float* floats(const KrTensor* tensor) {
  return (float*)((char*)flip(tensor->storage->data) + tensor->dl.byte_offset);
}

// Element number `index` in row-major order, by the DLTensor alone.
static float* element(const DLTensor* dl, int64_t index) {
  float* place = (float*)((char*)flip(dl->data) + dl->byte_offset);
  for (int axis = dl->ndim - 1; axis >= 0; index /= dl->shape[axis--]) {
    place += index % dl->shape[axis] * dl->strides[axis];
  }
  return place;
}

static void count_kernel(const KrCall* call) {
  ++((struct Counts*)call->data)->kernels;
  ++((Stream*)call->stream)->ticks;
}

static KrError* add(KrCall* call, const KrValue* args, KrValue* results) {
  count_kernel(call);
  const KrTensor* sum = results[0].as.tensor;
  for (int64_t i = 0; i < sum->numel; ++i) {
    floats(sum)[i] = floats(args[0].as.tensor)[i] + floats(args[1].as.tensor)[i];
  }
  return NULL;
}

static KrError* negative(KrCall* call, const KrValue* args, KrValue* results) {
  const KrTensor* result = results[0].as.tensor;
  if (result->layout.ndim > 2) return fail(KR_ERROR_DECLINED, "first negates only matrices");
  count_kernel(call);
  for (int64_t i = 0; i < result->numel; ++i) {
    *element(&result->dl, i) = -*element(&args[0].as.tensor->dl, i);
  }
  return NULL;
}

// It knows only the first argument of the schema.
static KrError* sum_all(KrCall* call, const KrValue* args, KrValue* results) {
  count_kernel(call);
  double sum = 0;
  for (int64_t i = 0; i < args[0].as.tensor->numel; ++i) sum += floats(args[0].as.tensor)[i];
  *floats(results[0].as.tensor) = (float)sum;
  return NULL;
}

// first::above(Tensor x, float limit=0.0) -> Tensor, whose size depends on data.
static KrError* above_rule(KrCall* call, const KrValue* args, KrValue* results) {
  KrSize size = 0;
  KrError* error = api->unknown_size(call, 0, args[0].as.tensor->numel, &size);
  const KrLayout layout = {1, KR_DTYPE_FLOAT32, &size, NULL, 0};
  KrTensor* result = NULL;
  if (!error) error = api->tensor_new(call->device, &layout, KR_STORAGE_NO_DATA, &result);
  if (!error) results[0] = kr_tensor(result);
  return error;
}

static KrError* above(KrCall* call, const KrValue* args, KrValue* results) {
  count_kernel(call);
  const KrTensor* x = args[0].as.tensor;
  int64_t size = 0;
  for (int64_t i = 0; i < x->numel; ++i) size += *element(&x->dl, i) > args[1].as.f;
  KrError* error = api->result_allocate(results[0].as.tensor, &size);
  for (int64_t i = 0, next = 0; !error && i < x->numel; ++i) {
    const float value = *element(&x->dl, i);
    if (value > args[1].as.f) floats(results[0].as.tensor)[next++] = value;
  }
  return error;
}

// ---- Graphs: it takes each `square` of a row-major tensor as a part

typedef struct {
  int32_t input, result;
} Square;

static KrError* run_square(const KrPartCall* call) {
  const Square* square = call->data;
  const KrTensor* x = call->tensors[square->input];
  for (int64_t i = 0; i < x->numel; ++i) {
    floats(call->tensors[square->result])[i] = floats(x)[i] * floats(x)[i];
  }
  ++((Stream*)call->stream)->ticks;
  ++counts.parts_run;
  return NULL;
}

static void destroy_square(void* data) {
  free(data);
  ++counts.parts_destroyed;
}

static KrError* try_node(const KrDevice* device, KrCompilation* graph, int32_t index) {
  KrGraphNode node = {.size = sizeof(node)};
  KrError* error = graph->node(graph, index, &node);
  if (error || !(node.flags & KR_NODE_OFFERED) || strcmp(node.op->name, "square") != 0 ||
      node.args[0].tag != KR_GRAPH_VALUE) {
    return error;
  }
  const Square found = {(int32_t)node.args[0].as.i, (int32_t)node.results[0].as.i};
  KrGraphValue result = {.size = sizeof(result)};
  error = graph->value(graph, found.result, &result);
  if (error || result.device != device || result.producer != index || result.last_use <= index ||
      result.base != found.result || result.constant || result.layout.dtype != KR_DTYPE_FLOAT32 ||
      result.layout.ndim != 2 || result.layout.strides[1] != 1) {
    return error;
  }
  Square* square = malloc(sizeof(Square));
  if (!square) return out_of_memory_unless(square);
  *square = found;
  const KrPartDef part = {sizeof(part),     "square",   &index, 1,
                          KR_PART_IN_PLACE, run_square, square, destroy_square};
  return graph->take(graph, &part);
}

static KrError* compile(const KrDevice* device, KrCompilation* graph) {
  KrError* error = NULL;
  for (int32_t i = 0; !error && i < graph->num_nodes; ++i) error = try_node(device, graph, i);
  return error;
}

static KrError* add_kernel(KrPlugin* plugin, const char* op, int32_t num_args, uint32_t flags,
                           KrKernel kernel) {
  const KrKernelDef def = {.size = sizeof(def),
                           .op = op,
                           .target = "first",
                           .role = KR_ROLE_DEVICE,
                           .flags = flags,
                           .num_args = num_args,
                           .kernel = kernel,
                           .data = &counts};
  return api->kernel_register(plugin, &def, NULL);
}

KrError* keyrail_plugin_init(const KrApi* host, KrPlugin* plugin) {
  api = host;
  const KrDeviceDef device = {
      .size = sizeof(device),
      .name = "first",
      .dl_type = kDLVulkan,
      .data = &counts,
      .allocate = allocate,
      .free = release,
      .copy = copy,
      .start = start,
      .stream_create = stream_create,
      .stream_destroy = destroy,
      .stream_wait = stream_wait,
      .event_record = event_record,
      .event_done = event_done,
      .event_synchronize = event_synchronize,
      .event_destroy = destroy,
      .peak_flops = 1e9,
      .peak_bytes_per_second = 2e9,
      .peak_matrix_flops = peak_matrix_flops,
      .dtypes = KR_DTYPE_BIT(KR_DTYPE_FLOAT32),
      .stats = stats,
      .event_record_timed = event_record,
      .event_elapsed = event_elapsed,
      .dlpack_stream_wait = dlpack_stream_wait,
      .dlpack_stream = dlpack_stream,
      .compile = compile,
  };
  const KrOpDef op = {.size = sizeof(op),
                      .schema = "first::above(Tensor x, float limit=0.0) -> Tensor",
                      .tags = KR_OP_DYNAMIC_SHAPE};
  const KrKernelDef rule = {
      .size = sizeof(rule), .op = "first::above", .role = KR_ROLE_RULE, .kernel = above_rule};
  const uint32_t any_layout = KR_KERNEL_STRIDED_RESULTS | KR_KERNEL_IN_PLACE;
  KrError* error = kr_plugin_begin(api, plugin, "first_device");
  if (!error) error = api->device_define(plugin, &device);
  if (!error) error = api->op_define(plugin, &op, NULL);
  if (!error) error = api->kernel_register(plugin, &rule, NULL);
  if (!error) error = add_kernel(plugin, "first::above", 2, 0, above);
  if (!error) error = add_kernel(plugin, "add", 2, KR_KERNEL_CONTIGUOUS, add);
  if (!error) error = add_kernel(plugin, "negative", 1, any_layout, negative);
  if (!error) error = add_kernel(plugin, "sum", 1, KR_KERNEL_CONTIGUOUS, sum_all);
  return error;
}
