#include "plugins/graph/passes/calls.h"

#include <algorithm>

#include "libs/contracts/keys.h"
#include "plugins/graph/passes/overrides.h"

namespace keyrail::graph {
namespace {

Value Resolve(const KrValue& term, absl::FunctionRef<Value(const KrValue&)> resolve, bool& known) {
  if (IsPlain(term)) return Value::Copy(term);
  if (!IsOpen(term)) {
    Value value = resolve(term);
    known = known && value->tag != KR_NONE;
    return value;
  }
  KrValue list = Value::List(term.count, [&](size_t i) {
                   return Resolve(term.as.items[i], resolve, known);
                 }).Release();
  if (term.tag == kOpenSlice) list.tag = KR_SLICE;
  return Value::Adopt(list);
}

}  // namespace

void AnnounceRead(const KrTensor* tensor) {
  if (api->keys_active() == 0) return;
  // Fake mode never changes a real tensor.
  const ExcludeScope real(keys::kFakeTwins.mask() | keys::kFake.mask());
  "share_data"_op.Invoke(tensor);
}

void NameDevice(const KrOp* op, std::span<KrValue> args, const KrDevice* device) {
  if (device == nullptr || !HasTag(op, KR_OP_FACTORY) || op->schema->form == KR_FORM_OUT) return;
  for (size_t i = 0; i < args.size(); ++i) {
    if (op->schema->args[i].type == KR_TYPE_DEVICE && args[i].tag == KR_NONE) {
      args[i] = kr_device(device);
    }
  }
}

bool ResolveArguments(const Graph& graph, const Node& node,
                      absl::FunctionRef<Value(const KrValue&)> resolve, Arguments& args) {
  bool known = true;
  for (const KrValue& term : node.args) args.Append(Resolve(term, resolve, known));
  NameDevice(node.op, {args.data(), node.args.size()}, graph.default_device);
  return known;
}

bool IsOverridden(const KrOp* op, const KrDevice* device) {
  return FindOverrides(op, device).count() > 0;
}

bool SameLayout(const KrLayout& a, const KrLayout& b) {
  if (a.dtype != b.dtype || !std::equal(a.shape, a.shape + a.ndim, b.shape, b.shape + b.ndim)) {
    return false;
  }
  if (std::count(a.shape, a.shape + a.ndim, 0) > 0) return true;
  for (int i = 0; i < a.ndim; ++i) {
    if (a.shape[i] != 1 && a.strides[i] != b.strides[i]) return false;
  }
  return a.offset == b.offset;
}

}  // namespace keyrail::graph
