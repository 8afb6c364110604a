// A plugin for the first ABI that takes every role, limits itself to no dtype, and notes each dtype
// that it is shown. Its kernels then decline, so that the results are the runtime's.
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "keyrail/compile.h"
#include "keyrail/keyrail.h"

static const KrApi* api;
static atomic_ullong seen;

static void note_dtype(int64_t dtype) { seen |= KR_DTYPE_BIT(dtype); }

static void note(const KrValue* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if (values[i].tag == KR_TENSOR) note_dtype(values[i].as.tensor->layout.dtype);
    if (values[i].tag == KR_DTYPE) note_dtype(values[i].as.i);
    if (values[i].tag == KR_LIST) note(values[i].as.items, values[i].count);
  }
}

static KrError* look_and_decline(KrCall* call, const KrValue* args, KrValue* results) {
  note(args, call->num_args);
  note(results, call->num_results);
  if (call->promoted_args) note_dtype(call->promoted_dtype);
  return api->error_new(KR_ERROR_DECLINED, "the witness only looks", NULL);
}

static KrError* handle(KrCall* call, const KrValue* args, KrValue* results) {
  KrError* error = api->call(call->op, args, call->num_args, results);
  note(args, call->num_args);
  note(results, call->num_results);
  return error;
}

// witness::twice(Tensor x) -> Tensor
static KrError* twice(KrCall* call, const KrValue* args, KrValue* results) {
  note(args, call->num_args);
  const KrValue pair[] = {args[0], args[0]};
  const KrValue list = kr_list(pair, 2);
  return api->call(api->op_find("concat"), &list, 1, results);
}

// witness::apply(Op op, Tensor x) -> Tensor
static KrError* apply(KrCall* call, const KrValue* args, KrValue* results) {
  KrError* error = api->call(args[0].as.op, args + 1, 1, results);
  note(results, call->num_results);
  return error;
}

// ---- The device "witness"

static KrError* allocate(const KrDevice* device, uint64_t nbytes, void** handle) {
  (void)device;
  *handle = malloc(nbytes);
  return *handle ? NULL : api->error_new(KR_ERROR_MEMORY, "the witness is full", NULL);
}

static void release(const KrDevice* device, void* handle, uint64_t nbytes) {
  (void)device, (void)nbytes;
  free(handle);
}

static KrError* copy(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* stream) {
  (void)stream;
  memcpy((char*)to->handle + to->offset, (char*)from->handle + from->offset, nbytes);
  return NULL;
}

static double peak_matrix_flops(void* data, KrDType dtype) {
  (void)data;
  note_dtype(dtype);
  return 2e9;
}

static KrError* compile(const KrDevice* device, KrCompilation* graph) {
  (void)device;
  KrError* error = NULL;
  for (int32_t i = 0; !error && i < graph->num_values; ++i) {
    KrGraphValue value = {.size = sizeof(value)};
    error = graph->value(graph, i, &value);
    note_dtype(value.layout.dtype);
    if (value.constant) note_dtype(value.constant->layout.dtype);
  }
  for (int32_t i = 0; !error && i < graph->num_nodes; ++i) {
    KrGraphNode node = {.size = sizeof(node)};
    error = graph->node(graph, i, &node);
    if (node.flags & KR_NODE_OFFERED) note(node.args, node.op->schema->num_args);
  }
  return error;
}

// ---- Registration, and services for the test

static KrError* add_kernel(KrPlugin* plugin, KrRole role, const char* op, const char* target,
                           uint64_t dtypes, KrKernel kernel) {
  const KrKernelDef def = {.size = sizeof(def),
                           .op = op,
                           .target = target,
                           .role = role,
                           .flags = KR_KERNEL_RAW_OPERANDS | KR_KERNEL_STRIDED_RESULTS,
                           .num_args = KR_ALL_ARGS,
                           .dtypes = dtypes,
                           .kernel = kernel};
  return api->kernel_register(plugin, &def, NULL);
}

static KrError* take_seen(KrCall* call, const KrValue* args, KrValue* results) {
  (void)call, (void)args;
  results[0] = kr_uint(atomic_exchange(&seen, 0));
  return NULL;
}

static KrError* switch_mode(KrCall* call, const KrValue* args, KrValue* results) {
  (void)call, (void)results;
  const KrKey* key = NULL;
  KrError* error = api->key_get("witness", &key);
  if (!error) api->keys_include(args[0].as.i ? key->mask : 0, args[0].as.i ? 0 : key->mask);
  return error;
}

