// The in-place, out= and pure forms that the host derives from an operator.
#pragma once

#include <memory>
#include <vector>

#include "core/dispatch/registry.h"

namespace keyrail::core {

// The operator's schema, then those of its derived forms, linked to each other.
std::vector<std::shared_ptr<Schema>> DeriveFamily(const KrOpDef& def);

// The rule and the kernels of a derived form; nothing for a plain operator.
std::vector<const Kernel*> BuiltInKernels(const KrSchema& schema);

// The arguments of an in-place or out= form that its origin takes.
inline const KrValue* OriginArgs(const KrSchema& schema, const KrValue* args) {
  return schema.form == KR_FORM_OUT ? args + 1 : args;
}

// The arguments of an out= form, in which the origin's service `dtype_for_out`, if it has one, has
// chosen a dtype that the caller left open. If that changes them they lie in `room`, which may be
// `args`.
const KrValue* WithDTypeForOut(const KrSchema& form, const KrValue* args, KrValue* room);

// Fails unless the form may write `result` to `destination`.
void CheckDestination(const KrSchema& form, const KrTensor* destination, const KrTensor* result);

}  // namespace keyrail::core
