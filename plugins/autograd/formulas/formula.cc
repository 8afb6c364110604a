#include "plugins/autograd/formulas/formula.h"

#include "absl/base/no_destructor.h"
#include "plugins/autograd/formulas/calls.h"

namespace keyrail::autograd {

void Step::Select(size_t input) { selected_ = &inputs_[input]; }

Size Step::Before(const KrValue& axis) const {
  if (counted_ == nullptr) counted_ = inputs_.data();
  for (; counted_ != selected_; ++counted_) {
    const Sizes sizes = counted_->type.shape();
    count_ += axis.tag == KR_NONE ? Product(sizes) : sizes[AxisOf(axis, sizes.size())];
  }
  return count_;
}

Tensor Step::x(int index) const {
  const KrDType dtype = DTypeOf(g.get());
  KrTensor* given = TensorOf(args_[index]);
  if (given == nullptr) return "full"_op(ListValue({}), args_[index], kr_dtype(dtype), g->device);
  return Converted(Tensor::Share(given), dtype, g->device);
}

Sizes Step::shape(int index) const {
  const auto input = std::ranges::find(inputs_, index, &Input::arg);
  return input != inputs_.end() ? input->type.shape() : Sizes();
}

Tensor Step::Spread(Pick pick) const {
  const KrTensor* values = pick.values.get();
  if (pick_ == nullptr || DTypeOf(values) != type().dtype() || values->device != type().device()) {
    return pick.Spread(shape());
  }
  *pick_ = std::move(pick);
  pick_->input = static_cast<int>(selected_ - inputs_.data());
  return nullptr;
}

void Step::CallShared(const Op& op, std::initializer_list<KrValue> args) const {
  Results results(op.get()->schema->num_results);
  Check(api->call(op.get(), args.begin(), static_cast<int>(args.size()), results.data()));
  ForEachTensor(results.span(), [&](KrTensor* x) { shared_.push_back(Tensor::Share(x)); });
}

const Formulas& AllFormulas() {
  static const absl::NoDestructor<Formulas> all([] {
    Formulas formulas;
    for (const auto add :
         {AddLayers, AddLayouts, AddMatrices, AddPointwise, AddReductions, AddSelections}) {
      add(formulas);
    }
    return formulas;
  }());
  return *all;
}

const Formula* FindFormula(std::string_view op) {
  const auto found = AllFormulas().find(op);
  return found != AllFormulas().end() ? &found->second : nullptr;
}

}  // namespace keyrail::autograd
