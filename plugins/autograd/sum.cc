#include "plugins/autograd/sum.h"

#include "libs/contracts/keys.h"
#include "plugins/autograd/derivative.h"
#include "plugins/autograd/formulas/calls.h"
#include "plugins/autograd/variable.h"

namespace keyrail::autograd {
namespace {

// Up to this many parts or writes go by their formulas, which keeps a graph free of writes.
constexpr int kFew = 4;
// From this many, an index for each element costs less than a whole tensor for each part.
constexpr int kMany = 16;

// There each write copies its whole tensor, unless a graph will do it in place.
bool IsEagerlyFunctional() {
  return keys::kFunctional.top() != nullptr && keys::kProxy.top() == nullptr;
}

}  // namespace

bool AreSame(const Type& a, const Type& b) {
  return a.dtype() == b.dtype() && a.device() == b.device() && Known(Equal(a.shape(), b.shape()));
}

void Sum::Add(Tensor gradient) {
  whole_ = whole_ ? "add"_op(whole_, gradient) : std::move(gradient);
  if (state_) state_->owns_whole = false;
}

void Sum::Add(Sum&& other) {
  if (empty()) {
    *this = std::move(other);
    return;
  }
  if (!other.state_) return Add(other.Take());
  State& state = StateFor(other.state_->type);
  state.parts.Add(std::move(other.state_->parts));
  if (other.state_->writes > state.writes) {
    state.writes = other.state_->writes;
    state.writer = std::move(other.state_->writer);
  }
  if (other.whole_) {
    const bool owns = !whole_ && other.state_->owns_whole;
    Add(std::move(other.whole_));
    state.owns_whole = owns;
  }
  AddPartsIfLarge();
}

void Sum::PassView(Node& view) {
  State& state = StateFor(view.outputs[0].type);
  // Parts that fill most of such a view are quicker to add up in its shape.
  if (view.rule.formula->reach == Reach::kRepeats &&
      state.parts.elements() > Product(state.type.shape()).Hint().value_or(0) / kFew) {
    AddParts();
  }
  Parts of_view = std::exchange(state.parts, {});
  state.type = view.inputs[0].type;
  if (view.rule.formula->reach == Reach::kSome) {
    state.owns_whole = false;
    state.parts.AddView(view, std::move(whole_), std::move(of_view));
    return;
  }
  if (whole_) whole_ = ThroughView(view, std::move(whole_));
  if (!of_view.empty()) state.parts.AddView(view, nullptr, std::move(of_view));
}

bool Sum::BeginWrite(const Node& write) {
  State& state = StateFor(write.outputs[0].type);
  AddParts();
  return ++state.writes > kFew && !IsOfSubclass(whole_) && !Known(Size(whole_->numel) == 0) &&
         AreSame(state.type, write.inputs[0].type);
}

Gradients Sum::PassWrite(Node& write, std::span<const bool> wanted) {
  Gradients given;
  given.push_back(std::move(whole_));
  Gradients found = Differentiate(ObjectOf(&write), given, wanted, RecordingScope::IsOn());
  whole_ = std::move(found[0]);
  state_->type = write.inputs[0].type;
  state_->owns_whole = false;
  return found;
}

Gradients Sum::PassWriteInPlace(const Node& write, const Node& inner,
                                std::span<const bool> wanted) {
  OwnWhole(/*row_major=*/write.op == "strided_scatter"_op.get());
  const bool reads = wanted.size() > 1 && wanted.back();
  const Tensor region = write.op == "index_put_"_op.get() ? whole_ : RegionIn(whole_, write);
  Tensor written;
  if (!region) {  // It is empty.
    if (reads) written = Filled(inner.inputs.back().type, 0);
  } else if (inner.op == "index_put_"_op.get()) {
    const Value indices = SavedArgument(inner, 1);
    const Sizes shape = inner.outputs[0].type.shape();
    const Places places = Places::Of(shape, *indices, AxisOf(*inner.args[3], shape.size()));
    if (reads) written = state_->writer.ReadLast(region, places);
    PickWriter::Clear(region, places);
  } else {
    if (reads) written = "copy"_op(region);
    "copy_"_op(region, 0.0);
  }
  Gradients found(wanted.size());
  if (written) found.back() = FitTo(inner.inputs.back().type, std::move(written));
  return found;
}

Sum::State& Sum::StateFor(const Type& type) {
  // A leaf may have changed its layout between two uses.
  if (state_ && !AreSame(state_->type, type)) whole_ = TakeWithParts();
  if (!state_) state_ = std::make_unique<State>(State{type});
  return *state_;
}

Tensor Sum::TakeWithParts() {
  AddParts();
  state_ = nullptr;
  return std::move(whole_);
}

void Sum::AddParts() {
  State& state = *state_;
  if (state.parts.empty()) return;
  const Parts parts = std::exchange(state.parts, {});
  const bool may_write = parts.may_write() && !IsOfSubclass(whole_) &&
                         (!whole_ || AreSame(state.type, Type(whole_.get())));
  if (!state.owns_whole || !may_write) {
    if (Tensor joined = parts.Joined(state.type)) return Add(std::move(joined));
    if (parts.count() >= kMany && (!may_write || IsEagerlyFunctional())) {
      return Add(parts.Scattered(state.type));
    }
    if (parts.count() <= kFew || !may_write) return Add(parts.ByFormulas(state.type));
  }
  OwnWhole(/*row_major=*/parts.count() > kFew);
  parts.AddTo(whole_, state.writer);
}

// By then the parts have paid for a whole tensor. Twice over, since one may be such a sum.
void Sum::AddPartsIfLarge() {
  const std::optional<int64_t> numel = Product(state_->type.shape()).Hint();
  if (numel && state_->parts.elements() / 2 > *numel) AddParts();
}

void Sum::OwnWhole(bool row_major) {
  if (state_->owns_whole && (!row_major || Known(Contiguity(whole_.get())))) return;
  whole_ = whole_ ? "copy"_op(whole_) : Filled(state_->type, 0);
  // So that it is the root of its views, whose writes are then the cheapest to record.
  if (RecordingScope::IsOn()) VariableOf(whole_.get());
  state_->owns_whole = true;
}

}  // namespace keyrail::autograd
