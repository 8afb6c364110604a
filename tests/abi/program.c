// A program for the first ABI, which runs its two plugins on today's runtime.
#include <string.h>

#include "keyrail/keyrail.h"
#include "tests/embedding/require.h"

static const KrApi* api;
static const KrDevice* device;

// Every result is kept here until `release_all`.
static KrValue owned[64];
static int num_owned;

static void release_all(void) {
  while (num_owned > 0) api->value_release(&owned[--num_owned]);
}

static KrValue* new_slot(void) {
  REQUIRE(num_owned < 64);
  owned[num_owned] = kr_none();
  return &owned[num_owned++];
}

static KrValue call(const char* name, const KrValue* args, size_t num_args) {
  KrValue* result = new_slot();
  REQUIRE_OK(api->call(api->op_find(name), args, (int32_t)num_args, result));
  return *result;
}
#define CALL(name, ...) \
  call(name, (KrValue[]){__VA_ARGS__}, sizeof((KrValue[]){__VA_ARGS__}) / sizeof(KrValue))

static void push(const char* name, KrValue instance) {
  const KrKey* key = NULL;
  REQUIRE_OK(api->key_get(name, &key));
  REQUIRE_OK(api->mode_push(key, instance.as.object));
  REQUIRE(api->mode_top(key) == instance.as.object && (api->keys_active() & key->mask));
}

static void pop_all(void) { REQUIRE_OK(api->context_restore(NULL)); }

// [[1, 2, 3], [4, 5, 6]], by way of DLPack.
static KrValue example(const KrDevice* where) {
  static float elements[] = {1, 2, 3, 4, 5, 6};
  const DLTensor source = {elements, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, (int64_t[]){2, 3}, NULL, 0};
  KrTensor* imported = NULL;
  REQUIRE_OK(api->dlpack_import(&source, KR_IMPORT_READ_ONLY, NULL, NULL, &imported));
  REQUIRE(imported->flags == (KR_TENSOR_READ_ONLY | KR_TENSOR_CONTIGUOUS));
  REQUIRE(imported->storage->flags == KR_STORAGE_IMPORTED && imported->itemsize == 4);
  return CALL("copy", CALL("to", *new_slot() = kr_tensor(imported), kr_device(where)));
}

static int holds(KrValue x, const float* expected, size_t nbytes) {
  const KrTensor* dense = CALL("read_data", x).as.tensor;
  return (size_t)dense->numel * dense->itemsize == nbytes &&
         memcmp(kr_tensor_data(dense), expected, nbytes) == 0;
}
#define HOLDS(x, ...) holds(x, (float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}))

enum { kKernels, kWaits, kPartsRun, kPartsDestroyed };
static int64_t count_of(int what) {
  KrValue* pairs = new_slot();
  REQUIRE_OK(api->device_def("first")->stats(device, pairs));
  return pairs->as.items[what].as.items[1].as.i;
}

static void run_kernels(void) {
  const KrValue x = example(device);
  REQUIRE(x.as.tensor->dl.device.device_type == kDLVulkan && x.as.tensor->dl.device.device_id == 1);
  REQUIRE(api->fallback_allow(0) == 1);
  const KrValue sum = CALL("add", x, x);
  const KrValue negated = CALL("negative_", CALL("transpose", x));
  const KrValue total = CALL("sum", x);
  const KrValue found = CALL("first::above", x, kr_float(-2.5));
  KrError* error = api->call(api->op_find("exp"), &x, 1, new_slot());
  REQUIRE(error->code == KR_ERROR_DEVICE && strcmp(error->op, "exp") == 0);
  api->error_free(error);
  REQUIRE(api->fallback_allow(1) == 0 && count_of(kKernels) == 4);
  REQUIRE(HOLDS(sum, 2, 4, 6, 8, 10, 12) && HOLDS(negated, -1, -4, -2, -5, -3, -6));
  REQUIRE(HOLDS(total, -21) && HOLDS(found, -1, -2));

  // A newer argument, another dtype and a kernel that declines each take the way round.
  REQUIRE(HOLDS(CALL("sum", x, kr_list((KrValue[]){kr_int(1)}, 1)), -6, -15));
  const KrValue wide = CALL("astype", x, kr_dtype(KR_DTYPE_FLOAT64));
  REQUIRE(CALL("item", CALL("sum", wide)).as.f == -21);
  REQUIRE(HOLDS(CALL("negative", CALL("unsqueeze", x, kr_int(0))), 1, 2, 3, 4, 5, 6));
  REQUIRE(count_of(kKernels) == 4);
}

static void use_streams(void) {
  const KrValue x = example(device);
  KrStream* usual = NULL;
  KrStream* side = NULL;
  KrEvent* events[2] = {NULL, NULL};
  REQUIRE_OK(api->stream_current(device, &usual));
  REQUIRE_OK(api->stream_new(device, &side));
  REQUIRE(side->device == device && side->handle != usual->handle);
  REQUIRE_OK(api->stream_set_current(side));
  for (int i = 0; i < 2; ++i) {
    CALL("add", x, x);
    REQUIRE_OK(api->event_record_timed(side, &events[i]));
  }
  REQUIRE_OK(api->stream_set_current(usual));
  REQUIRE_OK(api->stream_wait(usual, events[1]));
  double seconds = 0;
  REQUIRE_OK(api->event_elapsed(events[0], events[1], &seconds));
  REQUIRE(seconds == 1.0 / 1024 && api->event_done(events[1]) && count_of(kWaits) == 1);
  KrObject* objects[] = {&usual->object, &side->object, &events[0]->object, &events[1]->object};
  for (int i = 0; i < 4; ++i) api->release(objects[i]);
}

