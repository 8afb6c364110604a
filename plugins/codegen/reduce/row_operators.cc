// The eager kernels of the reductions and of the layers that work on whole rows.
#include <cmath>
#include <mutex>

#include "absl/base/no_destructor.h"
#include "keyrail/sdk/call.h"
#include "plugins/codegen/expressions/map_nodes.h"
#include "plugins/codegen/reduce/reduce.h"
#include "plugins/codegen/reduce/row_launch.h"
#include "plugins/codegen/reduce/row_methods.h"

namespace keyrail::codegen {
namespace {

// The result and the operand, and then any weight and bias.
constexpr int kMostRowOperands = 4;
using EagerRows = RowLaunch<kMostRowOperands>;
using RowInputs = std::array<const KrTensor*, kMostRowOperands - 1>;
// A RowMethod's `count` and `number`.
constexpr size_t kEagerRowNumbers = 2;

// How many times larger a rare call has to be, before it gets a kernel of its own.
constexpr int64_t kPatience = 32;

int OperandCountOf(RowFamily family) {
  if (family == RowFamily::kLayerNorm) return 4;
  return family == RowFamily::kRmsNorm ? 3 : 2;
}

RowText PrintEagerRows(const RowMethod& method, const RowForm& form) {
  RowProgram program(form);
  Expressions& terms = program.terms();
  const int operands = OperandCountOf(method.family);
  const auto optional = [&](int k, const char* otherwise) {
    return terms.Add(method.type, Concat("walk.dtypes[", k, "] != kNoDType ? $0 : ", otherwise),
                     {program.Load(k, method.type)});
  };
  RowArguments arguments = {.operation = "settings[0]", .finishes = "settings[1]"};
  arguments.x = terms.As(method.type,
                         program.Load(1, method.is_of_truths ? Type{KR_DTYPE_BOOL} : method.type));
  if (operands > 2) arguments.weight = optional(2, kNoWeightText);
  if (operands > 3) arguments.bias = optional(3, kNoBiasText);
  if (method.number_dtype() != KR_DTYPE_NONE) {
    arguments.count = terms.NumberAt(0, method.number_dtype());
    arguments.number = terms.NumberAt(1, method.number_dtype());
  }
  program.Store(0, AddRowMethod(program, method.family, arguments), method.reduces());
  return program.Print(operands);
}

// There are few, and they last.
const RowText& EagerRowText(const RowMethod& method, const RowForm& form) {
  static constinit std::mutex mutex;
  static absl::NoDestructor<std::map<std::tuple<RowFamily, KrDType, bool, RowForm>, RowText>> texts;
  const std::tuple key(method.family, method.type.dtype, method.is_of_truths, form);
  const std::lock_guard lock(mutex);
  const auto found = texts->find(key);
  if (found != texts->end()) return found->second;
  return texts->emplace(key, PrintEagerRows(method, form)).first->second;
}

void RunEagerRows(const Queue& queue, EagerRows& launch, RowMethod method, const RowOrder& order,
                  const KrTensor* x) {
  // A processor's general kernel is fast for float32, so another gains little.
  const bool can_wait = method.is_of_truths || method.operation == pointwise::Map::kMultiply ||
                        (queue.dialect().is_serial() && DTypeOf(x) == KR_DTYPE_FLOAT32 &&
                         method.type.dtype == KR_DTYPE_FLOAT32);
  const int64_t work = can_wait ? x->numel / kPatience : WorkOfFold(x);
  // Small calls on integers share the kernel of the widest, unless that would change a comparison.
  const bool compares_unsigned = method.type.dtype == KR_DTYPE_UINT64 &&
                                 method.operation != pointwise::Map::kAdd &&
                                 method.operation != pointwise::Map::kMultiply;
  if (!queue.Specializes(work) && IsInteger(method.type.dtype) && !compares_unsigned) {
    method.type = {KR_DTYPE_INT64};
  }
  const int64_t settings[] = {static_cast<int>(method.operation), method.finishes};
  int64_t numbers[kEagerRowNumbers] = {};
  if (method.number_dtype() != KR_DTYPE_NONE) {
    StoreElement(kr_float(method.count), method.number_dtype(), &numbers[0]);
    StoreElement(kr_float(method.number), method.number_dtype(), &numbers[1]);
  }
  launch.Run(queue, order, EagerRowText(method, order.form), settings, numbers, work);
}

void AddRowOperand(EagerRows& launch, const KrTensor* tensor, bool is_per_row = false) {
  launch.AddOperand(tensor, tensor != nullptr ? DTypeOf(tensor) : KrDType{KR_DTYPE_NONE},
                    is_per_row);
}

// `axis` is a list, one axis, or none for all.
uint64_t FoldedDimsOf(const KrValue& axis, const KrTensor* x) {
  if (axis.tag == KR_NONE) return ~uint64_t{0};
  uint64_t dims = axis.tag == KR_INT ? uint64_t{1} << AxisOf(axis, x) : 0;
  for (const KrValue& item : ItemsOf(axis)) dims |= uint64_t{1} << AxisOf(item, x);
  return dims;
}

// The result that a reduction has whatever its elements are, or none.
KrValue ForegoneResult(const RowMethod& method, KrDType dtype) {
  static constexpr double kNans[] = {NAN, NAN};
  if (method.family == RowFamily::kSpread && !(method.number > 0)) return kr_float(NAN);
  if (method.count > 0) return kr_none();
  if (method.family == RowFamily::kTotal && method.finishes) {
    return KindOf(dtype) == Kind::kComplex ? kr_complex(kNans) : kr_float(NAN);
  }
  using enum pointwise::Map;
  return kr_int(method.operation == kMultiply || method.operation == kMinimum ? 1 : 0);
}

// A copy in which the folded axes merge into one, and so do the others.
Tensor CopyAsRows(const Queue& queue, const KrTensor* x, uint64_t dims) {
  SizeVector strides(ShapeOf(x));
  int64_t stride = 1;
  for (const uint64_t axes : {dims, ~dims}) {
    for (int i = RankOf(x) - 1; i >= 0; --i) {
      if ((axes >> i & 1) != 0) strides[i] = std::exchange(stride, stride * x->dl.shape[i]);
    }
  }
  Tensor copy = NewTensor(x->device, MakeLayout(DTypeOf(x), ShapeOf(x), strides));
  Copy(queue, copy.get(), Borrow(x));
  return copy;
}

void RunOverAxes(const Queue& queue, const RowMethod& method, RowInputs inputs, const KrTensor* out,
                 uint64_t dims) {
  const KrTensor* x = inputs[0];
  const int operands = OperandCountOf(method.family);
  const int rank = RankOf(x);
  EagerRows launch;
  AddRowOperand(launch, out, method.reduces());
  for (int k = 0; k < operands - 1; ++k) AddRowOperand(launch, inputs[k]);
  std::array<int64_t, KR_MAX_RANK> out_strides;
  int64_t out_stride = out->itemsize;
  for (int i = rank - 1; i >= 0; --i) {
    const bool is_gone = method.reduces() && (dims >> i & 1) != 0;
    out_strides[i] = is_gone ? 0 : out_stride;
    out_stride *= is_gone ? 1 : x->dl.shape[i];
  }
  const auto axis_of = [&](int i) {
    strided::Axis<kMostRowOperands> axis = {x->dl.shape[i], {out_strides[i]}};
    for (int k = 0; k < operands - 1; ++k) {
      if (inputs[k] != nullptr) axis.strides[k + 1] = strided::BroadcastStride(inputs[k], i, rank);
    }
    return axis;
  };
  for (const int i : AxesByStride(x->layout, ~dims)) launch.AddRowAxis(axis_of(i));
  for (const int i : ColumnAxesOf(method, x->layout, dims)) launch.AddColumnAxis(axis_of(i));
  if (!launch.Fits(kEagerRowNumbers)) {
    const Tensor merged = CopyAsRows(queue, x, dims);
    inputs[0] = merged.get();
    return RunOverAxes(queue, method, inputs, out, dims);
  }
  RunEagerRows(queue, launch, method, OrderOfRows(queue.dialect(), x->layout, dims), x);
}

void RowKernel(KrCall& call, const KrValue* args, KrValue* results) {
  const auto& op = *static_cast<const RowOperator*>(call.data);
  const Queue queue(call);
  const KrTensor* out = results[0].as.tensor;
  Tensor x = Tensor::Share(args[0].as.tensor);
  if (op.family == RowFamily::kSpread && KindOf(DTypeOf(x.get())) == Kind::kComplex) {
    Fail(KR_ERROR_DECLINED, "the spread of complex numbers is that of their parts");
  }
  const int operands = OperandCountOf(op.family);
  const int rank = RankOf(x.get());
  const uint64_t dims = FoldedDimsOf(operands > 2 ? kr_int(-1) : args[1], x.get());
  int64_t columns = 1;
  for (int i = 0; i < rank; ++i) columns *= (dims >> i & 1) != 0 ? x->dl.shape[i] : 1;
  const RowMethod method = RowMethodOf(op, args, DTypeOf(x.get()), DTypeOf(out), columns);
  if (const KrValue foregone = ForegoneResult(method, DTypeOf(out)); foregone.tag != KR_NONE) {
    return Copy(queue, out, foregone);
  }
  if (method.needs_cast) x = "cast"_op(x, kr_dtype(DTypeOf(out)));

  RowInputs inputs = {x.get()};
  for (int k = 1; k < operands - 1; ++k) inputs[k] = TensorOf(args[k]);
  RunOverAxes(queue, method, inputs, out, dims);
}

// It is `layer_norm` of each group, with a weight and a bias for each channel.
void GroupNormKernel(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  const KrTensor* weight = TensorOf(args[2]);
  const KrTensor* bias = TensorOf(args[3]);
  const int64_t groups = args[1].as.i;
  const int64_t channels = x->dl.shape[1] / groups;
  const int64_t pixels = x->numel / (x->dl.shape[0] * x->dl.shape[1]);
  const int64_t columns = channels * pixels;

  EagerRows launch;
  for (const KrTensor* operand : {out, x, weight, bias}) AddRowOperand(launch, operand);
  const auto axis_of = [&](int64_t size, int64_t elements, int64_t parameters) {
    const auto step = [&](const KrTensor* vector) {
      return vector != nullptr ? parameters * vector->itemsize : 0;
    };
    return strided::Axis<kMostRowOperands>{
        size, {elements * out->itemsize, elements * x->itemsize, step(weight), step(bias)}};
  };
  launch.AddRowAxis(axis_of(x->dl.shape[0], groups * columns, 0));
  launch.AddRowAxis(axis_of(groups, columns, channels));
  launch.AddColumnAxis(axis_of(channels, pixels, 1));
  launch.AddColumnAxis(axis_of(pixels, 1, 0));

  const KrSize shape[] = {x->numel / columns, columns};
  const KrSize strides[] = {columns, 1};
  const RowMethod method = {.family = RowFamily::kLayerNorm,
                            .type = ComputeType(DTypeOf(out)),
                            .count = static_cast<double>(columns),
                            .number = args[4].as.f};
  const Queue queue(call);
  RunEagerRows(queue, launch, method,
               OrderOfRows(queue.dialect(), {2, DTypeOf(x), shape, strides}, /*dims=*/0b10), x);
}

}  // namespace

int64_t WorkOfFold(const KrTensor* operand) {
  const KrDType dtype = DTypeOf(operand);
  return dtype == KR_DTYPE_FLOAT32 || IsHalf(dtype) ? operand->numel : operand->numel / kPatience;
}

void AddRowOperators(const Operators& operators) {
  for (const RowOperator& op : RowOperators()) {
    operators.Add(op.name, op.num_args, kKernel<RowKernel>, KR_KERNEL_RAW_OPERANDS, &op);
  }
  operators.Add("group_norm", 5, kKernel<GroupNormKernel>,
                KR_KERNEL_RAW_OPERANDS | KR_KERNEL_CONTIGUOUS);
}

}  // namespace keyrail::codegen
