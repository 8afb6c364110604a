// Loads a graph file and runs it, with no Python.
//
//   run_graph FILE NUMBER...
//
// The graph takes one tensor, which the numbers fill in row-major order. One of its sizes may be a
// variable. Each output gets a line.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "keyrail/keyrail.h"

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
  KrValue outline;  // [number of nodes, inputs, constants, outputs]
  call("proxy::outline", &graph, 1, &outline);
  const KrValue inputs = outline.as.items[1];  // Each is [kind, number].
  if (inputs.count != 1 || strcmp(inputs.as.items[0].as.items[0].as.chars, "value") != 0) {
    check(api->error_new(KR_ERROR_VALUE, "the graph has to take one tensor", NULL));
  }
  KrValue input;  // [name, dtype, device, shape, strides, offset]
  call("proxy::value", (KrValue[]){graph, inputs.as.items[0].as.items[1]}, 2, &input);
  const KrValue* fields = input.as.items;

  KrValue sizes[KR_MAX_RANK];
  for (uint32_t i = 0; i < fields[3].count; ++i) {
    const KrValue* term = fields[3].as.items[i].as.items;
    sizes[i] = strcmp(term[0].as.chars, "plain") == 0 ? term[1] : kr_int(-1);
  }
  KrValue shaped;
  KrValue fitted;
  call("reshape", (KrValue[]){vector, kr_list(sizes, fields[3].count)}, 2, &shaped);
  call("to", (KrValue[]){shaped, fields[2], fields[1]}, 3, &fitted);
  api->value_release(&shaped);
  api->value_release(&input);
  api->value_release(&outline);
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