static void estimate_rates(void) {
  const KrValue args[] = {kr_device(device), kr_dtype(KR_DTYPE_FLOAT32)};
  KrValue rates[3];
  REQUIRE_OK(api->call(api->op_find("estimate::rates"), args, 2, rates));
  REQUIRE(rates[0].as.f == 1e9 && rates[1].as.f == 3e9 && rates[2].as.f == 2e9);
}

static void compile_a_graph(void) {
  const KrValue x = example(device);
  const KrValue trace = CALL("proxy::new_trace", kr_list(NULL, 0));
  CALL("proxy::add_input", trace, x, x, kr_string("x", 1));
  push("proxy", trace);
  const KrValue y = CALL("negative", CALL("square", x));
  CALL("proxy::set_outputs", trace, kr_list(&y, 1));
  const KrValue graph = CALL("proxy::finish", trace);
  pop_all();
  REQUIRE(HOLDS(CALL("proxy::run", graph, kr_list(&x, 1)).as.items[0], -1, -4, -9, -16, -25, -36));
  REQUIRE(count_of(kPartsRun) == 1);
  release_all();
  REQUIRE(count_of(kPartsDestroyed) == 1);
}

static void require_diary(KrValue diary, const char* expected) {
  const char* text = CALL("diary::read", diary).as.chars;
  require(strcmp(text, expected) == 0, text, __LINE__);
}

static void keep_a_diary(void) {
  const KrValue x = example(device);
  const KrValue diary = call("diary::new", NULL, 0);
  const KrValue range[] = {kr_int(1), kr_none(), kr_none()};
  push("diary", diary);
  CALL("multiply_", CALL("slice", x, kr_list((KrValue[]){kr_int(0), kr_slice(range)}, 2)),
       kr_float(2));
  CALL("gelu", x);
  KrError* error = api->call(api->op_find("tan"), &x, 1, new_slot());
  REQUIRE(error->code == KR_ERROR_VALUE && error->payload == diary.as.object);
  REQUIRE(strcmp(error->message, "forbidden") == 0 && strcmp(error->plugin, "first_mode") == 0);
  api->error_free(error);
  pop_all();
  REQUIRE(HOLDS(x, 1, 4, 6, 4, 5, 6) && kr_use_count(diary.as.object) == 1);
  require_diary(diary,
                "slice<view of 0> x=t0:first:1[2,3,] index=(0,(1:::),) -> t1:first:1[2,]\n"
                "multiply_<multiply> x1!=t1:first:1[2,] x2=2.0 writes=1 -> t1:first:1[2,]\n"
                "6 elements ahead\n"
                "gelu x=t0:first:1[2,3,] approximate='none' -> t2:first:1[2,3,]\n");
}

static void see_symbols(void) {
  const KrValue x = example(api->device_host());
  const KrValue fake = call("fake::new_mode", NULL, 0);
  const KrValue symbolic =
      CALL("fake::symbolic", fake, x, kr_string("x", 1), kr_list((KrValue[]){kr_int(1)}, 1));
  const KrValue diary = call("diary::new", NULL, 0);
  push("fake_twins", fake);
  push("fake", fake);
  REQUIRE(kr_size_is_symbolic(CALL("first::above", x).as.tensor->numel));
  push("diary", diary);
  REQUIRE(CALL("exp", symbolic).as.tensor->flags & KR_TENSOR_SYMBOLIC);
  pop_all();
  require_diary(diary, "exp x=t0:cpu[2,x.shape[1]=3,] -> t1:cpu[2,x.shape[1]=3,]\n");
}

int main(void) {
  api = keyrail_get_api(KR_ABI_VERSION);
  REQUIRE(api != NULL && api->size >= sizeof(KrApi) && api->abi_version >= KR_ABI_VERSION);
  REQUIRE_OK(api->plugin_load_default());
  for (int i = 0; api->plugin_at(i) != NULL; ++i) {
    require(api->plugin_at(i)->error == NULL, api->plugin_at(i)->error, __LINE__);
  }
  REQUIRE_OK(api->device_get("first:1", &device));

  void (*const steps[])(void) = {run_kernels,     use_streams,  estimate_rates,
                                 compile_a_graph, keep_a_diary, see_symbols};
  for (size_t i = 0; i < sizeof(steps) / sizeof(steps[0]); ++i) {
    steps[i]();
    release_all();
  }

  KrMemoryStats stats = {.size = sizeof(stats)};
  REQUIRE_OK(api->memory_empty_cache(device));
  REQUIRE_OK(api->memory_stats(device, &stats));
  REQUIRE(stats.allocated_bytes == 0 && stats.reserved_bytes == 0 && stats.peak_bytes > 0);
  REQUIRE(api->interrupt_check() == NULL);
  return 0;
}
