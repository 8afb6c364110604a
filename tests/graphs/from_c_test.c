// A program in plain C traces a function, looks inside the graph, and runs it under autograd.

#include <string.h>

#include "keyrail/graph.h"
#include "tests/embedding/require.h"

static const KrApi* api;

// Results are kept here, and released at the end.
static KrValue kept[512];
static int num_kept;

static KrValue call(const char* name, const KrValue* args, int32_t num_args) {
  REQUIRE(num_kept + KR_MAX_RESULTS < 512);
  const KrOp* op = api->op_find(name);
  KrValue* results = &kept[num_kept];
  REQUIRE_OK(api->call(op, args, num_args, results));
  num_kept += op->schema->num_results;
  return op->schema->num_results > 0 ? *results : kr_none();
}
#define CALL(name, ...) \
  call(name, (KrValue[]){__VA_ARGS__}, sizeof((KrValue[]){__VA_ARGS__}) / sizeof(KrValue))

static KrValue text(const char* chars) { return kr_string(chars, (uint32_t)strlen(chars)); }

static KrErrorCode code_of(KrError* error) {
  REQUIRE(error != NULL);
  const KrErrorCode code = error->code;
  api->error_free(error);
  return code;
}

static const KrKey* key(const char* name) {
  const KrKey* found = NULL;
  REQUIRE_OK(api->key_get(name, &found));
  return found;
}

static KrValue vector(int requires_grad) {
  const KrValue size = kr_int(3);
  const KrValue x = CALL("full", kr_list(&size, 1), kr_float(2));
  CALL("autograd::set_requires_grad", x, kr_bool(requires_grad));
  return x;
}

static int has_text(const KrGraphView* view, KrGraphText what, int64_t index, const char* wanted) {
  KrValue found;
  REQUIRE_OK(view->text(view, what, (int32_t)index, &found));
  const int same = strcmp(found.as.chars, wanted) == 0;
  api->value_release(&found);
  return same;
}

// concat([x, weight]), with a variable for the size of x.
static KrValue trace_concat(KrValue weight) {
  const KrValue example = vector(0);
  const KrValue mode = CALL("fake::new_mode", kr_bool(1));
  REQUIRE_OK(api->mode_push(key("fake_twins"), mode.as.object));
  REQUIRE_OK(api->mode_push(key("fake"), mode.as.object));
  const KrValue both[] = {CALL("fake::symbolic", mode, example, text("x")), weight};
  const KrValue trace = CALL("proxy::new_trace", kr_list(NULL, 0));
  CALL("proxy::add_input", trace, example, both[0], text("x"));
  REQUIRE_OK(api->mode_push(key("proxy"), trace.as.object));
  const KrValue joined = CALL("concat", kr_list(both, 2));
  CALL("proxy::set_outputs", trace, kr_list(&joined, 1));
  REQUIRE_OK(api->mode_pop(key("proxy"), trace.as.object));
  REQUIRE_OK(api->mode_pop(key("fake"), mode.as.object));
  REQUIRE_OK(api->mode_pop(key("fake_twins"), mode.as.object));
  KrValue graph;
  REQUIRE_OK(api->call(api->op_find("proxy::finish"), &trace, 1, &graph));
  return graph;
}

