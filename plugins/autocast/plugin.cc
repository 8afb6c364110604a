// Autocast: casts the operands of each operator as its attribute `autocast` says.
#include "keyrail/sdk/plugin.h"

#include "keyrail/sdk/format.h"
#include "libs/contracts/autocast.h"
#include "libs/op_cache/op_cache.h"
#include "libs/overrides/overrides.h"

namespace keyrail::autocast {
namespace {

const KrKey* autocast_key = nullptr;

struct Mode {
  static constexpr char kTypeName[] = "autocast mode";

  KrDType half;  // None switches off the modes around this one.
};

enum class Policy : uint8_t { kNone, kHalf, kFloat32 };

// The in-place and out= forms have none, since their destination decides.
Policy PolicyOf(const KrOp* op) {
  Value given;
  Check(api->attribute_get(op, "autocast", given.Out()));
  if (given->tag == KR_NONE) return Policy::kNone;
  if (Identical(*given, StringValue("half"))) return Policy::kHalf;
  if (Identical(*given, StringValue("float32"))) return Policy::kFloat32;
  Fail(KR_ERROR_PLUGIN, "its attribute autocast must be 'half' or 'float32', not ",
       FormatValue(*given));
}

// Whether the program has asked for a dtype, by an argument or by an operand wider than float32.
bool ChoosesItsDType(std::span<const KrValue> args) {
  bool chooses = std::ranges::count(args, KR_DTYPE, &KrValue::tag) > 0;
  ForEachTensor(args, [&](const KrTensor* x) {
    chooses |= DTypeOf(x) == KR_DTYPE_FLOAT64 || KindOf(DTypeOf(x)) == Kind::kComplex;
  });
  return chooses;
}

bool AsksToCastParts(const KrOp* op) {
  Value asks;
  Check(api->attribute_get(op, "autocast_in_parts", asks.Out()));
  return Identical(*asks, kr_bool(true)) && op->schema->num_results == 1;
}

// One bit for each argument that the attribute `autocast_skips` names.
uint64_t SkippedArguments(const KrOp* op) {
  Value names;
  Check(api->attribute_get(op, "autocast_skips", names.Out()));
  if (names->tag == KR_NONE) return 0;
  if (names->tag != KR_STRING) {
    Fail(KR_ERROR_PLUGIN, "its attribute autocast_skips must be names of arguments, not ",
         FormatValue(*names));
  }
  const std::string words = Concat(" ", StringOf(*names), " ");
  uint64_t skipped = 0;
  for (int i = 0; i < op->schema->num_args; ++i) {
    const bool is_named = words.find(Concat(" ", op->schema->args[i].name, " ")) != words.npos;
    if (is_named) skipped |= uint64_t{1} << i;
  }
  return skipped;
}

// A decomposition widens its operands, which would undo the cast. So unless the device has a kernel
// for the whole call, this mode sees the decomposition's calls too.
bool CastParts(const KrCall& call, const KrValue* args, KrValue* results) {
  Value planned;
  Check(api->infer(call.op, args, nullptr, planned.Out()));
  const KrTensor* plan = TensorOf(*planned);
  if (plan == nullptr || HasKernel(call.op, KR_ROLE_DEVICE, plan->device->type)) return false;
  const ModeScope again(autocast_key, call.instance);
  Check(api->decompose(call.op, args, results));
  return true;
}

void Handle(KrCall& call, const KrValue* args, KrValue* results) {
  const ExcludeScope innermost_only(autocast_key->mask);
  const KrDType half = Unwrap<Mode>(call.instance).half;
  const Policy policy = half != KR_DTYPE_NONE ? CachedFor<PolicyOf>(call.op) : Policy::kNone;
  // A cast would lose a write, or an alias.
  if (policy == Policy::kNone || HasTag(call.op, KR_OP_MUTATES | KR_OP_VIEW) ||
      ChoosesItsDType(ArgsOf(call, args))) {
    return Continue(call, args, results);
  }
  const KrDType dtype = policy == Policy::kHalf ? half : KrDType{KR_DTYPE_FLOAT32};
  Arguments cast;
  const uint64_t skipped = CachedFor<SkippedArguments>(call.op);
  for (int i = 0; i < call.num_args; ++i) {
    cast.Append(MapTensors(args[i], [&](KrTensor* x) {
      const bool changes =
          ((skipped >> i) & 1) == 0 && IsInexact(DTypeOf(x)) && DTypeOf(x) != dtype;
      return changes ? "cast"_op(x, kr_dtype(dtype)) : Tensor::Share(x);
    }));
  }
  if (CachedFor<AsksToCastParts>(call.op) && CastParts(call, cast.data(), results)) return;
  Continue(call, cast.data(), results);
}

void NewMode(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const auto dtype = static_cast<KrDType>(args[0].tag == KR_NONE ? 0 : args[0].as.i);
  if (dtype != KR_DTYPE_NONE && !IsHalf(dtype)) {
    Fail(KR_ERROR_VALUE, "the dtype must be float16 or bfloat16, not ", DTypeName(dtype));
  }
  results[0] = kr_object(MakeObject<Mode>(Mode{dtype}).Release());
}

std::optional<KrDType> CurrentDType() {
  const Mode* mode = TryUnwrap<Mode>(api->mode_top(autocast_key));
  const bool is_on = mode != nullptr && (api->keys_active() & autocast_key->mask) != 0;
  return is_on && mode->half != KR_DTYPE_NONE ? std::optional(mode->half) : std::nullopt;
}

}  // namespace
}  // namespace keyrail::autocast

KEYRAIL_PLUGIN("autocast", registrar) {
  using namespace keyrail;
  using namespace keyrail::autocast;
  autocast_key = registrar.Mode(
      "autocast", "autograd python_modes python_subclasses decompose functional proxy fake",
      "fake_twins", kKernel<Handle>);
  registrar.Service("autocast::new_mode(DType? dtype) -> Object", kKernel<NewMode>,
                    "An instance to push on the key autocast. With no dtype it casts nothing.");
  contracts::kAutocastDType.Provide<CurrentDType>(registrar);
}
