// The 16-byte tagged value in which every argument and result travels.
//
// A value is borrowed or owned by its position: arguments are borrowed, results are owned. A
// borrowed list, string or complex number may point anywhere, the caller's stack included, so a
// call needs no allocation. An owned one comes from `value_copy` or `list_new`, and ends in
// `value_release`. To keep an argument beyond the call, use `value_copy`.
#ifndef KEYRAIL_VALUE_H_
#define KEYRAIL_VALUE_H_

#include "keyrail/base.h"

typedef uint32_t KrTag;
enum {
  KR_NONE = 0,
  KR_BOOL = 1,   // as.i, 0 or 1
  KR_INT = 2,    // as.i
  KR_UINT = 3,   // as.u, only for numbers above INT64_MAX
  KR_FLOAT = 4,  // as.f
  KR_DTYPE = 5,  // as.i
  KR_DEVICE = 6,
  KR_OP = 7,
  KR_ELLIPSIS = 8,
  // From here on an owned value holds something that `value_release` has to drop.
  KR_FIRST_OWNING_TAG = 16,
  KR_TENSOR = 16,
  KR_STORAGE = 17,
  KR_OBJECT = 18,
  KR_LIST = 19,     // as.items[count]
  KR_SLICE = 20,    // as.items[3]: start, stop and step, each an integer or none
  KR_STRING = 21,   // as.chars[count]; any bytes; ends in a NUL only if owned
  KR_COMPLEX = 22,  // as.parts[2]
  KR_SYM_INT = 23,  // as.sym; an owned one keeps the symbol's owner alive
  KR_SYM_BOOL = 24,
  KR_SYM_FLOAT = 25,
};

struct KrValue {
  KrTag tag;
  uint32_t count;
  union {
    int64_t i;
    uint64_t u;
    double f;
    const KrDevice* device;
    const KrOp* op;
    KrTensor* tensor;
    KrStorage* storage;
    KrObject* object;
    const KrValue* items;
    const char* chars;
    const double* parts;
    const KrSym* sym;
  } as;
};

// Makers of borrowed values. None of them takes a reference or copies.
#define KR_VALUE_MAKER(name, kind, type, member) \
  static inline KrValue name(type payload) {     \
    KrValue value = {kind, 0, {0}};              \
    value.as.member = payload;                   \
    return value;                                \
  }
KR_VALUE_MAKER(kr_int, KR_INT, int64_t, i)
KR_VALUE_MAKER(kr_float, KR_FLOAT, double, f)
KR_VALUE_MAKER(kr_dtype, KR_DTYPE, KrDType, i)
KR_VALUE_MAKER(kr_device, KR_DEVICE, const KrDevice*, device)
KR_VALUE_MAKER(kr_op, KR_OP, const KrOp*, op)
KR_VALUE_MAKER(kr_tensor, KR_TENSOR, KrTensor*, tensor)
KR_VALUE_MAKER(kr_storage, KR_STORAGE, KrStorage*, storage)
KR_VALUE_MAKER(kr_object, KR_OBJECT, KrObject*, object)
KR_VALUE_MAKER(kr_complex, KR_COMPLEX, const double*, parts)
#undef KR_VALUE_MAKER

static inline KrValue kr_none(void) {
  KrValue value = {KR_NONE, 0, {0}};
  return value;
}

static inline KrValue kr_ellipsis(void) {
  KrValue value = {KR_ELLIPSIS, 0, {0}};
  return value;
}

static inline KrValue kr_bool(int truth) {
  KrValue value = {KR_BOOL, 0, {truth != 0}};
  return value;
}

static inline KrValue kr_uint(uint64_t number) {
  KrValue value = {(KrTag)(number > INT64_MAX ? KR_UINT : KR_INT), 0, {0}};
  value.as.u = number;
  return value;
}

static inline KrValue kr_list(const KrValue* items, uint32_t count) {
  KrValue value = {KR_LIST, count, {0}};
  value.as.items = items;
  return value;
}

static inline KrValue kr_slice(const KrValue* start_stop_step) {
  KrValue value = {KR_SLICE, 3, {0}};
  value.as.items = start_stop_step;
  return value;
}

static inline KrValue kr_string(const char* chars, uint32_t count) {
  KrValue value = {KR_STRING, count, {0}};
  value.as.chars = chars;
  return value;
}

#endif  // KEYRAIL_VALUE_H_