static void test_the_view(void) {
  const KrValue weight = vector(0);
  KrValue graph = trace_concat(weight);
  const KrGraphView* view = kr_graph_view(CALL("proxy::view", graph).as.object);
  api->value_release(&graph);  // The view keeps it.
  REQUIRE(view->size == sizeof(KrGraphView));
  REQUIRE(view->num_nodes == 1 && view->num_inputs == 1 && view->num_outputs == 1);

  KrNodeInfo node = {.size = sizeof(node)};
  REQUIRE_OK(view->node(view, 0, &node));
  REQUIRE(node.op == api->op_find("concat"));
  REQUIRE(node.args[0].tag == KR_GRAPH_LIST && node.args[0].count == 2);
  const KrValue* operands = node.args[0].as.items;
  REQUIRE(operands[0].tag == KR_GRAPH_VALUE && operands[0].as.i == view->inputs[0].as.i);
  REQUIRE(node.results[0].as.i == view->outputs[0].as.i);
  REQUIRE(has_text(view, KR_TEXT_NODE, 0, "concat([x, c0])"));
  REQUIRE(has_text(view, KR_TEXT_VALUE, operands[1].as.i, "c0"));

  KrValueInfo value = {.size = sizeof(value)};
  REQUIRE_OK(view->value(view, (int32_t)operands[1].as.i, &value));
  REQUIRE(value.constant == weight.as.tensor && value.producer == -1);
  const KrValue three = kr_graph_size(value.layout.shape[0]);
  REQUIRE(three.tag == KR_INT && three.as.i == 3);

  REQUIRE_OK(view->value(view, (int32_t)node.results[0].as.i, &value));
  REQUIRE(value.constant == NULL && value.producer == 0 && value.device == api->device_host());
  const KrValue size = kr_graph_size(value.layout.shape[0]);
  REQUIRE(size.tag == KR_GRAPH_EXPRESSION);
  REQUIRE(has_text(view, KR_TEXT_EXPRESSION, size.as.i, "s0 + 3"));
  REQUIRE(has_text(view, KR_TEXT_SOURCE, size.as.i, "x.shape[0] + 3"));
  KrExpressionInfo sum = {.size = sizeof(sum)};
  REQUIRE_OK(view->expression(view, (int32_t)size.as.i, &sum));
  REQUIRE(sum.op == KR_SYM_ADD && sum.a.tag == KR_GRAPH_EXPRESSION && sum.b.as.i == 3);
  REQUIRE_OK(view->expression(view, (int32_t)sum.a.as.i, &sum));
  REQUIRE(sum.op == KR_SYM_VARIABLE && sum.a.tag == KR_NONE);

  // A program with an older header has a shorter struct.
  KrNodeInfo shorter = {.size = offsetof(KrNodeInfo, args)};
  REQUIRE_OK(view->node(view, 0, &shorter));
  REQUIRE(shorter.op == node.op && shorter.args == NULL);

  KrValue unused;
  REQUIRE(code_of(view->node(view, 1, &node)) == KR_ERROR_INDEX);
  REQUIRE(code_of(view->value(view, -1, &value)) == KR_ERROR_INDEX);
  REQUIRE(code_of(view->expression(view, view->num_expressions, &sum)) == KR_ERROR_INDEX);
  REQUIRE(code_of(view->node(view, 0, &(KrNodeInfo){0})) == KR_ERROR_VALUE);
  REQUIRE(code_of(view->text(view, 0, 0, &unused)) == KR_ERROR_VALUE);
}

// With scale = detach(w) * 3, it adds scale to total, and gives w * scale and scale.
static KrValue trace_step(void) {
  const KrValue w = vector(1);
  const KrValue total = vector(0);
  const KrValue trace = CALL("proxy::new_trace", kr_list(NULL, 0));
  CALL("proxy::add_input", trace, w, w, text("w"));
  CALL("proxy::add_input", trace, total, total, text("total"));
  REQUIRE_OK(api->mode_push(key("proxy"), trace.as.object));
  const KrValue scale = CALL("multiply", CALL("autograd::detach", w), kr_int(3));
  CALL("add_", total, scale);
  const KrValue outputs[] = {CALL("multiply", w, scale), scale};
  CALL("proxy::set_outputs", trace, kr_list(outputs, 2));
  REQUIRE_OK(api->mode_pop(key("proxy"), trace.as.object));
  return CALL("proxy::finish", trace);
}

static int requires_grad(KrValue x) { return CALL("autograd::requires_grad", x).as.i != 0; }

