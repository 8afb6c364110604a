// An operator's definition: all that is true of it on every device, in one place.
//
//   Define(registrar, {.schema = "linear(Tensor input, Tensor weight) -> Tensor",
//                      .doc = "input @ weight.T.",
//                      .rule = kKernel<LinearRule>,
//                      .decomposition = kReturns<Linear>,
//                      .cost = LinearCost,
//                      .autocast = Autocast::kHalf});
#pragma once

#include <vector>

#include "keyrail/sdk/plugin.h"
#include "plugins/ops/common/cost.h"

namespace keyrail::ops {

// The dtype to which autocast converts the operands.
enum class Autocast : uint8_t { kNone, kHalf, kFloat32 };

// A further fact about an operator, which other plugins read by its name.
struct Attribute {
  const char* name;
  KrValue value;
};
using Attributes = std::vector<Attribute>;

// A kernel may refuse its data, so a graph keeps the call even if nothing uses the result. The tag
// KR_OP_CHECKS_DATA says so too, but also has kernels called with empty tensors.
inline Attribute MayRaise() { return {"may_raise", kr_bool(true)}; }
// The same, but only in a call where this argument is a tensor of integers.
inline Attribute MayRaiseForIntegers(const char* arg) { return {"may_raise", StringValue(arg)}; }
// The decomposition has the gradient of the operator's own formula, even at ties and infinities.
inline Attribute KeepsGradient() { return {"decomposition_keeps_gradient", kr_bool(true)}; }
// Unless the device has a kernel, autograd records the decomposition's calls in place of this one.
inline Attribute RecordedInParts() { return {"recorded_in_parts", kr_bool(true)}; }
// A wider out= makes the operator accumulate in that dtype.
inline Attribute WidensForOut() { return {"dtype_for_out", kr_op("ops::dtype_for_out"_op.get())}; }

struct Definition {
  std::string schema;
  const char* doc;
  uint64_t tags = 0;
  uint32_t derive = 0;
  KrKernel rule = nullptr;
  KrKernel decomposition = nullptr;
  // A kernel for every device, made of strided copies and byte copies.
  KrKernel generic = nullptr;
  uint32_t generic_flags = 0;
  StatedCost cost = {};
  Autocast autocast = Autocast::kNone;
  Attributes attributes = {};
  // Where Python offers it, as words: "kr", "nn", "linalg" or "fft" for a function of that module,
  // "Tensor" for a method, "kr.absolute" for another name, "side=left|right" for the strings that
  // type checkers allow, and "torch" if PyTorch's pointwise operator of this name is the same.
  const char* python = nullptr;
  // Views and operators with a generic kernel always do. The rules of all others refuse float8.
  bool takes_float8 = false;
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
void DefineAttention(const Registrar& registrar);
void DefineCopies(const Registrar& registrar);
void DefineEinsum(const Registrar& registrar);
void DefineFactories(const Registrar& registrar);
void DefineFactorizations(const Registrar& registrar);
void DefineFourier(const Registrar& registrar);
void DefineGroupedProducts(const Registrar& registrar);
void DefineHostReads(const Registrar& registrar);
void DefineIndexing(const Registrar& registrar);
void DefineJoining(const Registrar& registrar);
void DefineLayers(const Registrar& registrar);
void DefineLookups(const Registrar& registrar);
void DefineNormGradients(const Registrar& registrar);
void DefinePadding(const Registrar& registrar);
void DefinePiecewise(const Registrar& registrar);
void DefinePointwise(const Registrar& registrar);
void DefineProducts(const Registrar& registrar);
void DefineQuantized(const Registrar& registrar);
void DefineRandom(const Registrar& registrar);
void DefineRearranging(const Registrar& registrar);
void DefineReductions(const Registrar& registrar);
void DefineReshaping(const Registrar& registrar);
void DefineScaledProduct(const Registrar& registrar);
void DefineScans(const Registrar& registrar);
void DefineSorting(const Registrar& registrar);
void DefineResizing(const Registrar& registrar);
void DefineSelection(const Registrar& registrar);
void DefineViews(const Registrar& registrar);
void DefineWindows(const Registrar& registrar);

}  // namespace keyrail::ops
