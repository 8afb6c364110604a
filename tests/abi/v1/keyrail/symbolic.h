// Sizes that are either numbers or symbols.
//
// Symbols belong to an owner, such as one fake mode, and live as long as it does. Owned values and
// tensors keep the owner alive, so a shape rule handles sizes as plain integers and counts nothing.
#ifndef KEYRAIL_SYMBOLIC_H_
#define KEYRAIL_SYMBOLIC_H_

#include "keyrail/value.h"

// A size, stride or offset: a number from KR_SIZE_MIN up, or else a KrSym's address with the sign
// bit set. An array of numbers is therefore an array of KrSize as it stands.
typedef int64_t KrSize;
#define KR_SIZE_MIN (-(INT64_C(1) << 62))

static inline int kr_size_is_symbolic(KrSize size) { return size < KR_SIZE_MIN; }

static inline const KrSym* kr_size_symbol(KrSize size) {
  return (const KrSym*)(uintptr_t)(size & INT64_MAX);
}

static inline KrSize kr_symbol_size(const KrSym* symbol) {
  return (KrSize)(uintptr_t)symbol | INT64_MIN;
}

// Arithmetic follows Python's. To negate a condition, compare it with false.
typedef int32_t KrSymOp;
enum {
  KR_SYM_VARIABLE = 0,  // Only from `explain`.
  KR_SYM_ADD = 1,
  KR_SYM_SUBTRACT = 2,
  KR_SYM_MULTIPLY = 3,
  KR_SYM_FLOOR_DIVIDE = 4,
  KR_SYM_MODULO = 5,
  KR_SYM_MIN = 6,
  KR_SYM_MAX = 7,
  KR_SYM_EQUAL = 8,
  KR_SYM_NOT_EQUAL = 9,
  KR_SYM_LESS = 10,
  KR_SYM_LESS_EQUAL = 11,
  KR_SYM_AND = 12,
  KR_SYM_OR = 13,
  KR_SYM_DIVIDE = 14,
  KR_SYM_POWER = 15,
};

typedef int32_t KrSymTest;
enum {
  KR_SYM_GUARD = 1,    // Decide the condition, and record the decision.
  KR_SYM_KNOWN = 2,    // True only if it can be proved. Records nothing.
  KR_SYM_REQUIRE = 3,  // Assume it, and check it at replay. False if it is already seen to fail.
};

// The owner's functions. Symbols that they return are borrowed from the owner. `size` is the
// table's sizeof; the table must outlive its symbols, and every entry below is required.
typedef struct KrSymTable {
  uint64_t size;
  // At least one operand is this owner's symbol. The result may simplify to a number or a bool.
  KrError* (*apply)(KrObject* owner, KrSymOp op, const KrValue* a, const KrValue* b, KrValue* out);
  KrError* (*test)(const KrSym* condition, KrSymTest test, int32_t* holds);
  // Gives the symbol's present value, and guards on it.
  KrError* (*specialize)(const KrSym* symbol, KrValue* number);
  // Makes a symbol for a size that depends on data, within inclusive bounds.
  KrError* (*fresh)(KrObject* owner, KrSize min, KrSize max, KrSize* out);
  // Gives an owned string.
  KrError* (*describe)(const KrSym* symbol, KrValue* text);
  // Gives the symbol's present value with no guard, or none if it depends on data. A choice that is
  // made from it has to be guarded, or be right for every value.
  KrError* (*hint)(const KrSym* symbol, KrValue* number);
  // Says that the symbol is `a op b`, with borrowed operands, or that it is KR_SYM_VARIABLE. Equal
  // expressions of one owner are one symbol, so a visitor can remember them by address.
  KrError* (*explain)(const KrSym* symbol, KrSymOp* op, KrValue* a, KrValue* b);
} KrSymTable;

// The head of a symbol; its owner keeps the rest behind it. Its layout is final.
struct KrSym {
  const KrSymTable* table;
  KrObject* owner;
};

#endif  // KEYRAIL_SYMBOLIC_H_