static int refuses_gradient(KrValue x) {
  const KrValue sum = CALL("sum", x);
  const KrValue outputs = kr_list(&sum, 1);
  return code_of(api->call(api->op_find("autograd::backward"), &outputs, 1, NULL)) ==
         KR_ERROR_NOT_IMPLEMENTED;
}

static void test_an_opaque_run(KrValue graph) {
  KrValue inputs[] = {vector(1), vector(0)};
  const KrValue* outputs = CALL("proxy::run", graph, kr_list(inputs, 2)).as.items;
  REQUIRE(CALL("item", CALL("sum", outputs[0])).as.f == 36);
  REQUIRE(refuses_gradient(outputs[0]));
  REQUIRE(!requires_grad(outputs[1]) && !requires_grad(inputs[1]));

  // The trace cannot tell what depends on a tensor that had no history then.
  inputs[1] = CALL("multiply", vector(1), kr_int(1));
  outputs = CALL("proxy::run", graph, kr_list(inputs, 2)).as.items;
  REQUIRE(refuses_gradient(outputs[1]) && refuses_gradient(inputs[1]));

  inputs[0] = vector(0);
  inputs[1] = vector(0);
  REQUIRE(!CALL("proxy::refuses_gradients", graph, kr_list(inputs, 2)).as.i);
  REQUIRE(!requires_grad(CALL("proxy::run", graph, kr_list(inputs, 2)).as.items[0]));
}

// Even a program that lets autograd record its calls gets no wrong gradient.
static void test_an_opaque_run_by_nodes(KrValue graph, int records) {
  const KrValue inputs[] = {vector(1), vector(0)};
  const KrValue run = CALL("proxy::begin", graph, kr_list(inputs, 2));
  REQUIRE(CALL("proxy::refuses_gradients", graph, kr_list(inputs, 2)).as.i);
  CALL("autograd::set_enabled", kr_bool(records));
  const KrValue scale = CALL("multiply", inputs[0], kr_int(3));
  CALL("add_", inputs[1], scale);
  const KrValue outputs[] = {CALL("multiply", inputs[0], scale), scale};
  CALL("autograd::set_enabled", kr_bool(1));
  CALL("proxy::end", run, kr_list(inputs, 2), kr_list(outputs, 2));
  REQUIRE(refuses_gradient(outputs[0]));
  REQUIRE(records ? refuses_gradient(scale) : !requires_grad(scale));
  REQUIRE(records ? refuses_gradient(inputs[1]) : !requires_grad(inputs[1]));
}

// Earlier releases kept the histories in the interface. These differ from the trace's.
static void test_histories_in_the_interface(KrValue graph) {
  const KrValue interface = text(
      "{\"result\":[\"tuple\",[\"slot\"],[\"slot\"]],\"opaque\":[[true,false],[false,true],true]}");
  const KrValue loaded = CALL("proxy::deserialize", CALL("proxy::serialize", graph, interface));
  const KrValue inputs[] = {vector(1), vector(0)};
  const KrValue* outputs = CALL("proxy::run", loaded, kr_list(inputs, 2)).as.items;
  REQUIRE(!requires_grad(outputs[0]) && requires_grad(outputs[1]) && requires_grad(inputs[1]));
}

int main(void) {
  api = keyrail_get_api(KR_ABI_VERSION);
  REQUIRE_OK(api->plugin_load_default());
  test_the_view();
  const KrValue graph = trace_step();
  test_an_opaque_run(graph);
  test_an_opaque_run(CALL("proxy::optimize", graph));
  test_an_opaque_run(CALL("proxy::deserialize", CALL("proxy::serialize", graph)));
  test_an_opaque_run_by_nodes(graph, 0);
  test_an_opaque_run_by_nodes(graph, 1);
  test_histories_in_the_interface(graph);
  while (num_kept > 0) api->value_release(&kept[--num_kept]);
  return 0;
}
