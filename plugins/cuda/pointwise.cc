// Pointwise operators and `strided_copy`: one kernel for each operation, dtypes and kind of layout.
#include "libs/pointwise/operators.h"
#include "plugins/cuda/launch.h"

namespace keyrail::cuda {
namespace {

using Axis = strided::Axis<1 + kMaxInputs>;

// A shorter tensor that does not divide into packs is not worth a second launch for its end.
constexpr int64_t kLongLine = 1 << 16;

// Prepares and queues the launches of one Map.
class Mapper {
 public:
  Mapper(const KrCall& call, Operation operation, KrDType dtype, const KrTensor* result)
      : launcher_(call), result_(result) {
    settings_.operation = operation;
    settings_.compute = ComputeDType(dtype);
    settings_.out = DTypeOf(result);
    parameters_.out = AddressOf(result);
    if (operation == kPow) parameters_.faults = launcher_.stream().NewFaultSlot();
  }

  Settings& settings() { return settings_; }

  // A number takes part as `dtype`.
  void AddInput(const KrValue& value, KrDType dtype) {
    const int k = num_inputs_++;
    inputs_[k] = TensorOf(value);
    settings_.in[k] = inputs_[k] != nullptr ? DTypeOf(inputs_[k]) : dtype;
    parameters_.in[k] = AddressOf(inputs_[k]);
    if (inputs_[k] != nullptr) return;
    settings_.numbers |= 1 << k;
    parameters_.numbers[k] = BitsOf(value, dtype);
  }

  void Run() {
    Nest<1 + kMaxInputs> nest;
    for (int i = 0; i < RankOf(result_); ++i) {
      Axis axis = {result_->dl.shape[i], {strided::ByteStride(result_, i)}};
      for (int k = 0; k < num_inputs_; ++k) {
        if (inputs_[k] == nullptr) continue;
        axis.strides[k + 1] = strided::BroadcastStride(inputs_[k], i, RankOf(result_));
      }
      nest.Push(axis);
    }
    nest.SortBy(0);
    nest.Coalesce();
    if (nest.rank() <= kMaxRank) return RunInPacks(nest, {});
    Nest<1 + kMaxInputs> outer;
    while (nest.rank() > kMaxRank) outer.Push(nest.Take(0));
    for (int64_t i = 0; i < outer.count(); ++i) RunInPacks(nest, outer.OffsetsAt(i));
  }

 private:
  using Offsets = Nest<1 + kMaxInputs>::Offsets;

  // It leaves `nest` as it was.
  void RunInPacks(Nest<1 + kMaxInputs>& nest, Offsets offsets) {
    const Axis line = nest.TakeInnermost();
    int64_t widest = result_->itemsize;
    for (int k = 0; k < num_inputs_; ++k) {
      if (line.strides[k + 1] != 0) widest = std::max<int64_t>(widest, inputs_[k]->itemsize);
    }
    const int64_t pack = kPackBytes / widest;
    const int64_t rest = line.size % pack;
    bool packs = pack > 1 && (rest == 0 || (nest.rank() == 0 && line.size >= kLongLine)) &&
                 IsPackable(nest, line, 0, parameters_.out + offsets[0], result_->itemsize, pack);
    for (int k = 0; k < num_inputs_ && packs; ++k) {
      packs = line.strides[k + 1] == 0 ||
              IsPackable(nest, line, k + 1, parameters_.in[k] + offsets[k + 1],
                         inputs_[k]->itemsize, pack);
    }
    Queue(nest, line, packs ? pack : 1, offsets);
    if (packs && rest != 0) {
      for (size_t k = 0; k < offsets.size(); ++k)
        offsets[k] += (line.size - rest) * line.strides[k];
      Queue(nest, {rest, line.strides}, 1, offsets);
    }
    nest.Push(line);
  }

  void Queue(Nest<1 + kMaxInputs>& outer, Axis line, int64_t pack, const Offsets& offsets) {
    Settings settings = settings_;
    Map parameters = parameters_;
    settings.pack = pack;
    parameters.out += offsets[0];
    for (int k = 0; k < num_inputs_; ++k) {
      if (inputs_[k] == nullptr) continue;
      parameters.in[k] += offsets[k + 1];
      if (pack > 1 && line.strides[k + 1] == 0) settings.repeated |= 1 << k;
    }
    line.size /= pack;
    for (int64_t& stride : line.strides) stride *= pack;
    outer.Push(line);
    // One kernel serves a single element and a line.
    settings.rank = std::max<uint8_t>(Describe(outer, parameters.layout, settings), 1);
    parameters.count = outer.count();
    if (line.size != 1) outer.TakeInnermost();
    launcher_.Launch(settings, parameters, parameters.count);
  }

