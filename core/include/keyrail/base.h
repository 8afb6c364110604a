// Objects, errors and dtypes: what every other part of the C ABI builds on.
//
// Conventions of the whole ABI:
// - A fallible function returns NULL or an error that the caller owns. On failure it has written
//   nothing that the caller must release.
// - Pointer arguments are borrowed for the call, and results are owned, unless a comment differs.
// - A struct that starts with `size` is filled by you: zero it and set `size` to its sizeof. The
//   host copies it. Such structs only grow at the end, and zero always means "the default".
// - Other structs that the host hands out are read-only, unless a comment differs, and may grow.
// - Every function may be called from any thread. Changing a tensor's data or layout while another
//   thread uses it is a race, as with any array.
#ifndef KEYRAIL_BASE_H_
#define KEYRAIL_BASE_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define KR_EXTERN_C extern "C"
#else
#define KR_EXTERN_C
#endif
#define KR_EXPORT KR_EXTERN_C __attribute__((visibility("default")))

// Goes up whenever the ABI grows. A host runs everything built for its version or an older one.
#define KR_ABI_VERSION 4
#define KR_MAX_RANK 64
#define KR_MAX_ARGS 32
#define KR_MAX_RESULTS 16

typedef struct KrActivity KrActivity;
typedef struct KrCompilation KrCompilation;
typedef struct KrDevice KrDevice;
typedef struct KrObject KrObject;
typedef struct KrOp KrOp;
typedef struct KrStorage KrStorage;
typedef struct KrSym KrSym;
typedef struct KrTensor KrTensor;
typedef struct KrValue KrValue;
typedef struct KrWatcherDef KrWatcherDef;

typedef void (*KrVisitor)(KrObject* held, void* context);

// Describes a kind of object. Pass it to `object_type_new`, and use the copy that it returns.
typedef struct KrObjectType {
  uint64_t size;
  const char* name;
  // Runs once, on the thread that drops the last strong reference, with no host lock held.
  void (*destroy)(KrObject* self);
  // Reports each strong reference that `self` holds, so that a cycle collector can follow it.
  void (*visit)(KrObject* self, KrVisitor visitor, void* context);
} KrObjectType;

// The head of everything that is reference-counted. Its layout is final.
struct KrObject {
  uint32_t strong;
  uint32_t weak;
  const KrObjectType* type;
};

static inline void kr_retain(KrObject* object) {
  __atomic_fetch_add(&object->strong, 1, __ATOMIC_RELAXED);
}

// The number of strong references; 0 once the object is dead. Safe through a weak reference.
static inline uint32_t kr_use_count(const KrObject* object) {
  return __atomic_load_n(&object->strong, __ATOMIC_ACQUIRE);
}

// The bytes that `object_new` reserved, aligned to 16.
static inline void* kr_payload(KrObject* object) { return object + 1; }

typedef int32_t KrErrorCode;
enum {
  KR_ERROR_RUNTIME = 1,
  KR_ERROR_VALUE = 2,
  KR_ERROR_TYPE = 3,
  KR_ERROR_INDEX = 4,
  KR_ERROR_AXIS = 5,
  KR_ERROR_OVERFLOW = 6,
  KR_ERROR_ZERO_DIVISION = 7,
  KR_ERROR_MEMORY = 8,
  KR_ERROR_BUFFER = 9,
  KR_ERROR_LINALG = 10,
  KR_ERROR_PLUGIN = 11,
  KR_ERROR_DEVICE = 12,
  KR_ERROR_GUARD = 13,
  KR_ERROR_DATA_DEPENDENT = 14,
  KR_ERROR_NOT_IMPLEMENTED = 15,
  KR_ERROR_RECURSION = 16,
  KR_ERROR_IO = 17,
  // From a kernel of any role that has written nothing: "try the next way". The message says why.
  KR_ERROR_DECLINED = 18,
  KR_ERROR_INTERRUPTED = 19,  // The program asked to stop; see `interrupt_check`.
};

// Made by `error_new` and freed by `error_free`. Show it as "OP: MESSAGE".
typedef struct KrError {
  KrErrorCode code;
  int32_t reserved;
  const char* message;
  const char* op;      // The operator that the program called, or NULL. Set by the host.
  const char* plugin;  // The plugin whose kernel failed, or NULL. Set by the host.
  KrObject* payload;   // A foreign exception, such as Python's, or NULL.
} KrError;

typedef int32_t KrDType;
enum {
  KR_DTYPE_NONE = 0,
  KR_DTYPE_BOOL = 1,
  KR_DTYPE_INT8 = 2,
  KR_DTYPE_INT16 = 3,
  KR_DTYPE_INT32 = 4,
  KR_DTYPE_INT64 = 5,
  KR_DTYPE_UINT8 = 6,
  KR_DTYPE_UINT16 = 7,
  KR_DTYPE_UINT32 = 8,
  KR_DTYPE_UINT64 = 9,
  KR_DTYPE_FLOAT16 = 10,
  KR_DTYPE_BFLOAT16 = 11,
  KR_DTYPE_FLOAT32 = 12,
  KR_DTYPE_FLOAT64 = 13,
  KR_DTYPE_COMPLEX64 = 14,
  KR_DTYPE_COMPLEX128 = 15,
  // From ABI version 3. They store numbers: few operators compute with them.
  KR_DTYPE_FLOAT8_E4M3FN = 16,
  KR_DTYPE_FLOAT8_E5M2 = 17,
};
#define KR_DTYPE_BIT(dtype) (UINT64_C(1) << (dtype))

#endif  // KEYRAIL_BASE_H_
