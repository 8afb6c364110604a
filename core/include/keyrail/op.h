// Operators, their schemas, kernels and dispatch keys.
#ifndef KEYRAIL_OP_H_
#define KEYRAIL_OP_H_

#include "keyrail/symbolic.h"

// The types of a schema, with the word that it writes for each.
typedef int32_t KrType;
enum {
  KR_TYPE_TENSOR = 1,   // Tensor
  KR_TYPE_OPERAND = 2,  // Operand: a Tensor or a Scalar
  KR_TYPE_SCALAR = 3,   // Scalar: any number, which has no dtype of its own
  KR_TYPE_SYM_INT = 4,  // SymInt
  KR_TYPE_INT = 5,      // int
  KR_TYPE_FLOAT = 6,    // float
  KR_TYPE_BOOL = 7,     // bool
  KR_TYPE_STRING = 8,   // str
  KR_TYPE_DTYPE = 9,    // DType
  KR_TYPE_DEVICE = 10,  // Device
  KR_TYPE_INDEX = 11,   // Index: a SymInt, a slice, an ellipsis, or none for a new axis
  KR_TYPE_OP = 12,      // Op
  KR_TYPE_OBJECT = 13,  // Object
  KR_TYPE_ANY = 14,     // Any
};

enum {
  KR_PARAM_LIST = 1 << 0,      // T[]
  KR_PARAM_OPTIONAL = 1 << 1,  // T? and T[]?
  KR_PARAM_MUTATED = 1 << 2,   // Tensor(a!)
  KR_PARAM_KEYWORD = 1 << 3,   // It follows a `*`.
  KR_PARAM_DEFAULT = 1 << 4,
};

// An argument or a result. Its layout is final.
typedef struct KrParam {
  const char* name;  // Empty for an unnamed result.
  KrType type;
  uint32_t flags;
  uint32_t tags;       // Bit `tag` is set for each KrTag that it accepts.
  uint32_t item_tags;  // The same for the items of a list.
  int32_t alias;       // For a result, the argument whose storage it shares; otherwise -1.
  int32_t reserved;
  KrValue default_value;
} KrParam;

// What modes and the host need to know of an operator. The starred ones follow from the schema.
enum {
  KR_OP_POINTWISE = 1 << 0,        // Its tensors broadcast to the result's shape.
  KR_OP_VIEW = 1 << 1,             // * Its rule makes the results, and no device runs it.
  KR_OP_IN_PLACE_VIEW = 1 << 2,    // Changes the layout of its first argument, and no data.
  KR_OP_MUTATES = 1 << 3,          // * Has a Tensor(a!) argument; in-place views too.
  KR_OP_FACTORY = 1 << 4,          // Needs no tensor; runs on the default device if none is named.
  KR_OP_HOST_SCALARS = 1 << 5,     // A 0-d CPU Operand may join another device's tensors.
  KR_OP_DEVICE_ARGUMENT = 1 << 6,  // Its Device argument, unless none, is where results go.
  KR_OP_CROSS_DEVICE = 1 << 7,     // Its tensors may be anywhere; the first one decides.
  KR_OP_DYNAMIC_SHAPE = 1 << 8,    // A result's size depends on data.
  KR_OP_READS_DATA = 1 << 9,       // Hands values to the host, as numbers or as a real CPU tensor.
  KR_OP_SHARES_DATA = 1 << 10,     // Announces that foreign code is about to see the memory itself.
  KR_OP_RANDOM = 1 << 11,
  KR_OP_LITERAL = 1 << 12,  // Copies its first argument, a real CPU tensor that nobody writes to.
  KR_OP_SERVICE = 1 << 13,  // A plugin's named function, not a tensor operator. No key sees it.
  // The one operator, `(Tensor(a!) to, Operand from) -> ()`, with which the host adapts layouts and
  // dtypes for other kernels. Its own kernels take any layout and raw operands.
  KR_OP_HOST_COPY = 1 << 14,
  KR_OP_USES_OFFSET = 1 << 15,  // Depends on where its first argument lies in its storage.
  // Its kernels can reject the values of its tensors, such as an index out of range, so they run
  // even if there is nothing to write.
  KR_OP_CHECKS_DATA = 1 << 16,
};

// How an operator relates to `KrSchema.origin`. The host derives all but the first.
typedef int32_t KrForm;
enum {
  KR_FORM_PLAIN = 0,
  // `NAME_`: the origin's arguments. Writes its result to the first, or gives the first its layout
  // if the origin is a view. Returns the first.
  KR_FORM_IN_PLACE = 1,
  // `NAME.out`: a destination, then the origin's arguments. Returns the destination.
  KR_FORM_OUT = 2,
  // `NAME.pure`, which every plain view and plain mutating operator has. For a view it gives a
  // row-major copy. Otherwise it copies the written arguments, calls the origin, and returns the
  // results that alias nothing followed by the copies, which are row-major.
  KR_FORM_PURE = 3,
};

// Immortal and immutable.
typedef struct KrSchema {
  const char* text;
  const char* doc;
  const char* plugin;  // NULL if a program defined it.
  uint64_t tags;
  int32_t num_args;
  int32_t num_results;
  const KrParam* args;
  const KrParam* results;
  KrForm form;
  int32_t reserved;
  const KrOp* origin;  // NULL for a plain operator.
  // The derived forms of this operator; each may be NULL.
  const KrOp* in_place;
  const KrOp* out;
  const KrOp* pure;
} KrSchema;

// Interned and immortal. It can be named before it is defined.
struct KrOp {
  const char* name;        // "add", "add.out", "demo::square_sum"
  const KrSchema* schema;  // NULL until it is defined.
};

