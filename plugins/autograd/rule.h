// How an operator is differentiated, as the registry says.
#pragma once

#include "keyrail/keyrail.h"

namespace keyrail::autograd {

struct Formula;

// Bit i stands for argument i.
using ReadSet = uint32_t;
inline constexpr ReadSet kResults = 1U << 31;

struct Rule {
  // kInvalid is for a call that only a mode has given a meaning.
  enum Kind : uint8_t { kNone, kFormula, kService, kDecomposition, kInvalid };

  Kind kind = kNone;
  ReadSet reads = 0;  // Unless it is a formula, which has a set for each argument.
  const Formula* formula = nullptr;
  const KrOp* service = nullptr;

  // What the gradient of an argument is computed from.
  ReadSet ReadsFor(int arg) const;
};

// For a call of a plain operator.
Rule RuleFor(const KrOp* op, const KrValue* args);

}  // namespace keyrail::autograd
