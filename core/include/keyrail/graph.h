// Looking inside a graph: its nodes, its values and the expressions that its sizes follow.
//
//   KrValue object;
//   api->call(api->op_find("proxy::view"), &graph, 1, &object);
//   const KrGraphView* view = kr_graph_view(object.as.object);
//   for (int32_t i = 0; i < view->num_nodes; ++i) {
//     KrNodeInfo node = {.size = sizeof(node)};
//     view->node(view, i, &node);
//     puts(node.op->name);
//   }
//   api->value_release(&object);
//
// The object keeps the graph alive. The view and every pointer that it gives are borrowed from that
// object, and last as long as it does. Nothing here changes, so any thread may use it at any time.
#ifndef KEYRAIL_GRAPH_H_
#define KEYRAIL_GRAPH_H_

#include "keyrail/compile.h"

// A *term* is a KrValue in a graph. It is an ordinary value, or it has the tag KR_GRAPH_VALUE, for
// a tensor, or one of these. No function of KrApi takes those four.
enum {
  KR_GRAPH_EXPRESSION = 1001,  // A number that differs between runs. `as.i` says which expression.
  KR_GRAPH_LIST = 1002,        // Like KR_LIST, with a tensor or an expression somewhere inside.
  KR_GRAPH_SLICE = 1003,       // Like KR_SLICE, with an expression inside.
};

// A size, a stride or an offset in KrValueInfo, as a term: KR_INT or KR_GRAPH_EXPRESSION.
static inline KrValue kr_graph_size(KrSize size) {
  KrValue term = kr_int(size);
  if (kr_size_is_symbolic(size)) {
    term.tag = KR_GRAPH_EXPRESSION;
    term.as.i = size & INT64_MAX;
  }
  return term;
}

// In each of the next three, set `size`; the view fills as much as fits.

// One tensor, as a node made it or left it.
typedef struct KrValueInfo {
  uint64_t size;
  KrLayout layout;           // Read its sizes through `kr_graph_size`. None is a KrSym.
  const KrDevice* device;    // NULL for a number that no value of the graph has.
  const KrTensor* constant;  // The tensor that the graph holds, such as a weight, or NULL.
  int32_t producer;          // The index of a node, or -1 for an input or a constant.
  uint32_t flags;            // KR_VALUE_WEIGHT.
} KrValueInfo;

// One call of an operator.
typedef struct KrNodeInfo {
  uint64_t size;
  const KrOp* op;
  // As many terms of each as the schema has. A tensor among the results is a new value, even if it
  // was written in place. Anything else there was read by the program.
  const KrValue* args;
  const KrValue* results;
  const int32_t* last_uses;  // The values that nothing needs after this node.
  int32_t num_last_uses;
  int32_t reserved;
} KrNodeInfo;

// `a op b`, where each is a number or an earlier expression. KR_SYM_VARIABLE has two nones.
typedef struct KrExpressionInfo {
  uint64_t size;
  KrValue a;
  KrValue b;
  KrSymOp op;
  int32_t reserved;
} KrExpressionInfo;

typedef int32_t KrGraphText;
enum {
  KR_TEXT_NODE = 1,        // "sum(v0, axis=[1])"
  KR_TEXT_VALUE = 2,       // "v0"
  KR_TEXT_EXPRESSION = 3,  // "s0 + 1"
  KR_TEXT_SOURCE = 4,      // An expression in terms of the arguments: "x.shape[0] + 1"
};

// Each function fails with KR_ERROR_INDEX if there is no such index, and with KR_ERROR_VALUE on
// another bad argument.
typedef struct KrGraphView KrGraphView;
struct KrGraphView {
  uint64_t size;           // The plugin's sizeof, which says what entries it has.
  const KrValue* inputs;   // Terms, in the order of a call: a value, or a variable for an int.
  const KrValue* outputs;  // Terms: values, expressions and numbers.
  int32_t num_inputs;
  int32_t num_outputs;
  int32_t num_nodes;  // In the order in which they run.
  int32_t num_values;
  int32_t num_expressions;
  int32_t reserved;
  KrError* (*node)(const KrGraphView* self, int32_t index, KrNodeInfo* out);
  KrError* (*value)(const KrGraphView* self, int32_t index, KrValueInfo* out);
  KrError* (*expression)(const KrGraphView* self, int32_t index, KrExpressionInfo* out);
  // Text for people, as a string that the caller owns.
  KrError* (*text)(const KrGraphView* self, KrGraphText what, int32_t index, KrValue* out);
};

// Takes what the service `proxy::view(Object graph) -> Object` gave.
static inline const KrGraphView* kr_graph_view(KrObject* object) {
  return (const KrGraphView*)kr_payload(object);
}

#endif  // KEYRAIL_GRAPH_H_
