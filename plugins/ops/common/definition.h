// How this plugin defines an operator: its schema, tags, rule and the rest, in one place.
#pragma once

#include "keyrail/sdk/plugin.h"

namespace keyrail::ops {

struct Definition {
  const char* schema;
  const char* doc;
  uint64_t tags = 0;
  uint32_t derive = 0;
  KrKernel rule = nullptr;
  KrKernel decomposition = nullptr;
  // A kernel for every device, made of strided copies and byte copies.
  KrKernel generic = nullptr;
  uint32_t generic_flags = 0;
};

void Define(const Registrar& registrar, const Definition& definition);

// A decomposition from a function `Tensor(const KrValue* args)`.
template <auto Function>
void ReturnTensor(KrCall&, const KrValue* args, KrValue* results) {
  results[0] = kr_tensor(Function(args).Release());
}
template <auto Function>
inline constexpr KrKernel kReturns = kKernel<ReturnTensor<Function>>;

// A generic kernel for an operator that its rule finishes.
inline void DoNothing(KrCall&, const KrValue*, KrValue*) {}

// One for each family, in the file of the same name.
void DefineCopies(const Registrar& registrar);
void DefineElementary(const Registrar& registrar);
void DefineFactories(const Registrar& registrar);
void DefineFactorizations(const Registrar& registrar);
void DefineFourier(const Registrar& registrar);
void DefineHostReads(const Registrar& registrar);
void DefineIndexing(const Registrar& registrar);
void DefineJoining(const Registrar& registrar);
void DefineLayers(const Registrar& registrar);
void DefineLookups(const Registrar& registrar);
void DefinePiecewise(const Registrar& registrar);
void DefinePointwise(const Registrar& registrar);
void DefineProducts(const Registrar& registrar);
void DefineRandom(const Registrar& registrar);
void DefineRearranging(const Registrar& registrar);
void DefineReductions(const Registrar& registrar);
void DefineReshaping(const Registrar& registrar);
void DefineScans(const Registrar& registrar);
void DefineSorting(const Registrar& registrar);
void DefineResizing(const Registrar& registrar);
void DefineSelection(const Registrar& registrar);
void DefineViews(const Registrar& registrar);
void DefineWindows(const Registrar& registrar);

}  // namespace keyrail::ops
