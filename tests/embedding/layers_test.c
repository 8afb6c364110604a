// A program in plain C calls the operators behind einsum, pad and the layers of kr.nn.

#include <string.h>

#include "keyrail/keyrail.h"
#include "tests/embedding/require.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define LIST(array) kr_list(array, COUNT(array))
#define CALL(name, args, results) \
  REQUIRE_OK(api->call(api->op_find(name), args, COUNT(args), results))
#define REQUIRE_ELEMENTS(value, ...) \
  REQUIRE(takes_equal(value, (const float[]){__VA_ARGS__}, sizeof((const float[]){__VA_ARGS__})))

static const KrApi* api;

static KrValue text(const char* chars) { return kr_string(chars, strlen(chars)); }

static KrValue tensor(void* data, DLDataType dtype, int ndim, int64_t* shape) {
  const DLTensor source = {data, {kDLCPU, 0}, ndim, dtype, shape, NULL, 0};
  KrTensor* made = NULL;
  REQUIRE_OK(api->dlpack_import(&source, 0, NULL, NULL, &made));
  return kr_tensor(made);
}

// Releases the value.
static int takes_equal(KrValue value, const float* expected, size_t nbytes) {
  const float* actual = kr_tensor_data(value.as.tensor);
  int equal = value.as.tensor->numel * sizeof(float) == nbytes;
  for (int i = 0; equal && i < value.as.tensor->numel; ++i) equal = actual[i] == expected[i];
  api->value_release(&value);
  return equal;
}

int main(void) {
  api = keyrail_get_api(KR_ABI_VERSION);
  REQUIRE_OK(api->plugin_load_default());
  const DLDataType float32 = {kDLFloat, 32, 1};
  const KrValue none = kr_none();
  float data[] = {1, 2, 3, 6};
  int64_t seed[] = {7, 0};
  KrValue x = tensor(data, float32, 2, (int64_t[]){2, 2});
  KrValue heads = tensor(data, float32, 3, (int64_t[]){4, 1, 1});
  KrValue groups = tensor(data, float32, 3, (int64_t[]){2, 1, 1});
  KrValue state = tensor(seed, (DLDataType){kDLInt, 64, 1}, 1, (int64_t[]){2});
  KrValue results[5];

  const KrValue operands[] = {x, x};
  const KrValue einsum[] = {text("ij,kj->ik"), LIST(operands)};
  CALL("einsum", einsum, results);
  REQUIRE_ELEMENTS(results[0], 5, 15, 15, 45);

  const KrValue widths[] = {kr_int(0), kr_int(0), kr_int(1), kr_int(0)};
  const KrValue pad[] = {x, LIST(widths), text("reflect")};
  CALL("pad", pad, results);
  REQUIRE_ELEMENTS(results[0], 2, 1, 2, 6, 3, 6);

  const KrValue batch_norm[] = {x, none, none, none, none, kr_float(0.1), kr_float(0)};
  CALL("batch_norm_training", batch_norm, results);
  REQUIRE_ELEMENTS(results[0], -1, -1, 1, 1);
  REQUIRE_ELEMENTS(results[1], 2, 4);
  REQUIRE_ELEMENTS(results[2], 1, 4);
  REQUIRE_ELEMENTS(results[3], 2, 4);
  REQUIRE_ELEMENTS(results[4], 2, 8);

  const KrValue group_norm[] = {x, kr_int(1), none, none, kr_float(0)};
  CALL("group_norm", group_norm, results);
  REQUIRE_ELEMENTS(results[0], -1, 1, -1, 1);

  // Each head has one key, so it gets its group's value.
  const KrValue no = kr_bool(0);
  const KrValue yes = kr_bool(1);
  const KrValue grouped[] = {heads, groups, groups, none, no, none, none, no, none, yes, yes};
  CALL("scaled_dot_product_attention", grouped, results);
  REQUIRE_ELEMENTS(results[0], 1, 1, 2, 2);

  // Its one weight is then dropped or doubled, and so is the value.
  const KrValue attention[] = {heads, heads, heads, state, kr_float(0.5)};
  const KrValue dropout[] = {heads, state, kr_float(0.5)};
  CALL("dropout_attention", attention, results);
  CALL("dropout", dropout, results + 1);
  REQUIRE(takes_equal(results[0], kr_tensor_data(results[1].as.tensor), sizeof(data)));

  KrValue* const owned[] = {results + 1, &x, &heads, &groups, &state};
  for (int i = 0; i < COUNT(owned); ++i) api->value_release(owned[i]);
  return 0;
}
