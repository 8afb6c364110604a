// The ops plugin: every built-in operator's schema, shape rule and decomposition.

#include "plugins/ops/common/definition.h"

namespace keyrail::ops {

void Define(const Registrar& registrar, const Definition& definition) {
  registrar.Define(definition.schema.c_str(), definition.doc, definition.tags, definition.derive);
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
    SetCost(registrar, name.c_str(), 0.0);  // Copies compute nothing.
  }
  SetCost(registrar, name.c_str(), definition.cost);
  if (definition.autocast != Autocast::kNone) {
    registrar.Attribute(name.c_str(), "autocast",
                        StringValue(definition.autocast == Autocast::kHalf ? "half" : "float32"));
  }
  for (const auto& [attribute, value] : definition.attributes) {
    registrar.Attribute(name.c_str(), attribute, value);
  }
  if (definition.python != nullptr) {
    registrar.Attribute(name.c_str(), "python", StringValue(definition.python));
  }
  if ((definition.derive & KR_DERIVE_IN_PLACE) != 0) {
    registrar.Attribute((name + "_").c_str(), "python", StringValue("Tensor"));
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
