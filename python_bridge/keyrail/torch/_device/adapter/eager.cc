// Runs an eager call by replaying the graph that was traced for its signature.
//
// The first few signatures of a family get a graph each. Then one is traced with symbols for the
// sizes and for the numbers that have varied, so that a growing cache or a falling learning rate
// stops costing traces.
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "signature.h"

namespace keyrail::pytorch {
namespace {

constexpr int kPlainTraces = 6;      // Of one family, before it gets a symbolic one.
constexpr int kSymbolicTraces = 12;  // If so many have not sufficed, the next would not either.
constexpr size_t kMostRecipesOfFamily = 32;
constexpr size_t kMostSignatures = 1 << 15;  // At this many, or as many families, all are dropped.
constexpr int kFractionBits = 53;

struct Recipe {
  Object graph;  // Null if the call has to run on the CPU.
  // The graph takes the tensors, then these of the numbers, and then a seed if it draws.
  std::vector<int64_t> variables;
  bool draws = false;
  bool is_symbolic = false;
  // How many of the graph's outputs each new result of the operator takes, or -1 for none.
  std::vector<int64_t> counts;
  std::vector<int64_t> outs;  // The tensors that get the remaining outputs.

  Words exact;  // Of the call that was traced.
  c10::SmallVector<Signature::Number, 8> numbers;

  bool MaySuit(const Signature& call, const Words& exact_call) const {
    if (!is_symbolic) return exact == exact_call;
    for (size_t i = 0; i < numbers.size(); ++i) {
      if (numbers[i].bits != call.numbers[i].bits && std::ranges::count(variables, i) == 0) {
        return false;
      }
    }
    return true;
  }
};

using SharedRecipe = std::shared_ptr<const Recipe>;

struct Family {
  std::vector<SharedRecipe> recipes;  // The newest first.
  int traces = 0;
};

struct TextHash : std::hash<std::string_view> {
  using is_transparent = void;
};

struct Cache {
  template <typename T>
  using Map = std::unordered_map<std::string, T, TextHash, std::equal_to<>>;

  std::mutex mutex;
  Map<SharedRecipe> by_signature;
  Map<Family> families;
  // Part of every signature, so that raising it needs no lock.
  std::atomic<int64_t> epoch = 0;
};

thread_local Recipe* being_traced = nullptr;

SharedRecipe Remembered(const Words& exact) {
  auto& cache = Immortal<Cache>();
  const std::lock_guard lock(cache.mutex);
  const auto found = cache.by_signature.find(BytesOf(exact));
  return found != cache.by_signature.end() ? found->second : nullptr;
}

Family FamilyOf(const std::string& key) {
  auto& cache = Immortal<Cache>();
  const std::lock_guard lock(cache.mutex);
  return cache.families[key];
}

// `family` is null unless the recipe is new.
void Remember(const Words& exact, SharedRecipe recipe, const std::string* family) {
  auto& cache = Immortal<Cache>();
  // A graph may hold Python's objects, so it has to die after the lock has been released.
  Cache dropped;
  SharedRecipe oldest;
  const std::lock_guard lock(cache.mutex);
  if (cache.by_signature.size() >= kMostSignatures) dropped.by_signature.swap(cache.by_signature);
  if (cache.families.size() >= kMostSignatures) dropped.families.swap(cache.families);
  if (family != nullptr) {
    auto& [recipes, traces] = cache.families[*family];
    traces = std::min(traces + 1, kPlainTraces + kSymbolicTraces);
    recipes.insert(recipes.begin(), recipe);
    if (recipes.size() > kMostRecipesOfFamily) {
      const auto plain =
          std::ranges::find(recipes.rbegin(), recipes.rend(), false, &Recipe::is_symbolic);
      oldest = *plain;
      recipes.erase(std::next(plain).base());
    }
  }
  cache.by_signature[std::string(BytesOf(exact))].swap(recipe);
}

SharedRecipe Trace(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> args,
                   const Signature& call, const Family& family) {
  const bool is_symbolic =
      family.traces >= kPlainTraces && family.traces < kPlainTraces + kSymbolicTraces;
  std::vector<int64_t> varied;
  for (int64_t i = 0; i < std::ssize(call.numbers); ++i) {
    const auto differs = [&](const SharedRecipe& earlier) {
      return earlier->numbers[i].bits != call.numbers[i].bits;
    };
    if (std::ranges::any_of(family.recipes, differs)) varied.push_back(i);
  }
  c10::impl::GenericList arguments(c10::AnyType::get());
  for (const c10::IValue& value : args) arguments.push_back(value);

  auto recipe = std::make_shared<Recipe>();
  recipe->exact = call.Exact();
  recipe->numbers = call.numbers;
  Stack stack = {op.schema().name(),
                 op.schema().overload_name(),
                 arguments,
                 std::vector(call.tensors.begin(), call.tensors.end()),
                 TorchDevice(call.device),
                 is_symbolic ? c10::IValue(varied) : c10::IValue()};
  Recipe* const outer = std::exchange(being_traced, recipe.get());
  const auto restore = c10::make_scope_exit([&] { being_traced = outer; });
  CallPython("keyrail_adapter::trace", stack);
  return recipe;
}

void PushResults(const c10::FunctionSchema& schema, const Recipe& recipe, const Signature& call,
                 std::span<const KrValue> outputs, Stack* stack) {
  const size_t first = stack->size() - schema.arguments().size();
  c10::SmallVector<c10::IValue, 4> results;
  const KrValue* output = outputs.data();
  const int64_t* count = recipe.counts.data();
  for (const c10::Argument& result : schema.returns()) {
    if (const int aliased = AliasedArgument(schema, result); aliased >= 0) {
      results.push_back((*stack)[first + aliased]);
    } else if (const int64_t length = *count++; result.type()->kind() == c10::ListType::Kind) {
      c10::List<at::Tensor> list;
      for (int64_t i = 0; i < length; ++i) list.push_back(ToTorch(output++->as.tensor));
      results.emplace_back(std::move(list));
    } else {
      results.emplace_back(length < 0 ? at::Tensor() : ToTorch(output++->as.tensor));
    }
  }
  for (const int64_t out : recipe.outs) FillOut(call.tensors[out], ToTorch(output++->as.tensor));
  stack->resize(first);
  for (c10::IValue& result : results) stack->push_back(std::move(result));
}

class Runner {
 public:
  Runner(const c10::OperatorHandle& op, const Signature& call, Stack* stack)
      : op_(op), call_(call), stack_(stack) {
    for (const at::Tensor& tensor : call.tensors) {
      views_.push_back(ToKeyrail(*tensor.unsafeGetTensorImpl()));
    }
  }

