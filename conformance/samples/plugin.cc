// Gives each operator the attributes `samples`, `model_samples`, `tolerance` and `invariants`.
#include "keyrail/sdk/plugin.h"

#include <map>
#include <sstream>

#include "conformance/samples/families.h"
#include "conformance/samples/models.h"

namespace keyrail::samples {
namespace {

constinit const Op kDraw("samples::draw");
constinit const Op kDrawModels("samples::draw_models");
constinit const Op kInvariants("samples::invariants");

const std::map<std::string, Source>& SourcesByName() {
  static const auto table = [] {
    std::map<std::string, Source> sources;
    for (const auto family : {Copies, Elementary, Factories, Indexing, Layers, Networks, Pointwise,
                              Quantized, Rearranging, Reductions, Selection, Sorting, Special,
                              Statistics, Streams, Transforms, Views}) {
      for (const Source& source : family()) {
        std::istringstream names(source.ops);
        for (std::string name; names >> name;) {
          if (!sources.emplace(name, source).second) {
            Fail(KR_ERROR_PLUGIN, name, " has two generators");
          }
        }
      }
    }
    return sources;
  }();
  return table;
}

const Source& SourceOf(const KrOp* op) {
  const auto found = SourcesByName().find(op->name);
  if (found == SourcesByName().end() || op->schema == nullptr) {
    Fail(KR_ERROR_VALUE, "there are no samples of ", op->name);
  }
  return found->second;
}

void DrawSamples(KrCall&, const KrValue* args, KrValue* results) {
  Draw d(args[0].as.op, args[1].as.i);
  SourceOf(args[0].as.op).generator(d);
  results[0] = d.TakeSamples().Release();
}

void DrawModelSamples(KrCall&, const KrValue* args, KrValue* results) {
  const KrOp* op = args[0].as.op;
  const auto found = ModelGenerators().find(op->name);
  if (found == ModelGenerators().end() || op->schema == nullptr) {
    Fail(KR_ERROR_VALUE, "there are no models' shapes for ", op->name);
  }
  Draw d(op, args[1].as.i);
  found->second(d);
  results[0] = d.TakeSamples().Release();
}

void FindInvariants(KrCall&, const KrValue* args, KrValue* results) {
  const KrOp* op = args[0].as.op;
  const Invariants invariants = SourceOf(op).invariants;
  if (invariants == nullptr) Fail(KR_ERROR_VALUE, "the results of ", op->name, " are unique");
  if (ItemsOf(args[1]).empty() || std::ssize(ItemsOf(args[2])) != op->schema->num_results) {
    Fail(KR_ERROR_VALUE, "expected the arguments and the results of one call of ", op->name);
  }
  Tensors given;
  ForEachTensor(args[2], [&](KrTensor* x) { given.push_back(Tensor::Share(x)); });
  const auto found = invariants(Value::Copy(args[1].as.items[0]).TakeTensor(), given);
  results[0] = Value::List(found.size(), [&](size_t i) { return found[i]; }).Release();
}

void WholeStorage(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const SizeVector shape = {Size(x->storage->nbytes) / x->itemsize};
  results[0] = kr_tensor(NewView(x, MakeLayout(DTypeOf(x), shape)).Release());
}

}  // namespace
}  // namespace keyrail::samples

KEYRAIL_PLUGIN("samples", registrar) {
  using namespace keyrail;
  using namespace keyrail::samples;
  registrar.Service("samples::draw(Op op, int data_seed=0) -> Any", kKernel<DrawSamples>,
                    "An operator's sample calls. The seed changes only the elements of tensors.");
  registrar.Service("samples::draw_models(Op op, int data_seed=0) -> Any",
                    kKernel<DrawModelSamples>, "Like draw, in the shapes of real models.");
  registrar.Service("samples::invariants(Op op, Any args, Tensor[] results) -> Tensor[]",
                    kKernel<FindInvariants>, "What all right results of a call have in common.");
  registrar.Service("samples::storage(Tensor x) -> Tensor", kKernel<WholeStorage>,
                    "All of a tensor's storage, margins included, in one dimension.");
  for (const auto& [name, source] : SourcesByName()) {
    const char* op = name.c_str();
    const auto [ulps, floor, unspecified] = source.tolerance;
    registrar.Attribute(op, "samples", kr_op(kDraw.get()));
    if (ModelGenerators().contains(name)) {
      registrar.Attribute(op, "model_samples", kr_op(kDrawModels.get()));
    }
    if (unspecified) registrar.Attribute(op, "tolerance", StringValue("unspecified"));
    if (ulps > 0) registrar.Attribute(op, "tolerance", Borrow({kr_float(ulps), kr_float(floor)}));
    if (source.invariants != nullptr) {
      registrar.Attribute(op, "invariants", kr_op(kInvariants.get()));
    }
  }
}
