// The derivatives of the built-in operators, in terms of operators.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "plugins/autograd/node.h"
#include "plugins/autograd/picks.h"

namespace keyrail::autograd {

// What a formula knows: one call, the gradient of its result, and the input to pass that on to.
class Step {
 public:
  Step(const KrValue* args, std::span<const Input> inputs, std::span<const Tensor> results,
       std::span<const Tensor> gradients, int output, Pick* pick)
      : g(gradients[std::max(output, 0)]),
        args_(args),
        inputs_(inputs),
        results_(results),
        gradients_(gradients),
        pick_(pick) {}
  // Takes each input in turn.
  void Select(size_t input);

  // The argument that the selected input is, or is in.
  int wrt() const { return selected_->arg; }
  const Type& type() const { return selected_->type; }
  Sizes shape() const { return type().shape(); }
  // Of the inputs before it in a list: their elements, or their sizes along an axis.
  Size Before(const KrValue& axis) const;

  // A tensor that the formula has not asked to read is none.
  const KrValue& arg(int index) const { return args_[index]; }
  // An operand, as a tensor of the gradient's dtype and device.
  Tensor x(int index = 0) const;
  Sizes shape(int index) const;
  // Whether an optional tensor was, though it may not have been saved.
  bool is_given(int index) const { return std::ranges::count(inputs_, index, &Input::arg) > 0; }
  Tensor result(int index = 0) const { return results_[index]; }
  // The selected input's gradient as a tensor, or null if the pass has taken the pick as it is.
  Tensor Spread(Pick pick) const;
  // For a formula of kEveryOutput. Null, as `g` may then be too, stands for zeros.
  const Tensor& gradient_of(int output) const { return gradients_[output]; }
  // One result of a backward operator, which is called only for the first input that asks.
  template <typename... Args>
  Tensor Shared(int result, const Op& op, const Args&... args) const {
    if (shared_.empty()) CallShared(op, {Borrow(args)...});
    return shared_[result];
  }

  const Tensor& g;

 private:
  void CallShared(const Op& op, std::initializer_list<KrValue> args) const;

  const KrValue* args_;
  std::span<const Input> inputs_;
  std::span<const Tensor> results_;
  std::span<const Tensor> gradients_;
  Pick* pick_;
  mutable std::vector<Tensor> shared_;
  const Input* selected_ = nullptr;
  // So that a long list takes linear time.
  mutable const Input* counted_ = nullptr;
  mutable Size count_ = 0;
};

inline constexpr ReadSet kFirst = 1, kSecond = 2, kThird = 4, kBoth = kFirst | kSecond;

// What a call does with the elements of its first argument.
enum class Reach : uint8_t {
  kOther,
  kAll,       // It gives each of them a new place.
  kRepeats,   // The same, but it may give one of them several places.
  kSome,      // It takes a region.
  kReplaces,  // It keeps all but a region, or those that are picked.
};

// Of a formula's `output`.
inline constexpr int kEveryOutput = -1;

struct Formula {
  // It may leave broadcasting and promotion to be undone.
  Tensor (*gradient)(const Step&);
  // For each argument, the tensors that its gradient is computed from.
  std::array<ReadSet, 9> reads = {};
  int output = 0;           // The one that has a gradient.
  bool overwrites = false;  // The result does not depend on the first argument.
  // If it is false, the call is differentiated by its decomposition.
  bool (*suits)(const KrValue* args) = nullptr;
  Reach reach = Reach::kOther;

  bool Covers(int index) const { return output == index || output == kEveryOutput; }
};

using Formulas = std::map<std::string, Formula, std::less<>>;

const Formulas& AllFormulas();
const Formula* FindFormula(std::string_view op);

// One for each family, in the file of the same name.
void AddLayers(Formulas& formulas);
void AddLayouts(Formulas& formulas);
void AddMatrices(Formulas& formulas);
void AddPointwise(Formulas& formulas);
void AddReductions(Formulas& formulas);
void AddSelections(Formulas& formulas);

}  // namespace keyrail::autograd
