// A program in plain C gives an operator a derivative, hooks a tensor and a node, and goes
// backward.

#include <string.h>

#include "keyrail/keyrail.h"
#include "tests/embedding/require.h"

static const KrApi* api;
static char order[16];

static KrValue call(const char* name, const KrValue* args, int32_t num_args) {
  KrValue result = kr_none();
  REQUIRE_OK(api->call(api->op_find(name), args, num_args, &result));
  return result;
}

static KrValue serve(const char* name, const char* schema, KrKernel kernel) {
  const KrOpDef op = {.size = sizeof(op), .schema = schema, .tags = KR_OP_SERVICE};
  const KrKernelDef body = {
      .size = sizeof(body), .op = name, .role = KR_ROLE_DECOMPOSITION, .kernel = kernel};
  REQUIRE_OK(api->op_define(NULL, &op, NULL));
  REQUIRE_OK(api->kernel_register(NULL, &body, NULL));
  return kr_op(api->op_find(name));
}

static KrError* times(KrValue x, double factor, KrValue* result) {
  const KrValue args[] = {x, kr_float(factor)};
  return api->call(api->op_find("multiply"), args, 2, result);
}

// (op, args, results, grads, needed)
static KrError* pass_straight_through(KrCall* self, const KrValue* args, KrValue* results) {
  (void)self;
  return times(args[3].as.items[0], 1, results);
}

static KrError* triple(KrCall* self, const KrValue* args, KrValue* results) {
  (void)self;
  order[strlen(order)] = *(char*)kr_payload(args[0].as.object);
  return times(args[1].as.items[0], 3, results);
}

static KrError* note(KrCall* self, const KrValue* args, KrValue* results) {
  (void)self, (void)results;
  order[strlen(order)] = *(char*)kr_payload(args[0].as.object);
  return NULL;
}

static KrValue hook(const char* how, KrValue target, KrValue function, char letter) {
  const KrObjectType def = {.size = sizeof(def), .name = "letter"};
  const KrObjectType* type = NULL;
  KrObject* state = NULL;
  REQUIRE_OK(api->object_type_new(&def, &type));
  REQUIRE_OK(api->object_new(type, 1, &state));
  *(char*)kr_payload(state) = letter;
  const KrValue handle = call(how, (KrValue[]){target, function, kr_object(state)}, 3);
  api->release(state);
  return handle;
}

static double backward_and_read(KrValue y, KrValue x) {
  call("autograd::backward", (KrValue[]){kr_list(&y, 1), kr_none(), kr_none(), kr_bool(1)}, 4);
  KrValue grad = call("autograd::get_grad", &x, 1);
  const double number = call("item", &grad, 1).as.f;
  api->value_release(&grad);
  return number;
}

int main(void) {
  api = keyrail_get_api(KR_ABI_VERSION);
  // So that autograd's keys lie above bit 31.
  for (int i = 0; i < 40; ++i) {
    const char name[] = {'k', (char)('a' + i / 26), (char)('a' + i % 26), '\0'};
    REQUIRE_OK(api->key_define(NULL, &(KrKeyDef){.size = sizeof(KrKeyDef), .name = name}));
  }
  REQUIRE_OK(api->plugin_load_default());
  const KrValue straight =
      serve("demo::straight",
            "demo::straight(Op op, Any args, Any results, Any grads, Any needed) -> Any",
            pass_straight_through);
  const KrValue tripler =
      serve("demo::triple", "demo::triple(Object state, Any args) -> Any", triple);
  const KrValue noter = serve("demo::note", "demo::note(Object state, Any args) -> Any", note);
  KrRegistration undo = 0;
  REQUIRE_OK(api->attribute_set(NULL, "floor", "derivative", &straight, &undo));

  KrValue x = call("full", (KrValue[]){kr_list(NULL, 0), kr_float(2.5)}, 2);
  call("autograd::set_requires_grad", (KrValue[]){x, kr_bool(1)}, 2);
  KrValue y = call("floor", &x, 1);
  KrValue node = call("autograd::grad_fn", &y, 1);
  KrValue handles[3];
  handles[0] = hook("autograd::hook_after", node, noter, 'a');
  handles[1] = hook("autograd::hook_before", node, noter, 'b');
  handles[2] = hook("autograd::hook_tensor", y, tripler, 't');
  REQUIRE(backward_and_read(y, x) == 3);
  REQUIRE(strcmp(order, "tba") == 0);

  call("autograd::remove_hook", &handles[2], 1);
  REQUIRE(backward_and_read(y, x) == 3 + 1);
  REQUIRE(strcmp(order, "tbaba") == 0);

  api->unregister(undo);
  api->value_release(&y);
  y = call("floor", &x, 1);
  REQUIRE(backward_and_read(y, x) == 3 + 1 + 0);

  // Only its storage tells a base that a view of it was given a history.
  KrValue base = call("full", (KrValue[]){kr_list(NULL, 0), kr_float(0)}, 2);
  KrValue view = call("slice", (KrValue[]){base, kr_list(NULL, 0)}, 2);
  KrValue written = call("add_", (KrValue[]){view, x}, 2);
  REQUIRE(base.as.tensor->storage->keys > UINT32_MAX);
  KrValue doubled = call("add", (KrValue[]){base, base}, 2);
  REQUIRE(backward_and_read(doubled, x) == 3 + 1 + 0 + 2);

  api->value_release(&doubled);
  api->value_release(&written);
  api->value_release(&view);
  api->value_release(&base);
  for (int i = 0; i < 3; ++i) api->value_release(&handles[i]);
  api->value_release(&node);
  api->value_release(&y);
  api->value_release(&x);
  return 0;
}
