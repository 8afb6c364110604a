// Loads a graph file and runs it, with no Python.
//
//   run_graph FILE NUMBER...
//
// The graph takes one tensor, which the numbers fill in row-major order. One of its sizes may be a
// variable. Each output gets a line.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "keyrail/graph.h"

static const KrApi* api;

static void check(KrError* error) {
  if (error == NULL) return;
  fprintf(stderr, "run_graph: %s\n", error->message);
  _Exit(1);
}

static void call(const char* name, const KrValue* args, int32_t num_args, KrValue* results) {
  const KrOp* op = NULL;
  check(api->op_get(name, &op));
  check(api->call(op, args, num_args, results));
}

static KrValue parse_vector(char** words, KrSize count) {
  const KrLayout layout = {1, KR_DTYPE_FLOAT64, &count, NULL, 0};
  KrTensor* vector = NULL;
  check(api->tensor_new(api->device_host(), &layout, 0, &vector));
  double* numbers = kr_tensor_data(vector);
  for (KrSize i = 0; i < count; ++i) {
    char* end = NULL;
    numbers[i] = strtod(words[i], &end);
    if (end == words[i] || *end != '\0') {
      check(api->error_new(KR_ERROR_VALUE, "only numbers may follow the file", NULL));
    }
  }
  return kr_tensor(vector);
}

// Gives the vector the shape, device and dtype of the graph's input.
static KrValue fit_to_input(KrValue graph, KrValue vector) {
  KrValue object;
  call("proxy::view", &graph, 1, &object);
  const KrGraphView* view = kr_graph_view(object.as.object);
  if (view->num_inputs != 1 || view->inputs[0].tag != KR_GRAPH_VALUE) {
    check(api->error_new(KR_ERROR_VALUE, "the graph has to take one tensor", NULL));
  }
  KrValueInfo input = {.size = sizeof(input)};
  check(view->value(view, (int32_t)view->inputs[0].as.i, &input));

  KrValue sizes[KR_MAX_RANK];
  for (int32_t i = 0; i < input.layout.ndim; ++i) {
    const KrValue size = kr_graph_size(input.layout.shape[i]);
    sizes[i] = size.tag == KR_INT ? size : kr_int(-1);
  }
  KrValue shaped;
  KrValue fitted;
  call("reshape", (KrValue[]){vector, kr_list(sizes, (uint32_t)input.layout.ndim)}, 2, &shaped);
  call("to", (KrValue[]){shaped, kr_device(input.device), kr_dtype(input.layout.dtype)}, 3,
       &fitted);
  api->value_release(&shaped);
  api->value_release(&object);
  return fitted;
}

static void print_output(KrValue output) {
  if (output.tag != KR_TENSOR) {  // A symbolic graph can also give sizes.
    printf("%g\n", output.tag == KR_FLOAT ? output.as.f : (double)output.as.i);
    return;
  }
  KrValue converted;
  KrValue row_major;
  call("astype", (KrValue[]){output, kr_dtype(KR_DTYPE_FLOAT64)}, 2, &converted);
  call("read_data", &converted, 1, &row_major);
  const double* numbers = kr_tensor_data(row_major.as.tensor);
  for (KrSize i = 0; i < row_major.as.tensor->numel; ++i) printf(i > 0 ? " %g" : "%g", numbers[i]);
  printf("\n");
  api->value_release(&row_major);
  api->value_release(&converted);
}

int main(int argc, char** argv) {
  if (argc < 2) {
    fprintf(stderr, "usage: run_graph FILE NUMBER...\n");
    return 2;
  }
  api = keyrail_get_api(KR_ABI_VERSION);
  check(api->plugin_load_default());

  const KrValue path = kr_string(argv[1], (uint32_t)strlen(argv[1]));
  KrValue loaded[2];  // The graph, and text that says how Python calls it.
  call("proxy::load", &path, 1, loaded);

  KrValue numbers = parse_vector(argv + 2, argc - 2);
  KrValue input = fit_to_input(loaded[0], numbers);
  KrValue outputs;
  call("proxy::run", (KrValue[]){loaded[0], kr_list(&input, 1)}, 2, &outputs);
  for (uint32_t i = 0; i < outputs.count; ++i) print_output(outputs.as.items[i]);

  api->value_release(&outputs);
  api->value_release(&input);
  api->value_release(&numbers);
  api->value_release(&loaded[1]);
  api->value_release(&loaded[0]);
  return 0;
}
