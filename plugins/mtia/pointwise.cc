// The SIMD engines' pointwise operators. Operands broadcast, and are converted in local memory.
#include "keyrail/sdk/element.h"
#include "plugins/mtia/kernels.h"

namespace keyrail::mtia {
namespace {

using loops::Map;

constexpr int kMaxOperands = 3;
// Strides in elements. The result needs none, since it is written in order.
using OperandAxis = strided::Axis<kMaxOperands>;

struct Operand {
  Buffer buffer;  // No handle: the operand is `number`.
  KrDType as;     // The dtype in which it takes part.
  alignas(8) std::byte number[8];

  Matrix Read(Chip& chip) const {
    if (buffer.address.handle != 0) return buffer.Read(chip);
    return Matrix::Dense(const_cast<std::byte*>(number), as, 1, 1);
  }
};

// The result's axes follow it, outermost first.
struct Pointwise {
  loops::MapLoop loop;
  Buffer result;
  int32_t num_operands;
  int32_t rank;
  Operand operands[kMaxOperands];

  void Run(Chip& chip) const {
    strided::Nest<kMaxOperands> nest;
    for (const OperandAxis& axis : std::span(ArrayAfter<OperandAxis>(this), rank)) nest.Push(axis);
    const OperandAxis line = nest.TakeInnermost();
    Matrix sources[kMaxOperands];
    uint32_t repeated = 0;
    for (int k = 0; k < num_operands; ++k) {
      sources[k] = operands[k].Read(chip);
      if (line.strides[k] == 0) repeated |= 1U << k;
    }
    const Matrix target = result.Write(chip);
    auto* room = chip.Local<uint64_t>((kMaxOperands + 1) * kTile);
    uint64_t* spare = room + kMaxOperands * kTile;

    chip.Spread(result.count, kTile, 1, [&](int64_t first, int64_t count) {
      for (int64_t run = 0; count > 0; first += run, count -= run) {
        const int64_t column = first % line.size;
        const auto offsets = nest.OffsetsAt(first / line.size);
        run = std::min(count, line.size - column);
        const void* in[kMaxOperands];
        for (int k = 0; k < num_operands; ++k) {
          const int64_t step = line.strides[k];
          const Matrix given = sources[k].Cols(offsets[k] + column * step, step != 0 ? run : 1);
          // A half type rounds the operand before the arithmetic widens it.
          const KrDType as = operands[k].as;
          in[k] = Staged(IsHalf(as) ? Staged(given, as, spare) : given, ComputeDType(as),
                         room + k * kTile)
                      .data;
        }
        const Matrix out = StandIn(target.Cols(first, run), ComputeDType(result.dtype), spare);
        loop(out.data, in, repeated, run);
        WriteBack(target.Cols(first, run), out);
      }
    });
  }
};

void QueueMap(const KrCall& call, Map op, std::span<const KrValue> args, const KrTensor* result) {
  const KrDType dtype = call.promoted_dtype;
  Pointwise command;
  command.loop = ActiveLoops().map(op, ComputeDType(dtype));
  if (command.loop == nullptr) Fail(KR_ERROR_DECLINED, "mtia has no kernel for ", DTypeName(dtype));
  command.result = Buffer::Of(result);
  command.num_operands = static_cast<int32_t>(args.size());
  OperandAxis flat = {result->numel, {}};
  bool broadcasts = false;
  for (size_t k = 0; k < args.size(); ++k) {
    Operand& operand = command.operands[k];
    operand.buffer = Buffer::Of(args[k]);
    operand.as = op == Map::kWhere && k == 0 ? KR_DTYPE_BOOL : dtype;
    if (args[k].tag != KR_TENSOR) StoreElement(args[k], dtype, operand.number);
    flat.strides[k] = operand.buffer.count > 1 ? 1 : 0;
    broadcasts |= operand.buffer.count > 1 && operand.buffer.count != result->numel;
  }
  if (!broadcasts) {
    command.rank = 1;
    return Launch(call, command, std::span<const OperandAxis>(&flat, 1));
  }
  strided::Nest<kMaxOperands> nest;
  for (int i = 0; i < RankOf(result); ++i) {
    OperandAxis axis = {result->dl.shape[i], {}};
    for (size_t k = 0; k < args.size(); ++k) {
      if (const KrTensor* x = TensorOf(args[k])) {
        axis.strides[k] = strided::BroadcastStride(x, i, RankOf(result)) / x->itemsize;
      }
    }
    nest.Push(axis);
  }
  nest.Coalesce();
  command.rank = nest.rank();
  Launch(call, command, std::span(&nest[0], nest.rank()));
}

void LaunchRow(KrCall& call, const KrValue* args, KrValue* results) {
  const auto& row = *static_cast<const pointwise::Row*>(call.data);
  const KrTensor* result = results[0].as.tensor;
  if (row.map == Map::kGreater || row.map == Map::kGreaterEqual) {
    const Map mirrored = row.map == Map::kGreater ? Map::kLess : Map::kLessEqual;
    return QueueMap(call, mirrored, {{args[1], args[0]}}, result);
  }
  const bool approximates = row.map == Map::kGelu && StringOf(args[1]) == "tanh";
  QueueMap(call, approximates ? Map::kGeluTanh : row.map, std::span(args, row.arity), result);
}

}  // namespace

void RegisterPointwise(const Registrar& registrar) {
  constexpr uint32_t kFlags = KR_KERNEL_CONTIGUOUS | KR_KERNEL_RAW_OPERANDS | KR_KERNEL_IN_PLACE;
  const auto add = [&](std::initializer_list<Map> ops, uint64_t dtypes = 0) {
    for (const Map op : ops) {
      const pointwise::Row& row = pointwise::RowOf(op);
      registrar.DeviceKernel(row.name, kDevice, row.NumArgs(), kKernel<LaunchRow>, kFlags, dtypes,
                             const_cast<pointwise::Row*>(&row));
    }
  };
  // What the engines have instructions for.
  using enum Map;
  add({kAdd, kSubtract, kMultiply, kDivide, kFloorDivide, kRemainder, kNegative, kAbs});
  add({kEqual, kNotEqual, kLess, kLessEqual, kGreater, kGreaterEqual, kMaximum, kMinimum, kWhere});
  add({kBitwiseAnd, kBitwiseOr, kBitwiseXor, kBitwiseInvert});
  add({kExp, kExpm1, kLog, kLog1p, kSqrt, kSin, kCos, kTanh, kErf});
  add({kRelu, kSigmoid, kSilu, kGelu});
  add({kPow, kFloor}, kFloatDTypes);
}

}  // namespace keyrail::mtia
