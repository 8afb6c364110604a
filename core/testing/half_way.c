// A plugin that registers one of everything, a broken `add` included, and then fails.

#include "keyrail/keyrail.h"

static const KrApi* api;

static KrError* broken(void) {
  return api->error_new(KR_ERROR_RUNTIME, "half_way is broken", NULL);
}

static KrError* kernel(KrCall* call, const KrValue* args, KrValue* results) {
  (void)call, (void)args, (void)results;
  return broken();
}

static KrError* allocate(const KrDevice* device, uint64_t nbytes, void** handle) {
  (void)device, (void)nbytes, (void)handle;
  return broken();
}

static void release(const KrDevice* device, void* handle, uint64_t nbytes) {
  (void)device, (void)handle, (void)nbytes;
}

static KrError* copy(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* stream) {
  (void)to, (void)from, (void)nbytes, (void)stream;
  return broken();
}

KrError* keyrail_plugin_init(const KrApi* host, KrPlugin* plugin) {
  api = host;
  const KrOpDef op = {
      .size = sizeof(op), .schema = "half_way::twice(Tensor x) -> Tensor", .derive = KR_DERIVE_OUT};
  const KrKernelDef add = {
      .size = sizeof(add), .op = "add", .target = "cpu", .num_args = 2, .kernel = kernel};
  const KrKeyDef key = {.size = sizeof(key), .name = "half_way"};
  const KrDeviceDef device = {.size = sizeof(device),
                              .name = "half_way",
                              .allocate = allocate,
                              .free = release,
                              .copy = copy};
  const KrValue note = kr_int(1);

  KrError* error = kr_plugin_begin(api, plugin, "half_way");
  if (!error) error = api->op_define(plugin, &op, NULL);
  if (!error) error = api->kernel_register(plugin, &add, NULL);
  if (!error) error = api->key_define(plugin, &key);
  if (!error) error = api->device_define(plugin, &device);
  if (!error) error = api->attribute_set(plugin, "add", "half_way", &note, NULL);
  return error ? error : api->error_new(KR_ERROR_DEVICE, "its firmware is missing", NULL);
}
