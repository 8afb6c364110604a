// Compiling graphs: what `KrDeviceDef.compile` is given. It is optional, and only a device that has
// that entry includes this header.
//
// Before a graph first runs with no mode watching, the host shows it to each device that it uses.
// The device reads its nodes and values, and takes any number of parts, up to the whole graph as
// one. Whatever it leaves is dispatched as usual. Guards stay with the host.
//
// `compile` returns NULL to keep what it took, KR_ERROR_DECLINED to give it all back, or another
// error, which fails this run. It is called on the thread that runs the graph, after the driver has
// started. It is called again for other values of a symbolic graph's variables, and after any
// registration. Threads that start together may each call it, and all but one result is dropped.
#ifndef KEYRAIL_COMPILE_H_
#define KEYRAIL_COMPILE_H_

#include "keyrail/keyrail.h"

// The tag that stands for a tensor among a node's arguments and results, in lists too. `as.i` is
// the number of a KrGraphValue. No function of KrApi takes it.
enum { KR_GRAPH_VALUE = 1000 };

enum {
  // A weight, or a view of one: a `constant`, or an input that was declared to be one, as a model's
  // parameters and buffers are. Most runs pass the same tensor, so a packed copy may be worth
  // keeping. It is no promise: a run may pass another, or one whose elements have changed.
  KR_VALUE_WEIGHT = 1 << 0,
  // A weight that the program changes only by operators, `storage_copy` and exports, and of which
  // it can afford a second copy. That copy is good for as long as the storage is not imported, has
  // no `pins`, and keeps its `version` and its `uncounted_writes`.
  KR_VALUE_CACHEABLE = 1 << 1,
};

// One tensor, as a node made it or left it. Set `size`; the host fills as much as fits.
typedef struct KrGraphValue {
  uint64_t size;
  // Only numbers. `shape` and `strides` are NULL if data decides them. A run may put the `base` at
  // another offset, and its views with it, and may give an axis of size 1 any stride. A float8 type
  // that `KrDeviceDef.dtypes` lacks is shown as uint8, with no `constant`.
  KrLayout layout;
  const KrDevice* device;
  // The tensor that the graph holds, such as a weight, or NULL. Every run passes it again. Its
  // elements may change between runs: `storage->version` counts the writes that Keyrail makes.
  const KrTensor* constant;
  int32_t producer;  // The index of a node, or -1 for an input or a constant.
  // The first value on its storage: itself, unless it is a view or the result of a write.
  int32_t base;
  // The last node that uses any value on that storage; `num_nodes` if it outlives the run.
  int32_t last_use;
  int32_t reserved;
  uint64_t flags;  // KR_VALUE_WEIGHT. The first release does not fill it, so start it as zero.
} KrGraphValue;

enum {
  // The device may take it. That is withheld from a node that computes on another device, that
  // hands data to the host or whose sizes depend on data, that depends on how tensors lie in their
  // storages, whose kernel on this device the program or a second plugin has overridden, or that
  // has a float8 type that `KrDeviceDef.dtypes` lacks.
  KR_NODE_OFFERED = 1 << 0,
};

// One call of an operator. Set `size`; the host fills as much as fits.
typedef struct KrGraphNode {
  uint64_t size;
  const KrOp* op;
  // As many of each as the schema has, with numbers for symbols. NULL unless it is offered. Its
  // tensors are on this device, except for arguments on the host, such as a literal's data. A
  // later release may add arguments: leave a node that sets one to anything but its default.
  const KrValue* args;
  const KrValue* results;
  uint32_t flags;
  uint32_t reserved;
} KrGraphNode;

// What a part knows of one run, valid until it returns.
typedef struct KrPartCall {
  const KrDevice* device;
  void* data;    // KrPartDef.data
  void* stream;  // The current stream's handle, or NULL.
  // By value number, borrowed, with the layouts that were shown. Take handles from their storages.
  // - Its inputs: each argument of its nodes that none of them makes.
  // - Its results, which the host has allocated: each `base` that one of its nodes makes, and whose
  //   `last_use` is after its last node.
  // Read no other entry. The host makes the views that are needed later, and counts the writes.
  KrTensor* const* tensors;
} KrPartCall;

enum {
  // A result may be the very same elements as an input of its layout that nothing else will read.
  // Neither is ever a kept value.
  KR_PART_IN_PLACE = 1 << 0,
};

// Nodes that run as one, at the place of the last of them.
typedef struct KrPartDef {
  uint64_t size;
  const char* name;  // For people. Default: "part".
  // Indices of offered nodes that no other part has, ascending. It may skip a node only if that one
  // is offered and uses none of its values, and neither that one nor any of its own writes.
  const int32_t* nodes;
  int32_t num_nodes;
  uint32_t flags;
  // Required. Does what the nodes would do in order, and follows the rules of a device kernel: it
  // may run on several threads at once, queues its work on `stream`, and has consumed inputs on the
  // host when it returns. After KR_ERROR_DECLINED, with nothing written, the nodes are dispatched.
  KrError* (*run)(const KrPartCall* call);
  void* data;
  // Called once, on any thread, after the part was refused or dropped and its last run has
  // returned. Work that it queued may still be pending.
  void (*destroy)(void* data);
} KrPartDef;

// A value that stays in a form of the device's own, such as channels-last or blocked, from the part
// that makes it to the parts that read it. Its tensor and its views still have the layouts that
// were shown, and the form lies in the `nbytes` that start at the value's first element.
typedef struct KrKeptDef {
  uint64_t size;
  // A `base` that one of the device's parts makes, and that does not outlive the run. Every node
  // that uses its storage has to be in one of those parts, or be an offered view.
  int32_t value;
  uint32_t reserved;
  uint64_t nbytes;  // The host gives it at least as many as its layout needs, too.
  // Required. Writes the elements to `plain`, a new tensor of the layout that was shown, as a part
  // would, and leaves `kept` as it is. If a part that uses a kept value cannot run, the host
  // restores all of them, and dispatches the nodes of such parts for the rest of that run. A
  // watcher may call it too.
  KrError* (*restore)(void* data, const KrTensor* kept, KrTensor* plain, void* stream);
  void* data;
  void (*destroy)(void* data);  // As KrPartDef.destroy.
} KrKeptDef;

enum {
  // The graph was optimized, which lets a part round otherwise than its nodes would: it may add in
  // another order, fuse a product with a sum, or fold constant factors. A NaN or an infinity still
  // has to reach the same results. Without this flag a part gives the bits of the device's kernels.
  KR_COMPILE_MAY_ROUND = 1 << 0,
};

// One graph, with one set of sizes. It and all that it gives are valid until `compile` returns, on
// that thread: copy what a part needs. Each function fails with KR_ERROR_VALUE on a bad argument.
struct KrCompilation {
  uint64_t size;      // The host's sizeof, which says what entries it has.
  int32_t num_nodes;  // In the order in which they run.
  int32_t num_values;
  KrError* (*node)(KrCompilation* self, int32_t index, KrGraphNode* out);
  KrError* (*value)(KrCompilation* self, int32_t number, KrGraphValue* out);
  // Owns `part->data` from the call on, even if it fails.
  KrError* (*take)(KrCompilation* self, const KrPartDef* part);
  uint64_t flags;  // KR_COMPILE_MAY_ROUND. From ABI version 2.
  // From ABI version 2. Call it before or after taking the parts: the host checks them against each
  // other when `compile` returns. Owns `kept->data` from the call on, even if it fails.
  KrError* (*keep)(KrCompilation* self, const KrKeptDef* kept);
};

#endif  // KEYRAIL_COMPILE_H_
