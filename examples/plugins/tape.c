// The device "tape", which has a graph compiler and no kernels. It takes a graph whole if that is
// float32 arithmetic on row-major tensors of one size, and otherwise declines. Its "machine code"
// is a list of instructions that it runs for each element in turn: put your compiler's calls there.

#include <stdlib.h>
#include <string.h>

#include "keyrail/compile.h"

static const KrApi* api;

enum { kMostValues = 256 };

typedef struct {
  char sign;  // '+', '-', '*' or '/'; 'L' loads `out` from its tensor, and 'S' stores it.
  int32_t out;
  int32_t in[2];  // The numbers of values, or -1 for the constant beside it.
  float constant[2];
} Instruction;

typedef struct {
  const KrDevice* device;
  int64_t count;  // Of the elements in each tensor.
  int32_t length;
  Instruction code[4 * kMostValues];
} Program;

static KrError* run(const KrPartCall* call) {
  const Program* program = call->data;
  float values[kMostValues] = {0};
  for (int64_t i = 0; i < program->count; ++i) {
    for (const Instruction* at = program->code; at != program->code + program->length; ++at) {
      if (at->sign == 'L' || at->sign == 'S') {
        const KrTensor* tensor = call->tensors[at->out];
        float* element = (float*)tensor->storage->data + tensor->layout.offset + i;
        at->sign == 'L' ? (values[at->out] = *element) : (*element = values[at->out]);
        continue;
      }
      const float a = at->in[0] >= 0 ? values[at->in[0]] : at->constant[0];
      const float b = at->in[1] >= 0 ? values[at->in[1]] : at->constant[1];
      values[at->out] = at->sign == '+'   ? a + b
                        : at->sign == '-' ? a - b
                        : at->sign == '*' ? a * b
                                          : a / b;
    }
  }
  return NULL;
}

static KrError* decline(const char* why) { return api->error_new(KR_ERROR_DECLINED, why, NULL); }

// Checks a tensor. If it comes from outside and `sign` is 'L', or is needed there and `sign` is
// 'S', adds that instruction.
static KrError* add_transfer(KrCompilation* graph, int32_t number, char sign, Program* program) {
  KrGraphValue value = {.size = sizeof value};
  KrError* error = graph->value(graph, number, &value);
  if (error) return error;
  const KrLayout* layout = &value.layout;
  int suits = value.device == program->device && layout->dtype == KR_DTYPE_FLOAT32;
  int64_t count = 1;
  for (int32_t i = layout->ndim - 1; suits && i >= 0; count *= layout->shape[i--]) {
    suits = layout->shape[i] == 1 || layout->strides[i] == count;
  }
  if (program->length == 0) program->count = count;
  if (!suits || count != program->count) return decline("tape cannot hold this tensor");
  if (sign == 'L' ? value.producer < 0 : value.last_use == graph->num_nodes) {
    program->code[program->length++] = (Instruction){.sign = sign, .out = number};
  }
  return NULL;
}

static KrError* add_node(KrCompilation* graph, int32_t index, Program* program) {
  KrGraphNode node = {.size = sizeof node};
  KrError* error = graph->node(graph, index, &node);
  if (error) return error;
  static const char* const names[] = {"add", "subtract", "multiply", "divide"};
  Instruction next = {.in = {-1, -1}};
  for (int k = 0; k < 4; ++k) {
    if (strcmp(node.op->name, names[k]) == 0) next.sign = "+-*/"[k];
  }
  if (!(node.flags & KR_NODE_OFFERED) || !next.sign) return decline("tape lacks this operator");
  // A later release may add arguments, which only their defaults make safe to ignore.
  for (int32_t k = 2; k < node.op->schema->num_args; ++k) {
    const KrValue given = node.args[k];
    const KrValue usual = node.op->schema->args[k].default_value;
    if (given.tag != usual.tag || (given.tag != KR_NONE && given.as.i != usual.as.i)) {
      return decline("tape does not know this argument");
    }
  }
  for (int k = 0; !error && k < 2; ++k) {
    const KrValue arg = node.args[k];
    if (arg.tag == KR_GRAPH_VALUE) {
      next.in[k] = (int32_t)arg.as.i;
      error = add_transfer(graph, next.in[k], 'L', program);
    } else if (arg.tag == KR_FLOAT || arg.tag == KR_INT) {
      next.constant[k] = arg.tag == KR_FLOAT ? (float)arg.as.f : (float)arg.as.i;
    } else {
      error = decline("tape cannot hold this number");
    }
  }
  if (error) return error;
  next.out = (int32_t)node.results[0].as.i;
  program->code[program->length++] = next;
  return add_transfer(graph, next.out, 'S', program);
}

static KrError* compile(const KrDevice* device, KrCompilation* graph) {
  if (graph->num_nodes == 0 || graph->num_values > kMostValues) return decline("not for tape");
  Program* program = calloc(1, sizeof *program);
  if (!program) return api->error_new(KR_ERROR_MEMORY, "tape has no room for a program", NULL);
  program->device = device;
  int32_t nodes[kMostValues];  // Each node that it accepts makes one value.
  KrError* error = NULL;
  for (int32_t index = 0; !error && index < graph->num_nodes; ++index) {
    error = add_node(graph, index, program);
    if (!error) nodes[index] = index;
  }
  if (error) {
    free(program);
    return error;
  }
  const KrPartDef part = {
      .size = sizeof part,
      .name = "tape program",
      .nodes = nodes,
      .num_nodes = graph->num_nodes,
      .run = run,
      .data = program,
      .destroy = free,
  };
  return graph->take(graph, &part);
}

static KrError* allocate(const KrDevice* device, uint64_t nbytes, void** handle) {
  (void)device;
  *handle = malloc(nbytes);
  return *handle ? NULL : api->error_new(KR_ERROR_MEMORY, "tape has no block that large", NULL);
}

static void release(const KrDevice* device, void* handle, uint64_t nbytes) {
  (void)device, (void)nbytes;
  free(handle);
}

static KrError* copy(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* stream) {
  (void)stream;
  memcpy((char*)to->handle + to->offset, (const char*)from->handle + from->offset, nbytes);
  return NULL;
}

KrError* keyrail_plugin_init(const KrApi* host, KrPlugin* plugin) {
  api = host;
  const KrDeviceDef device = {
      .size = sizeof device,
      .name = "tape",
      .allocate = allocate,
      .free = release,
      .copy = copy,
      .compile = compile,
  };
  KrError* error = kr_plugin_begin(api, plugin, "tape");
  return error ? error : api->device_define(plugin, &device);
}
