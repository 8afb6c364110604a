// A mode in plain C: it counts the operators that run while one of its instances is pushed.

#include "keyrail/keyrail.h"

static const KrApi* api;
static const KrObjectType* counter_type;

static int64_t* count_of(KrObject* counter) { return kr_payload(counter); }

// Sees every call. Its instance is popped meanwhile, so calling again continues below it.
static KrError* handle(KrCall* call, const KrValue* args, KrValue* results) {
  ++*count_of(call->instance);
  return api->call(call->op, args, call->num_args, results);
}

static KrError* new_counter(KrCall* call, const KrValue* args, KrValue* results) {
  (void)call, (void)args;
  KrObject* counter = NULL;
  KrError* error = api->object_new(counter_type, sizeof(int64_t), &counter);
  if (!error) results[0] = kr_object(counter);
  return error;
}

static KrError* read_counter(KrCall* call, const KrValue* args, KrValue* results) {
  (void)call;
  if (args[0].as.object->type != counter_type) {
    return api->error_new(KR_ERROR_TYPE, "counting::read needs a counter", NULL);
  }
  results[0] = kr_int(*count_of(args[0].as.object));
  return NULL;
}

static KrError* add_service(KrPlugin* plugin, const char* name, const char* schema, KrKernel body) {
  const KrOpDef op = {.size = sizeof(op), .schema = schema, .tags = KR_OP_SERVICE};
  const KrKernelDef kernel = {
      .size = sizeof(kernel), .op = name, .role = KR_ROLE_DECOMPOSITION, .kernel = body};
  KrError* error = api->op_define(plugin, &op, NULL);
  return error ? error : api->kernel_register(plugin, &kernel, NULL);
}

KrError* keyrail_plugin_init(const KrApi* host, KrPlugin* plugin) {
  api = host;
  const KrObjectType type = {.size = sizeof(type), .name = "counter"};
  const KrKeyDef key = {.size = sizeof(key), .name = "counting", .before = "functional proxy fake"};
  const KrKernelDef handler = {
      .size = sizeof(handler), .target = "counting", .role = KR_ROLE_MODE, .kernel = handle};

  KrError* error = kr_plugin_begin(api, plugin, "counting");
  if (!error) error = api->object_type_new(&type, &counter_type);
  if (!error) error = api->key_define(plugin, &key);
  if (!error) error = api->kernel_register(plugin, &handler, NULL);
  if (!error)
    error = add_service(plugin, "counting::new", "counting::new() -> Object", new_counter);
  if (!error) {
    error = add_service(plugin, "counting::read", "counting::read(Object counter) -> int",
                        read_counter);
  }
  return error;
}
