// A plugin in plain C adds a mode key, and a program in plain C enters that mode.

#include "keyrail/keyrail.h"
#include "tests/embedding/require.h"

static const KrApi* api;

static KrValue call(const char* name, const KrValue* args, int32_t num_args) {
  KrValue result;
  REQUIRE_OK(api->call(api->op_find(name), args, num_args, &result));
  return result;
}

// Three operators.
static int64_t sum_below(int64_t stop) {
  const KrValue limit = kr_int(stop);
  KrValue range = call("arange", &limit, 1);
  KrValue total = call("sum", &range, 1);
  const KrValue number = call("item", &total, 1);
  api->value_release(&range);
  api->value_release(&total);
  return number.as.i;
}

int main(void) {
  api = keyrail_get_api(KR_ABI_VERSION);
  const KrKey* key = NULL;
  REQUIRE_OK(api->key_get("counting", &key));
  REQUIRE(key->mask == 0);
  REQUIRE_OK(api->plugin_load_default());
  REQUIRE(key->mask != 0);

  KrValue outer = call("counting::new", NULL, 0);
  KrValue inner = call("counting::new", NULL, 0);
  REQUIRE_OK(api->mode_push(key, outer.as.object));
  REQUIRE(sum_below(4) == 6);
  REQUIRE_OK(api->mode_push(key, inner.as.object));
  REQUIRE(sum_below(5) == 10);
  REQUIRE_OK(api->mode_pop(key, inner.as.object));
  REQUIRE_OK(api->mode_pop(key, outer.as.object));
  REQUIRE(sum_below(6) == 15);

  REQUIRE(call("counting::read", &outer, 1).as.i == 6);
  REQUIRE(call("counting::read", &inner, 1).as.i == 3);
  api->value_release(&outer);
  api->value_release(&inner);
  return 0;
}
