#include "plugins/autograd/parts.h"

#include "libs/contracts/keys.h"
#include "plugins/autograd/derivative.h"
#include "plugins/autograd/formulas/calls.h"

namespace keyrail::autograd {
namespace {

// A part that lies in a storage of this many times its size is copied, so that the rest can go.
constexpr int64_t kMostlyOthers = 4;

void AddUp(Tensor& sum, Tensor more) { sum = sum ? sum + more : std::move(more); }

struct Span {
  int axis = -1;
  int64_t start = 0;
  int64_t stop = 0;
};

bool IsOne(const KrValue& step) { return step.tag == KR_NONE || Identical(step, kr_int(1)); }

// Nothing unless the index of a `slice` narrows one axis alone, by numbers and with no step.
std::optional<Span> SpanOf(const KrValue& index, Sizes shape) {
  const auto takes_axis = [](const KrValue& x) { return x.tag != KR_NONE && x.tag != KR_ELLIPSIS; };
  const auto indexed = static_cast<int>(std::ranges::count_if(ItemsOf(index), takes_axis));
  std::optional<Span> found;
  int next = 0;
  for (const KrValue& item : ItemsOf(index)) {
    if (item.tag == KR_ELLIPSIS) next += shape.size() - indexed;
    if (!takes_axis(item)) continue;
    const int axis = next++;
    const std::span<const KrValue> bounds = ItemsOf(item);
    if (IsSymbolic(item) || std::ranges::any_of(bounds, IsSymbolic)) return std::nullopt;
    if (!bounds.empty() && !IsOne(bounds[2])) return std::nullopt;
    if (!bounds.empty() && bounds[0].tag == KR_NONE && bounds[1].tag == KR_NONE) continue;
    const int64_t size = shape[axis].Hint().value_or(0);
    if (found || !Known(shape[axis] == size)) return std::nullopt;
    const auto place = [&](const KrValue& bound, int64_t if_absent) {
      if (bound.tag == KR_NONE) return if_absent;
      return std::clamp<int64_t>(bound.as.i < 0 ? bound.as.i + size : bound.as.i, 0, size);
    };
    const int64_t start = place(bounds.empty() ? item : bounds[0], 0);
    found = {axis, start, bounds.empty() ? start + 1 : std::max(start, place(bounds[1], size))};
  }
  return found;
}

// The arguments are (shape, strides, offset), counted in `base`.
Tensor StridedRegion(const Tensor& base, const Value* args, bool may_repeat) {
  if (!Known(Contiguity(base.get()))) return nullptr;
  const Size offset = Size::Of(*args[2]) + base->layout.offset;
  const SizeVector shape = SizeVector::Of(*args[0]);
  const SizeVector strides = SizeVector::Of(*args[1]);
  if (Known(Product(shape) == 0) ||
      (may_repeat &&
       RepeatsElements(base->storage, MakeLayout(DTypeOf(base.get()), shape, strides, offset)))) {
    return nullptr;
  }
  return "as_strided"_op(base, args[0], args[1], offset);
}

bool RuleAccepts(const KrOp* op, const KrValue* args) {
  Value unused;
  KrError* error = api->infer(op, args, nullptr, unused.Out());
  if (error != nullptr && error->code != KR_ERROR_VALUE) Throw(error);
  const bool accepts = error == nullptr;
  api->error_free(error);
  return accepts;
}

// The node's call with another first argument. Null if that has strides which `view` refuses.
Tensor CalledOn(const Tensor& base, const Node& node) {
  KrValue args[KR_MAX_ARGS] = {Borrow(base)};
  for (size_t i = 1; i < node.args.size(); ++i) args[i] = *node.args[i];
  if (node.op == "view"_op.get() && !RuleAccepts(node.op, args)) return nullptr;
  Value view;
  Check(api->call(node.op, args, static_cast<int32_t>(node.args.size()), view.Out()));
  return view.TakeTensor();
}

}  // namespace

Tensor ThroughView(Node& view, Tensor gradient) {
  const bool wanted[] = {true};
  Gradients given;
  given.push_back(std::move(gradient));
  return std::move(Differentiate(ObjectOf(&view), given, wanted, RecordingScope::IsOn())[0]);
}

Tensor RegionIn(const Tensor& base, const Node& node) {
  if (node.op == "strided_gather"_op.get()) return StridedRegion(base, &node.args[1], true);
  if (node.op == "strided_scatter"_op.get()) return StridedRegion(base, &node.args[2], false);
  if (node.op == "slice_scatter"_op.get()) return "slice"_op(base, node.args[2]);
  return CalledOn(base, node);
}

bool IsOfSubclass(const Tensor& x) { return x && (x->keys & keys::kPythonSubclasses.mask()) != 0; }

Tensor Parts::Keep(Tensor gradient) {
  const int64_t numel = Size(gradient->numel).Hint().value_or(0);
  const int64_t held = Size(gradient->storage->nbytes).Hint().value_or(0) / gradient->itemsize;
  elements_ += numel;
  may_write_ &= !IsOfSubclass(gradient);
  return held / kMostlyOthers > numel ? "copy"_op(gradient) : std::move(gradient);
}

void Parts::AddView(Node& view, Tensor gradient, Parts of_view) {
  if (view.rule.formula->reach == Reach::kSome) ++count_;
  may_write_ &= view.rule.formula->reach != Reach::kRepeats;
  entries_.push_back(
      {Entry::kStartOfView, &view, {{}, gradient ? Keep(std::move(gradient)) : nullptr}});
  Add(std::move(of_view));
  entries_.push_back({Entry::kEndOfView, &view});
}

void Parts::AddPick(Pick pick) {
  ++count_;
  pick.values = Keep(std::move(pick.values));
  may_write_ &= !IsOfSubclass(pick.places.indices);
  entries_.push_back({Entry::kPick, nullptr, std::move(pick)});
}

void Parts::Add(Parts others) {
  entries_.splice(entries_.end(), others.entries_);
  count_ += others.count_;
  elements_ += others.elements_;
  may_write_ &= others.may_write_;
}

Tensor Parts::Joined(const Type& type) const {
  if (count_ < 2) return nullptr;
  return entries_.front().kind == Entry::kPick ? JoinedPicks(type) : JoinedSlices(type);
}

Tensor Parts::JoinedPicks(const Type& type) const {
  const Places& first = entries_.front().pick.places;
  std::vector<const Pick*> picks;
  for (const Entry& entry : entries_) {
    const Places& places = entry.pick.places;
    if (entry.kind != Entry::kPick || places.axis != first.axis ||
        places.num_axes != first.num_axes) {
      return nullptr;
    }
    picks.push_back(&entry.pick);
  }
  return JoinPicks(picks, type.shape()).Spread(type.shape());
}

Tensor Parts::JoinedSlices(const Type& type) const {
  std::map<std::pair<int64_t, int64_t>, absl::InlinedVector<const Tensor*, 1>> slices;
  int axis = -1;
  for (auto entry = entries_.begin(); entry != entries_.end(); std::advance(entry, 2)) {
    if (entry->kind != Entry::kStartOfView || entry->view->op != "slice"_op.get() ||
        std::next(entry)->kind != Entry::kEndOfView) {
      return nullptr;
    }
    const std::optional<Span> span = SpanOf(*entry->view->args[1], type.shape());
    if (!span || (axis >= 0 && span->axis != axis)) return nullptr;
    axis = span->axis;
    slices[{span->start, span->stop}].push_back(&entry->pick.values);
  }
  const auto meet = [](const auto& a, const auto& b) { return a.first.second > b.first.first; };
  if (std::ranges::adjacent_find(slices, meet) != slices.end()) return nullptr;

  SizeVector shape(type.shape());
  std::vector<Tensor> pieces;
  int64_t done = 0;
  const auto pad_to = [&](int64_t place) {
    shape[axis] = place - done;
    if (place > done) pieces.push_back(Filled(Type(type.dtype(), type.device(), shape), 0));
  };
  for (const auto& [bounds, gradients] : slices) {
    pad_to(bounds.first);
    shape[axis] = bounds.second - bounds.first;
    Tensor& piece = pieces.emplace_back();
    for (const Tensor* gradient : gradients) AddUp(piece, Reshaped(*gradient, shape));
    done = bounds.second;
  }
  pad_to(type.shape()[axis].Hint().value_or(0));
  return "concat"_op(Value::List(pieces.size(), [&](size_t i) { return std::move(pieces[i]); }),
                     axis);
}

Tensor Parts::ByFormulas(const Type& type) const {
  absl::InlinedVector<std::pair<Sizes, Tensor>, 4> sums = {{type.shape(), nullptr}};
  for (const Entry& entry : entries_) {
    if (entry.kind == Entry::kStartOfView) {
      sums.emplace_back(entry.view->outputs[0].type.shape(), entry.pick.values);
    } else if (entry.kind == Entry::kPick) {
      AddUp(sums.back().second, entry.pick.Spread(sums.back().first));
    } else {
      Tensor gradient = ThroughView(*entry.view, std::move(sums.back().second));
      sums.pop_back();
      AddUp(sums.back().second, std::move(gradient));
    }
  }
  return std::move(sums[0].second);
}

// The same views and picks of a tensor of positions say where each element of a gradient belongs.
Tensor Parts::Scattered(const Type& type) const {
  const Size numel = Product(type.shape());
  const Tensor all = "arange"_op(numel, kr_none(), 1, kr_none(), type.device());
  std::vector<Tensor> positions = {Reshaped(all, type.shape())};
  std::vector<Pick> picks;
  for (const Entry& entry : entries_) {
    if (entry.kind == Entry::kEndOfView) {
      positions.pop_back();
    } else if (entry.kind == Entry::kPick) {
      picks.push_back({{entry.pick.places.In(positions.back())}, entry.pick.values});
    } else {
      const Tensor view = CalledOn(positions.back(), *entry.view);
      positions.push_back(view ? view
                               : Reshaped(positions.back(), entry.view->outputs[0].type.shape()));
      if (entry.pick.values) picks.push_back({{positions.back()}, entry.pick.values});
    }
  }
  std::vector<const Pick*> each;
  each.reserve(picks.size());
  for (const Pick& pick : picks) each.push_back(&pick);
  const SizeVector flat = {numel};
  return Reshaped(JoinPicks(each, flat).Spread(flat), type.shape());
}

void Parts::AddTo(const Tensor& whole, PickWriter& writer) const {
  struct Place {
    Tensor tensor;
    bool is_view;  // Of the one before it. Otherwise it is added to that one at its end.
  };
  absl::InlinedVector<Place, 4> places = {{whole, true}};
  for (const Entry& entry : entries_) {
    if (entry.kind == Entry::kStartOfView) {
      Tensor view = RegionIn(places.back().tensor, *entry.view);
      const bool is_view = static_cast<bool>(view);
      places.push_back(
          {is_view ? std::move(view) : Filled(entry.view->outputs[0].type, 0), is_view});
      if (entry.pick.values) "add_"_op(places.back().tensor, entry.pick.values);
    } else if (entry.kind == Entry::kEndOfView) {
      Place place = std::move(places.back());
      places.pop_back();
      if (place.is_view) continue;
      "add_"_op(places.back().tensor, ThroughView(*entry.view, std::move(place.tensor)));
    } else {
      writer.Add(places.back().tensor, entry.pick);
    }
  }
}

}  // namespace keyrail::autograd