  // With `may_decline`, a failed guard is no error: it gives false, with nothing written.
  bool Run(const Recipe& recipe, bool may_decline) {
    if (!recipe.graph) {
      RunOnCpu(op_, call_.device, stack_);
      return true;
    }
    c10::SmallVector<KrValue, 12> inputs;
    for (const Tensor& view : views_) inputs.push_back(Borrow(view));
    for (const int64_t variable : recipe.variables) Append(call_.numbers[variable], inputs);
    if (recipe.draws) {
      if (!seed_) seed_ = TakeSeed(call_.generator, call_.device);
      inputs.push_back(kr_int(*seed_));
    }
    const KrValue args[] = {Borrow(recipe.graph), ListValue(inputs)};
    Value outputs;
    KrError* error = api->call("proxy::run"_op.get(), args, 2, outputs.Out());
    if (error != nullptr && error->code == KR_ERROR_GUARD && may_decline) {
      api->error_free(error);
      return false;
    }
    Check(error);
    PushResults(op_.schema(), recipe, call_, ItemsOf(*outputs), stack_);
    return true;
  }

 private:
  // A graph's variables are integers, so a float goes as two.
  static void Append(Signature::Number number, c10::SmallVectorImpl<KrValue>& inputs) {
    if (!number.is_float) return inputs.push_back(kr_int(number.bits));
    int exponent = 0;
    const double fraction = std::frexp(std::bit_cast<double>(number.bits), &exponent);
    inputs.push_back(kr_int(static_cast<int64_t>(std::ldexp(fraction, kFractionBits))));
    inputs.push_back(kr_int(exponent - kFractionBits));
  }

  const c10::OperatorHandle& op_;
  const Signature& call_;
  Stack* stack_;
  c10::SmallVector<Tensor, 6> views_;
  std::optional<int64_t> seed_;
};

void RunCall(const c10::OperatorHandle& op, Stack* stack) {
  const auto args = torch::jit::last(*stack, op.schema().arguments().size());
  const Signature call(op, args, Immortal<Cache>().epoch);
  if (!call.is_traceable) return RunOnCpu(op, call.device, stack);
  Runner runner(op, call, stack);
  const Words exact = call.Exact();
  const SharedRecipe last = Remembered(exact);
  if (last && runner.Run(*last, /*may_decline=*/true)) return;

  const std::string key(BytesOf(call.Family()));
  const Family family = FamilyOf(key);
  for (const SharedRecipe& recipe : family.recipes) {
    if (recipe != last && recipe->MaySuit(call, exact) && runner.Run(*recipe, true)) {
      return Remember(exact, recipe, nullptr);
    }
  }
  const SharedRecipe recipe = Trace(op, args, call, family);
  runner.Run(*recipe, /*may_decline=*/false);
  Remember(exact, recipe, &key);
}

bool NeedsParts(c10::DispatchKeySet keys, c10::ArrayRef<c10::IValue> args) {
  // A subclass, a mode or a transform lies below, and may not know the whole operator.
  if ((keys & c10::after_ADInplaceOrView_keyset).highestPriorityTypeId() != kDeviceKey) return true;
  bool has_gradient = false;
  for (const c10::IValue& value : args) {
    ForEachTorchTensor(value, [&](const at::Tensor& tensor) {
      has_gradient |= (c10::GradMode::is_enabled() && tensor.requires_grad()) ||
                      tensor._fw_grad(/*level=*/0).defined();
    });
  }
  return has_gradient;
}

std::vector<int64_t> Integers(const KrValue& list) {
  std::vector<int64_t> integers;
  for (const KrValue& item : ItemsOf(list)) integers.push_back(item.as.i);
  return integers;
}

}  // namespace

void Replay(const c10::OperatorHandle& op, Stack* stack) {
  ForPyTorch([&] {
    if (api->keys_active() == 0) return RunCall(op, stack);
    static const uint64_t autocast = GetKey("autocast")->mask;
    const ExcludeScope dtypes_are_settled(autocast);
    RunCall(op, stack);
  });
}

void ReplayOrDecompose(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (NeedsParts(keys, torch::jit::last(*stack, op.schema().arguments().size()))) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  Replay(op, stack);
}

void KeepRecipe(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  if (being_traced == nullptr) Fail(KR_ERROR_RUNTIME, "no call is being traced");
  being_traced->graph = Object::Share(args[0].as.object);
  being_traced->variables = Integers(args[1]);
  being_traced->draws = args[2].as.i != 0;
  being_traced->is_symbolic = args[3].as.i != 0;
  being_traced->counts = Integers(args[4]);
  being_traced->outs = Integers(args[5]);
}

void ForgetRecipes() { ++Immortal<Cache>().epoch; }

}  // namespace keyrail::pytorch