// Long after the plugin has loaded, so the runtime cannot tell who is calling.
static KrError* add_late_kernel(KrCall* call, const KrValue* args, KrValue* results) {
  (void)call, (void)results;
  return add_kernel(NULL, KR_ROLE_DEVICE, args[0].as.op->name, "cpu", UINT64_MAX, look_and_decline);
}

static KrError* add_operator(KrPlugin* plugin, const char* name, const char* schema, uint64_t tags,
                             KrRole role, KrKernel kernel) {
  const KrOpDef def = {.size = sizeof(def), .schema = schema, .tags = tags};
  KrError* error = api->op_define(plugin, &def, NULL);
  return error ? error : add_kernel(plugin, role, name, NULL, 0, kernel);
}

KrError* keyrail_plugin_init(const KrApi* host, KrPlugin* plugin) {
  api = host;
  const KrDeviceDef device = {.size = sizeof(device),
                              .name = "witness",
                              .allocate = allocate,
                              .free = release,
                              .copy = copy,
                              .peak_flops = 1e9,
                              .peak_bytes_per_second = 1e9,
                              .peak_matrix_flops = peak_matrix_flops,
                              .dtypes = ~KR_DTYPE_BIT(KR_DTYPE_COMPLEX128),
                              .compile = compile};
  const KrKeyDef key = {.size = sizeof(key), .name = "witness", .before = "proxy fake"};
  const struct {
    const char *name, *schema;
    uint64_t tags;
    KrRole role;
    KrKernel kernel;
  } operators[] = {
      {"witness::seen", "witness::seen() -> int", KR_OP_SERVICE, KR_ROLE_DECOMPOSITION, take_seen},
      {"witness::switch_mode", "witness::switch_mode(bool on) -> ()", KR_OP_SERVICE,
       KR_ROLE_DECOMPOSITION, switch_mode},
      {"witness::add_late_kernel", "witness::add_late_kernel(Op op) -> ()", KR_OP_SERVICE,
       KR_ROLE_DECOMPOSITION, add_late_kernel},
      {"witness::service", "witness::service(Any x) -> ()", KR_OP_SERVICE, KR_ROLE_DECOMPOSITION,
       look_and_decline},
      {"witness::apply", "witness::apply(Op op, Tensor x) -> Tensor", KR_OP_SERVICE,
       KR_ROLE_DECOMPOSITION, apply},
      {"witness::twice", "witness::twice(Tensor x) -> Tensor", 0, KR_ROLE_DECOMPOSITION, twice},
      {"witness::ruled", "witness::ruled(Tensor x, DType? dtype=None) -> Tensor", 0, KR_ROLE_RULE,
       look_and_decline},
  };
  const struct {
    KrRole role;
    const char *op, *target;
    uint64_t dtypes;
  } lookers[] = {
      {KR_ROLE_DEVICE, "strided_copy", "witness", 0},
      {KR_ROLE_DEVICE, "gather", "witness", ~KR_DTYPE_BIT(KR_DTYPE_FLOAT64)},
      {KR_ROLE_DEVICE, "cast", "witness", 0},
      {KR_ROLE_DEVICE, "copy_", "witness", 0},
      {KR_ROLE_DEVICE, "equal", "witness", 0},
      {KR_ROLE_DEVICE, "where", "cpu", 0},
      {KR_ROLE_DEVICE, "concat", NULL, 0},
      {KR_ROLE_DEVICE, "zeros", NULL, 0},
      {KR_ROLE_RULE, "transpose", NULL, 0},
      {KR_ROLE_DECOMPOSITION, "stack", NULL, 0},
      {KR_ROLE_MODE, "slice", "witness", 0},
  };
  KrError* error = kr_plugin_begin(api, plugin, "witness");
  if (!error) error = api->device_define(plugin, &device);
  if (!error) error = api->key_define(plugin, &key);
  if (!error) error = add_kernel(plugin, KR_ROLE_MODE, NULL, "witness", 0, handle);
  for (size_t i = 0; !error && i < sizeof(operators) / sizeof(operators[0]); ++i) {
    error = add_operator(plugin, operators[i].name, operators[i].schema, operators[i].tags,
                         operators[i].role, operators[i].kernel);
  }
  for (size_t i = 0; !error && i < sizeof(lookers) / sizeof(lookers[0]); ++i) {
    error = add_kernel(plugin, lookers[i].role, lookers[i].op, lookers[i].target, lookers[i].dtypes,
                       look_and_decline);
  }
  return error;
}