enum {
  KR_DERIVE_IN_PLACE = 1 << 0,
  KR_DERIVE_OUT = 1 << 1,
};

typedef struct KrOpDef {
  uint64_t size;
  const char* schema;  // "scale(Tensor x, float by=2.0) -> Tensor"
  const char* doc;
  uint64_t tags;
  uint32_t derive;  // For an operator with one tensor result that mutates nothing.
  uint32_t reserved;
} KrOpDef;

// What a kernel knows of its call, valid until it returns.
typedef struct KrCall {
  const KrOp* op;
  void* data;  // KrKernelDef.data
  int32_t num_args;
  int32_t num_results;
  const KrDevice* device;  // For rules and device kernels: where the call runs and results go.
  void* stream;            // For device kernels: the current stream's handle, or NULL.
  KrObject* instance;      // For mode handlers: the instance; NULL if only a tensor had the key.
  // A rule writes these two, and a device kernel may read them: bit i marks argument i as one that
  // takes part in the arithmetic as `promoted_dtype`.
  uint32_t promoted_args;
  KrDType promoted_dtype;
} KrCall;

// The one calling convention. `args` are borrowed, in schema order, with defaults filled and tags
// checked. `results` start as none, except for a device kernel of an operator that has a rule, and
// are owned by the caller, who also releases them if the kernel fails.
typedef KrError* (*KrKernel)(KrCall* call, const KrValue* args, KrValue* results);

// A kernel that returns KR_ERROR_DECLINED passes the call on: a device kernel to the host's next
// way of running the operator, any other to the one that it overrode. If a handler overrode none,
// the call continues below its key.
typedef int32_t KrRole;
enum {
  // Does the arithmetic on one kind of device, or on every kind that has no kernel of its own if
  // `target` is NULL. It finds the rule's results allocated, and is not called if all are empty,
  // except under KR_OP_CHECKS_DATA. No input overlaps what it writes, and it sees no symbol.
  KR_ROLE_DEVICE = 0,
  // Validates the arguments, and makes each tensor result with `tensor_new(KR_STORAGE_NO_DATA)`,
  // `tensor_view`, or by returning a written argument. It may also give an integer result that no
  // data decides. It reads no data and calls no operator.
  KR_ROLE_RULE = 1,
  // Calls other operators. With no rule, or for a service, it runs before any key sees the call.
  KR_ROLE_DECOMPOSITION = 2,
  // Handles calls for the key `target`; for every operator without its own handler if `op` is NULL.
  KR_ROLE_MODE = 3,
};

// What a device kernel can take, or needs.
enum {
  // Needs every tensor row-major, results too.
  KR_KERNEL_CONTIGUOUS = 1 << 0,
  // Takes promoted arguments as they come: numbers (0-d CPU tensors become numbers on another
  // device), other dtypes, other shapes. Otherwise each is a tensor of the promoted dtype on the
  // device, and the tensors of a pointwise operator have the result's shape.
  KR_KERNEL_RAW_OPERANDS = 1 << 1,
  // Writes results of any strides. Otherwise they have the rule's.
  KR_KERNEL_STRIDED_RESULTS = 1 << 2,
  // A result may be the very same elements as an input.
  KR_KERNEL_IN_PLACE = 1 << 3,
  // Makes its own results, like a decomposition; the host fits them to the rule.
  KR_KERNEL_MAKES_RESULTS = 1 << 4,
  // From ABI version 4. Is tried after the same device's kernels that lack this flag, even older
  // ones. Generated kernels have it.
  KR_KERNEL_TRIED_LAST = 1 << 5,
};

#define KR_ALL_ARGS (-1)

typedef struct KrKernelDef {
  uint64_t size;
  const char* op;
  const char* target;  // The name of a kind of device, or of a key.
  KrRole role;
  uint32_t flags;
  // Required of a device kernel: how many arguments the schema had when the kernel was written, or
  // KR_ALL_ARGS if it reads the schema. A call that sets a newer argument skips the kernel.
  int32_t num_args;
  int32_t reserved;
  // KR_DTYPE_BITs. A call with any other dtype skips the kernel, as if it had declined. Default:
  // all that its ABI version has, less those that `KrDeviceDef.dtypes` leaves out. Bits that its
  // version lacks are ignored. For roles other than KR_ROLE_DEVICE, only the float8 bits count.
  // A mode that is older than the dtype is not skipped: the call fails with KR_ERROR_TYPE.
  uint64_t dtypes;
  KrKernel kernel;
  void* data;
  // Called once, after the kernel has been removed (or refused) and its last call has returned.
  void (*destroy)(void* data);
  // From ABI version 3. The version that the kernel was written for. Default: its plugin's during
  // `keyrail_plugin_init`, and 1 at any other time.
  uint64_t abi_version;
} KrKernelDef;

// Interned and immortal. It can be named before it is defined.
typedef struct KrKey {
  const char* name;
  uint64_t mask;  // Its one bit; 0 until it is defined, and never moved after that.
} KrKey;

enum {
  // The key stays live inside its own handler, for tensors inside the ones that it handles.
  KR_KEY_REENTRANT = 1 << 0,
  // While a composite expands, the key is included if an argument has it, so that it also sees the
  // factories that the composite calls.
  KR_KEY_SPREADS = 1 << 1,
};

typedef struct KrKeyDef {
  uint64_t size;
  const char* name;
  // Names of keys, loaded or not, separated by spaces. A key sees a call before those in `before`,
  // and after those in `after`. Keys with no order between them go by name.
  const char* before;
  const char* after;
  uint32_t flags;
  uint32_t reserved;
} KrKeyDef;

#endif  // KEYRAIL_OP_H_
