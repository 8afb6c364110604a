// Operators along one axis of a contiguous tensor: softmax, the norms, and running totals.
#include "plugins/cuda/launch.h"

namespace keyrail::cuda {
namespace {

// What one warp or one thread scans, before a second pass joins the chunks.
constexpr int64_t kWarpChunk = 1024;
constexpr int64_t kThreadChunk = 128;

int64_t SizeAfter(const KrTensor* x, int axis) {
  return Product(ShapeOf(x).last(RankOf(x) - axis - 1)).raw();
}

template <Operation kOperation>
void Layer(KrCall& call, const KrValue* args, KrValue* results) {
  constexpr bool kIsNorm = kOperation == kLayerNorm || kOperation == kRmsNorm;
  const KrTensor* x = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  const KrTensor* inputs[] = {x, kIsNorm ? TensorOf(args[1]) : nullptr,
                              kOperation == kLayerNorm ? TensorOf(args[2]) : nullptr};
  Settings settings = {
      .family = kNormalizeFamily, .compute = ComputeDType(DTypeOf(out)), .operation = kOperation};
  settings.out = DTypeOf(out);
  for (int k = 0; k < kMaxInputs; ++k)
    settings.in[k] = inputs[k] != nullptr ? DTypeOf(inputs[k]) : 0;

  const int axis = AxisOf(kIsNorm ? kr_int(-1) : args[1], x);
  const int64_t length = x->dl.shape[axis];
  Normalize p = {AddressOf(x),      AddressOf(inputs[1]), AddressOf(inputs[2]),
                 AddressOf(out),    x->numel / length,    length,
                 SizeAfter(x, axis)};
  if (kIsNorm) {
    const KrValue& eps = args[kOperation == kLayerNorm ? 3 : 2];
    p.eps = eps.tag != KR_NONE ? eps.as.f : (settings.compute == kFloat64 ? 0x1p-52 : 0x1p-23);
  }
  const TeamGrid grid(p.lines, length, p.inner > 1);
  p.teams = grid.teams;
  Launcher(call).Launch(settings, p, grid.blocks, grid.threads);
}

void RunScan(const Launcher& launcher, Settings settings, Scan p) {
  p.lanes = p.inner == 1 && p.length >= kWarp ? kWarp : 1;
  p.chunk = p.lanes == 1 ? kThreadChunk : kWarpChunk;
  p.chunks = CeilDiv(p.length, p.chunk);
  const int64_t tasks = p.lines * p.chunks;
  const Tensor totals = launcher.Scratch(settings.compute, p.chunks > 1 ? tasks : 0);
  p.totals = AddressOf(totals.get());
  if (p.chunks > 1) {
    Scan first_pass = p;
    first_pass.out = nullptr;
    launcher.Launch(settings, first_pass, tasks * p.lanes);
    Settings of_totals = settings;
    of_totals.in[0] = of_totals.out = settings.compute;
    of_totals.truth = 0;
    char* address = AddressOf(totals.get());
    RunScan(launcher, of_totals, {address, address, nullptr, p.lines, p.chunks, p.chunks, 1});
  }
  launcher.Launch(settings, p, tasks * p.lanes);
}

template <Operation kOperation>
void Cumulative(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  const KrDType dtype = DTypeOf(out);
  Tensor x = Tensor::Share(args[0].as.tensor);
  const int axis = args[1].tag == KR_NONE ? 0 : AxisOf(args[1], x.get());
  const int64_t initial = args[3].as.i;
  if (initial != 0) {
    SizeVector shape(ShapeOf(out));
    shape[axis] = 1;
    "strided_copy"_op.Invoke(
        NewView(out, MakeLayout(dtype, shape, StridesOf(out), out->layout.offset)),
        kOperation == kAdd ? 0 : 1);
  }
  if (x->numel == 0) return;
  if (IsInexact(dtype) && DTypeOf(x.get()) != dtype) x = "cast"_op(x, kr_dtype(dtype));

  Settings settings = {
      .family = kScanFamily, .compute = ComputeDType(dtype), .operation = kOperation};
  // As on the CPU, a running sum of floats is kept in double.
  if (kOperation == kAdd && IsInexact(dtype)) {
    settings.compute = KindOf(dtype) == Kind::kComplex ? kComplex128 : kFloat64;
  }
  settings.truth = dtype == KR_DTYPE_BOOL ? 1 : 0;
  if (dtype == KR_DTYPE_BOOL && kOperation == kAdd) settings.operation = kMaximum;
  settings.out = dtype;
  settings.in[0] = DTypeOf(x.get());
  const int64_t length = x->dl.shape[axis];
  const int64_t inner = SizeAfter(x.get(), axis);
  RunScan(Launcher(call), settings,
          {AddressOf(x.get()), AddressOf(out) + initial * inner * out->itemsize, nullptr,
           x->numel / length, length, length + initial, inner});
}

}  // namespace

void RegisterLines(const Registrar& registrar) {
  const auto add = [&](const char* op, int num_args, KrKernel kernel) {
    registrar.DeviceKernel(op, kDevice, num_args, kernel,
                           KR_KERNEL_CONTIGUOUS | KR_KERNEL_RAW_OPERANDS);
  };
  add("softmax", 2, kKernel<Layer<kSoftmax>>);
  add("log_softmax", 2, kKernel<Layer<kLogSoftmax>>);
  add("layer_norm", 4, kKernel<Layer<kLayerNorm>>);
  add("rms_norm", 3, kKernel<Layer<kRmsNorm>>);
  add("cumulative_sum", 4, kKernel<Cumulative<kAdd>>);
  add("cumulative_prod", 4, kKernel<Cumulative<kMultiply>>);
}

}  // namespace keyrail::cuda
