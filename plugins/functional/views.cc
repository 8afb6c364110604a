#include "plugins/functional/views.h"

#include <algorithm>

namespace keyrail::functional {
namespace {

// An argument, and a tensor like it on a storage of its own that has no data.
struct Dummy {
  KrTensor* tensor;
  Storage storage;
};

// For an in-place view with no origin, such as `resize_` or `set_`, only its kernel tells what it
// does. So it runs on dummies, and the mode then does the same to the program's tensor.
void Rehearse(Mode& mode, const KrCall& call, const KrValue* args) {
  Vector<Dummy> dummies;
  Arguments copies;
  for (const KrValue& arg : ArgsOf(call, args)) {
    copies.Append(MapTensors(arg, [&](KrTensor* tensor) {
      Storage& storage = dummies.emplace_back(tensor, nullptr).storage;
      Check(api->storage_twin(tensor->storage, storage.Out()));
      Tensor copy;
      Check(api->tensor_view(storage.get(), &tensor->layout, tensor->flags & KR_TENSOR_READ_ONLY,
                             copy.Out()));
      return copy;
    }));
  }
  {
    const ExcludeScope no_modes(~uint64_t{0});
    Results unused(call.num_results);
    Continue(call, copies.data(), unused.data());
  }

  const KrTensor* outcome = copies[0].as.tensor;
  const auto chosen = std::ranges::find(dummies, outcome->storage,
                                        [](const Dummy& each) { return each.storage.get(); });
  if (chosen == dummies.end()) {
    Fail(KR_ERROR_PLUGIN, "an in-place view has to stay on the storage of one of its arguments");
  }
  KrTensor* base = chosen->tensor;
  if (outcome->storage->nbytes != base->storage->nbytes) {
    if (base == args[0].as.tensor && mode.TryEnlarge(base, outcome)) return;
    mode.Grow(base, Size(outcome->storage->nbytes).Specialize());
  }
  const Tensor view = NewView(base, outcome->layout, outcome->flags & KR_TENSOR_READ_ONLY);
  if (HasLayout(base, Layout(outcome))) {
    mode.AddAlias(view.get(), base);
  } else {
    mode.NoteOffset(base);
    mode.AddView(view.get(), base, call.op, args);
  }
  mode.Relay(args[0].as.tensor, view.get());
}

}  // namespace

void InferViews(Mode& mode, const KrOp* op, const KrValue* args, KrValue* views) {
  Check(api->infer(op, args, nullptr, views));
  for (int i = 0; i < op->schema->num_results; ++i) {
    const int alias = op->schema->results[i].alias;
    ForEachTensor(views[i], [&](KrTensor* view) {
      KrTensor* base = nullptr;
      ForEachTensor(alias >= 0 ? args[alias] : kr_none(), [&](KrTensor* tensor) {
        if (base == nullptr && tensor->storage == view->storage) base = tensor;
      });
      if (base == nullptr) {
        Fail(KR_ERROR_PLUGIN, "a view has to be on the storage of the argument that it aliases");
      }
      // Wider elements have to be aligned.
      if (HasTag(op, KR_OP_USES_OFFSET) || view->itemsize > base->itemsize) mode.NoteOffset(base);
      if (view != base) mode.AddView(view, base, op, args);
    });
  }
}

void ViewInPlace(Mode& mode, const KrCall& call, const KrValue* args, KrValue* results) {
  Check(api->infer(call.op, args, nullptr, results));
  const KrOp* origin = call.op->schema->origin;
  if (origin == nullptr) return Rehearse(mode, call, args);
  Results view(1);
  InferViews(mode, origin, args, view.data());
  mode.Relay(args[0].as.tensor, view[0].as.tensor);
}

}  // namespace keyrail::functional
