// The ops plugin: every built-in operator's schema, shape rule and decomposition.

#include "plugins/ops/common/cost.h"
#include "plugins/ops/common/definition.h"

namespace keyrail::ops {

void Define(const Registrar& registrar, const Definition& definition) {
  registrar.Define(definition.schema, definition.doc, definition.tags, definition.derive);
  const std::string name = Registrar::NameIn(definition.schema);
  if (definition.rule != nullptr) {
    registrar.Register(KR_ROLE_RULE, name.c_str(), nullptr, definition.rule);
  }
  if (definition.decomposition != nullptr) {
    registrar.Register(KR_ROLE_DECOMPOSITION, name.c_str(), nullptr, definition.decomposition);
  }
  if (definition.generic != nullptr) {
    registrar.DeviceKernel(name.c_str(), nullptr, KR_ALL_ARGS, definition.generic,
                           KR_KERNEL_RAW_OPERANDS | definition.generic_flags);
    SetCost(registrar, {name.c_str()}, 0.0);  // Copies compute nothing.
  }
}

}  // namespace keyrail::ops

KEYRAIL_PLUGIN("ops", registrar) {
  using namespace keyrail::ops;
  DefineCostService(registrar);
  DefineCopies(registrar);
  DefineElementary(registrar);
  DefineFactories(registrar);
  DefineFactorizations(registrar);
  DefineFourier(registrar);
  DefineHostReads(registrar);
  DefineIndexing(registrar);
  DefineJoining(registrar);
  DefineLayers(registrar);
  DefineLookups(registrar);
  DefinePiecewise(registrar);
  DefinePointwise(registrar);
  DefineProducts(registrar);
  DefineRandom(registrar);
  DefineRearranging(registrar);
  DefineReductions(registrar);
  DefineReshaping(registrar);
  DefineResizing(registrar);
  DefineScans(registrar);
  DefineSelection(registrar);
  DefineSorting(registrar);
  DefineViews(registrar);
  DefineWindows(registrar);
}
