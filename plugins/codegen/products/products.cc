#include "plugins/codegen/products/products.h"

#include "plugins/codegen/pointwise/pointwise.h"

namespace keyrail::codegen {
namespace {

using strided::BroadcastStride;
using strided::ByteStride;

int64_t LastSize(const KrTensor* x) { return x->dl.shape[RankOf(x) - 1]; }

// `strides_of` gives a side's strides for those of the grid.
template <typename StridesOf>
void SetSides(Multiplication& m, const Destination& destination, const KrTensor* bias,
              const StridesOf& strides_of) {
  for (const Destination::Operand& operand : destination.operands) {
    m.sides.push_back({operand.place, operand.dtype, strides_of(operand.strides)});
  }
  // With no bias it is still dense, so that one kernel serves.
  const int64_t stride = bias != nullptr ? ByteStride(bias, 0) : ItemSize(m.dtype);
  m.sides.insert(m.sides.begin() + 1, {bias, m.dtype, strides_of({0, 0, stride})});
  m.has_bias = bias != nullptr;
  m.epilogue = destination.epilogue;
  m.numbers = destination.numbers;
}

// `m` has its right factor and its columns. `batched` is that factor's tensor, if it may have batch
// axes, and `outer` are the result's axes without the columns.
void MultiplyRows(const Queue& queue, Multiplication& m, const KrTensor* x, const KrTensor* batched,
                  Sizes outer, const KrTensor* bias, const Destination& destination) {
  const bool has_rows = RankOf(x) > 1;
  const int batch_rank = outer.size() - (has_rows ? 1 : 0);
  for (int i = 0; i < outer.size(); ++i) {
    const bool has_batch = batched != nullptr && i < batch_rank;
    m.batches.Push({outer[i].raw(),
                    {BroadcastStride(x, i, batch_rank + 2),
                     has_batch ? BroadcastStride(batched, i, batch_rank + 2) : 0}});
  }
  // Batches that share the right factor are just more rows.
  m.batches.Coalesce();
  const int rank = m.batches.rank();
  const strided::Axis<2> rows = rank > 0 && m.batches[rank - 1].strides[1] == 0
                                    ? m.batches.TakeInnermost()
                                    : strided::Axis<2>{1, {}};
  m.dtype = DTypeOf(x);
  m.rows = rows.size;
  m.depth = LastSize(x);
  m.a = Factor::Strided(x, rows.strides[0], ByteStride(x, RankOf(x) - 1));
  SetSides(m, destination, bias, [&](std::array<int64_t, 3> grid) {
    return std::array<int64_t, 4>{rows.size * grid[1], 0, grid[1], grid[2]};
  });
  m.Run(queue);
}

void RowMajorProduct(KrCall& call, const KrValue* args, KrValue* results) {
  const ProductKernel run = static_cast<const ProductOperator*>(call.data)->run;
  const KrTensor* result = results[0].as.tensor;
  if (result->numel == 0) return;
  const int64_t size = result->itemsize;
  std::array<int64_t, 3> strides = {0, size, size};
  if (run == RunConvolution) {
    const Sizes image = ShapeOf(result).last(3);
    strides = {Product(image).raw() * size, size, Product(image.last(2)).raw() * size};
  } else if (run != RunMatmul || RankOf(args[1].as.tensor) > 1) {
    strides[1] *= LastSize(result);
  }
  run(Queue(call), args, ShapeOf(result), {.operands = {{result, DTypeOf(result), strides}}});
}

void Dequantize(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  const KrTensor* result = results[0].as.tensor;
  const Factor codes = Factor::Codes(args);
  const int64_t work = result->numel / 4;
  const bool is_serial = queue.dialect().is_serial();
  const bool is_dense = queue.Specializes(work) && codes.is_dense;
  const int64_t run = !is_dense ? 1 : (is_serial ? 32 : 4);
  const int64_t share = is_serial ? (1 << 14) / run : 1;

  Launch(queue, "DequantizeCodes", {run}, work)
      .Buffer("codes", codes.place)
      .Hints("form", codes.form)
      .Numbers("measures", codes.used_measures())
      .Buffer("scales", codes.scales)
      .Buffer("offsets", codes.offsets)
      .Buffer("result", result)
      .DType("dtype", result)
      .Number("count", result->numel)
      .Number("share", share)
      .RunThreads(CeilDiv(result->numel, share * run));
}

}  // namespace

void RunMatmul(const Queue& queue, const KrValue* args, Sizes shape,
               const Destination& destination) {
  const KrTensor* right = args[1].as.tensor;
  const int rank = RankOf(right);
  Multiplication m = {.cols = rank > 1 ? LastSize(right) : 1,
                      .b = Factor::Strided(right, rank > 1 ? ByteStride(right, rank - 1) : 0,
                                           ByteStride(right, std::max(rank - 2, 0)))};
  MultiplyRows(queue, m, args[0].as.tensor, right, shape.first(shape.size() - (rank > 1 ? 1 : 0)),
               nullptr, destination);
}

void RunLinear(const Queue& queue, const KrValue* args, Sizes shape,
               const Destination& destination) {
  const KrTensor* weight = args[1].as.tensor;
  Multiplication m = {.cols = weight->dl.shape[0],
                      .b = Factor::Strided(weight, ByteStride(weight, 0), ByteStride(weight, 1))};
  MultiplyRows(queue, m, args[0].as.tensor, nullptr, shape.first(shape.size() - 1),
               TensorOf(args[2]), destination);
}

void RunQuantizedLinear(const Queue& queue, const KrValue* args, Sizes shape,
                        const Destination& destination) {
  Multiplication m = {.cols = args[1].as.tensor->dl.shape[0], .b = Factor::Codes(args + 1)};
  MultiplyRows(queue, m, args[0].as.tensor, nullptr, shape.first(shape.size() - 1),
               TensorOf(args[5]), destination);
}

// For each image and group, the filters are the rows and the pixels are the columns.
void RunConvolution(const Queue& queue, const KrValue* args, Sizes shape,
                    const Destination& destination) {
  const KrTensor* images = args[0].as.tensor;
  Tensor weight = Tensor::Share(args[1].as.tensor);
  const int64_t* sizes = args[1].as.tensor->dl.shape;
  Nest<1> taps;
  for (int i = 1; i < 4; ++i) taps.Push({sizes[i], {ByteStride(weight.get(), i)}});
  taps.Coalesce();
  int64_t tap_stride = taps.rank() > 0 ? taps[0].strides[0] : 0;
  if (taps.rank() > 1) {
    weight = NewTensor(images->device, MakeLayout(DTypeOf(images), ShapeOf(weight.get())));
    Copy(queue, weight.get(), args[1]);
    tap_stride = weight->itemsize;
  }
  const auto window = [&](int axis) {
    return strided::Window::Of(axis, sizes[2 + axis], args[3], args[4], args[5]);
  };
  const int64_t groups = args[6].as.i;
  const int64_t filter_stride = ByteStride(weight.get(), 0);
  Multiplication m = {
      .dtype = DTypeOf(images),
      .rows = sizes[0] / groups,
      .cols = Product(shape.last(2)).raw(),
      .depth = taps.count(),
      .a = Factor::Strided(weight.get(), sizes[0] == groups ? 0 : filter_stride, tap_stride),
      .b = Factor::Patches(images, shape, taps.count(), window(0), window(1)),
      .inners = groups};
  if (RankOf(images) == 4) m.batches.Push({images->dl.shape[0], {0, ByteStride(images, 0)}});
  m.batches.Push(
      {groups, {m.rows * filter_stride, sizes[1] * ByteStride(images, RankOf(images) - 3)}});
  SetSides(m, destination, TensorOf(args[2]), [&](std::array<int64_t, 3> grid) {
    return std::array{grid[0], m.rows * grid[2], grid[2], grid[1]};
  });
  m.Run(queue);
}

void AddProducts(const Operators& operators) {
  for (const ProductOperator& op : kProductOperators) {
    operators.Add(op.name, op.num_args, kKernel<RowMajorProduct>,
                  op.run == RunQuantizedLinear ? KR_KERNEL_CONTIGUOUS : 0, &op);
  }
  operators.Add("dequantize", 5, kKernel<Dequantize>, KR_KERNEL_CONTIGUOUS);
  AddPooling(operators);
  AddAttention(operators);
}

}  // namespace keyrail::codegen
