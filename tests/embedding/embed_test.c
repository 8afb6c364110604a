// A program in plain C embeds the core, loads the plugins, and runs an operator on its own memory.

#include <string.h>

#include "keyrail/keyrail.h"
#include "tests/embedding/require.h"

static void note_release(void* released) { *(int*)released = 1; }

int main(void) {
  const KrApi* api = keyrail_get_api(KR_ABI_VERSION);
  REQUIRE_OK(api->plugin_load_default());

  float data[] = {1, 2, 3, 4, 5, 6};
  int64_t shape[] = {2, 3};
  const DLTensor source = {data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
  int released = 0;
  KrTensor* matrix = NULL;
  REQUIRE_OK(api->dlpack_import(&source, 0, note_release, &released, &matrix));

  const KrValue axis = kr_int(1);
  const KrValue args[] = {kr_tensor(matrix), kr_list(&axis, 1)};
  KrValue sums;
  REQUIRE_OK(api->call(api->op_find("sum"), args, 2, &sums));
  const float* result = kr_tensor_data(sums.as.tensor);
  REQUIRE(sums.as.tensor->numel == 2 && result[0] == 6 && result[1] == 15);
  api->value_release(&sums);

  const KrValue mismatched[] = {kr_tensor(matrix), kr_tensor(matrix)};
  KrValue product;
  KrError* error = api->call(api->op_find("matmul"), mismatched, 2, &product);
  REQUIRE(error != NULL && error->code == KR_ERROR_VALUE && strcmp(error->op, "matmul") == 0);
  REQUIRE(strcmp(error->message,
                 "cannot multiply shapes (2, 3) and (2, 3): inner sizes 3 and 2 differ") == 0);
  api->error_free(error);

  REQUIRE(!released);
  api->release(&matrix->object);
  REQUIRE(released);
  return 0;
}