  Launcher launcher_;
  const KrTensor* result_;
  const KrTensor* inputs_[kMaxInputs] = {};
  int num_inputs_ = 0;
  Settings settings_ = {.family = kMapFamily};
  Map parameters_ = {};
};

void RunMap(const KrCall& call, Operation operation, std::span<const KrValue> operands,
            const KrValue* results) {
  Mapper mapper(call, operation, call.promoted_dtype, results[0].as.tensor);
  for (const KrValue& operand : operands) mapper.AddInput(operand, call.promoted_dtype);
  mapper.settings().truth = call.promoted_dtype == KR_DTYPE_BOOL ? 1 : 0;
  mapper.Run();
}

// The kernel of an operator that only applies its formula.
void Plain(KrCall& call, const KrValue* args, KrValue* results) {
  const auto& row = *static_cast<const pointwise::Row*>(call.data);
  RunMap(call, static_cast<Operation>(row.map), std::span(args, row.arity), results);
}

bool IsWhole(const KrValue& operand) {
  if (operand.tag == KR_TENSOR) return !IsInexact(DTypeOf(operand.as.tensor));
  return operand.tag != KR_FLOAT && operand.tag != KR_COMPLEX;
}

// Integers that no integer dtype holds together promote to float64, which would round them.
template <Operation kOperation, bool kSwapped = false>
void Compare(KrCall& call, const KrValue* args, KrValue* results) {
  const KrValue operands[] = {args[kSwapped ? 1 : 0], args[kSwapped ? 0 : 1]};
  if (!IsInexact(call.promoted_dtype) || !std::ranges::all_of(operands, IsWhole)) {
    return RunMap(call, kOperation, operands, results);
  }
  Mapper mapper(call, kOperation, KR_DTYPE_INT64, results[0].as.tensor);
  for (const KrValue& x : operands) mapper.AddInput(x, x.tag == KR_UINT ? kUInt64 : kInt64);
  mapper.Run();
}

void Pow(KrCall& call, const KrValue* args, KrValue* results) {
  if (IsInteger(call.promoted_dtype) && args[1].tag == KR_INT && args[1].as.i < 0) {
    Fail(KR_ERROR_VALUE, "integers cannot be raised to a negative power such as ", args[1].as.i);
  }
  Plain(call, args, results);
}

// The rule promotes only the bounds that can have an effect.
void Clip(KrCall& call, const KrValue* args, KrValue* results) {
  if (call.promoted_args == 0b001) return RunMap(call, kCopy, {args, 1}, results);
  if (call.promoted_args == 0b011) return RunMap(call, kMaximum, {args, 2}, results);
  if (call.promoted_args == 0b101) return RunMap(call, kMinimum, {{args[0], args[2]}}, results);
  Plain(call, args, results);
}

void Gelu(KrCall& call, const KrValue* args, KrValue* results) {
  RunMap(call, StringOf(args[1]) == "tanh" ? kGeluTanh : kGelu, std::span(args, 1), results);
}

void StridedCopy(KrCall& call, const KrValue* args, KrValue* /*results*/) {
  const KrTensor* to = args[0].as.tensor;
  const KrTensor* from = TensorOf(args[1]);
  const bool converts = from != nullptr && DTypeOf(from) != DTypeOf(to);
  if (converts && (IsFloat8(DTypeOf(from)) || IsFloat8(DTypeOf(to)))) {
    Fail(KR_ERROR_DECLINED, kDevice, " cannot convert ", DTypeName(DTypeOf(from)), " to ",
         DTypeName(DTypeOf(to)));
  }
  // With no conversion, dtypes of one size share a kernel, and every bit is kept.
  const KrDType source = converts ? DTypeOf(from) : DTypeOfSize(to->itemsize);
  Mapper mapper(call, kCopy, source, to);
  mapper.AddInput(args[1], DTypeOf(to));
  if (!converts) mapper.settings().out = mapper.settings().in[0] = source;
  mapper.Run();
}

// clang-format off
KrKernel KernelOf(Operation operation) {
  switch (operation) {
    case kEqual: return kKernel<Compare<kEqual>>;
    case kNotEqual: return kKernel<Compare<kNotEqual>>;
    case kLess: return kKernel<Compare<kLess>>;
    case kLessEqual: return kKernel<Compare<kLessEqual>>;
    case kGreater: return kKernel<Compare<kLess, /*kSwapped=*/true>>;
    case kGreaterEqual: return kKernel<Compare<kLessEqual, /*kSwapped=*/true>>;
    case kPow: return kKernel<Pow>;
    case kClip: return kKernel<Clip>;
    case kGelu: return kKernel<Gelu>;
    default: return kKernel<Plain>;
  }
}
// clang-format on

}  // namespace

void RegisterPointwise(const Registrar& registrar) {
  constexpr uint32_t kAnyOperands = KR_KERNEL_RAW_OPERANDS | KR_KERNEL_STRIDED_RESULTS;
  for (const pointwise::Row& row : pointwise::kRows) {
    if (!row.IsOperator()) continue;
    registrar.DeviceKernel(row.name, kDevice, row.NumArgs(),
                           KernelOf(static_cast<Operation>(row.map)),
                           kAnyOperands | KR_KERNEL_IN_PLACE, 0, const_cast<pointwise::Row*>(&row));
  }
  registrar.DeviceKernel("strided_copy", kDevice, 2, kKernel<StridedCopy>, kAnyOperands,
                         kEveryDType);
}

}  // namespace keyrail::cuda
