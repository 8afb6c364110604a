// Reductions of any axes and layout. With few results, blocks share the terms, and a further launch
// folds what they found. There are no atomics, so the same call always gives the same bits.
#include <cmath>

#include "plugins/cuda/launch.h"

namespace keyrail::cuda {
namespace {

constexpr int64_t kEnoughBlocks = 2048;
constexpr int64_t kFewestTermsPerLane = 16;
constexpr int64_t kMostTermsPerLane = 1024;  // A longer running sum would lose digits.

struct Job {
  Settings settings;
  const char* in;
  const int64_t* earlier_positions = nullptr;
  const KrTensor* out;
  double divisor;
};

// `kept` is in the order of the results.
void Fold(const Launcher& launcher, Job job, const Nest<1>& kept, Nest<1>& folded) {
  Settings settings = job.settings;
  const bool locates = settings.operation == kArgMax || settings.operation == kArgMin;
  const int64_t size = SizeOf(settings.in[0]);
  strided::Axis<1> line = folded.TakeInnermost();
  const bool across =
      kept.rank() > 0 &&
      (line.size == 1 || std::abs(kept[kept.rank() - 1].strides[0]) < std::abs(line.strides[0]));
  const int64_t pack = kPackBytes / size;
  const bool packs = line.size % pack == 0 && IsPackable(folded, line, 0, job.in, size, pack) &&
                     IsPackable(kept, line, 0, job.in, size, pack);
  settings.pack = packs ? pack : 1;
  folded.Push({line.size / settings.pack, {line.strides[0] * settings.pack}});

  Reduce p = {.in = job.in,
              .earlier_positions = job.earlier_positions,
              .results = kept.count(),
              .terms = folded.count(),
              .divisor = job.divisor};
  settings.rank = std::max<uint8_t>(Describe(kept, p.kept, settings), 1);
  settings.folded_rank = std::max<uint8_t>(Describe(folded, p.folded, settings), 1);
  const TeamGrid grid(p.results, p.terms, across);
  const int64_t per_lane = CeilDiv(p.terms, grid.teams.lanes);
  const int64_t wanted =
      std::max(std::min(kEnoughBlocks / grid.blocks, per_lane / kFewestTermsPerLane),
               CeilDiv(per_lane, kMostTermsPerLane));
  p.share = CeilDiv(per_lane, wanted) * grid.teams.lanes;
  const int64_t splits = CeilDiv(p.terms, p.share);
  p.splits = static_cast<uint32_t>(splits);
  p.teams = grid.teams;
  if (splits == 1) {
    if (locates) p.positions = AddressOf<int64_t>(job.out);
    if (!locates) p.values = AddressOf(job.out);
    return launcher.Launch(settings, p, grid.blocks, grid.threads);
  }

  const Tensor values = launcher.Scratch(settings.compute, p.results * splits);
  const Tensor positions = launcher.Scratch(KR_DTYPE_INT64, locates ? p.results * splits : 0);
  p.values = AddressOf(values.get());
  p.positions = AddressOf<int64_t>(positions.get());
  settings.out = settings.compute;
  if (settings.operation == kMean) settings.operation = kAdd;
  launcher.Launch(settings, p, grid.blocks * splits, grid.threads);

  job.in = p.values;
  job.earlier_positions = p.positions;
  job.settings.in[0] = settings.compute;
  job.settings.truth = 0;
  job.settings.resumes = locates ? 1 : 0;
  Nest<1> results;
  Nest<1> shares;
  results.Push({p.results, {splits * values->itemsize}});
  shares.Push({splits, {values->itemsize}});
  Fold(launcher, job, results, shares);
}

// `axis` is a list, one axis, or none for all.
bool IsFolded(const KrValue& axis, int index, const KrTensor* x) {
  const auto names_it = [&](const KrValue& item) { return AxisOf(item, x) == index; };
  return axis.tag == KR_NONE ||
         (axis.tag == KR_INT ? names_it(axis) : std::ranges::any_of(ItemsOf(axis), names_it));
}

template <Operation kOperation, bool kOfTruths = false>
void Reduction(KrCall& call, const KrValue* args, KrValue* results) {
  constexpr bool kLocates = kOperation == kArgMax || kOperation == kArgMin;
  const KrTensor* out = results[0].as.tensor;
  Tensor x = Tensor::Share(args[0].as.tensor);
  if (x->numel == 0) {
    constexpr double kNans[] = {NAN, NAN};
    const bool one = kOperation == kMultiply || kOperation == kMinimum;
    "strided_copy"_op.Invoke(out, kOperation == kMean ? kr_complex(kNans) : kr_int(one ? 1 : 0));
    return;
  }
  const KrDType dtype = DTypeOf(kLocates ? x.get() : out);
  // Elements are cast to that dtype first, which a load into a wider T does not do.
  if (IsHalf(dtype) && DTypeOf(x.get()) != dtype) x = "cast"_op(x, kr_dtype(dtype));
  Job job = {.settings = {.family = kReduceFamily,
                          .compute = ComputeDType(dtype),
                          .operation = kOperation},
             .out = out,
             .divisor = static_cast<double>(x->numel) / static_cast<double>(out->numel)};
  job.settings.out = DTypeOf(out);
  job.settings.in[0] = DTypeOf(x.get());
  job.settings.truth = kOfTruths || dtype == KR_DTYPE_BOOL ? 1 : 0;
  if (dtype == KR_DTYPE_BOOL && kOperation == kAdd) job.settings.operation = kMaximum;

  Nest<1> kept;
  Nest<1> folded;
  for (int i = 0; i < RankOf(x.get()); ++i) {
    (IsFolded(args[1], i, x.get()) ? folded : kept)
        .Push({x->dl.shape[i], {strided::ByteStride(x.get(), i)}});
  }
  if (!kLocates) folded.SortBy(0);
  kept.Coalesce();
  folded.Coalesce();
  job.in = AddressOf(x.get());
  Fold(Launcher(call), job, kept, folded);
}

}  // namespace

void RegisterReductions(const Registrar& registrar) {
  const auto add = [&](const char* op, int num_args, KrKernel kernel) {
    registrar.DeviceKernel(op, kDevice, num_args, kernel, KR_KERNEL_RAW_OPERANDS);
  };
  add("sum", 4, kKernel<Reduction<kAdd>>);
  add("prod", 4, kKernel<Reduction<kMultiply>>);
  add("mean", 4, kKernel<Reduction<kMean>>);
  add("max", 3, kKernel<Reduction<kMaximum>>);
  add("min", 3, kKernel<Reduction<kMinimum>>);
  add("argmax", 3, kKernel<Reduction<kArgMax>>);
  add("argmin", 3, kKernel<Reduction<kArgMin>>);
  add("any", 3, kKernel<Reduction<kMaximum, /*kOfTruths=*/true>>);
  add("all", 3, kKernel<Reduction<kMinimum, /*kOfTruths=*/true>>);
  add("count_nonzero", 3, kKernel<Reduction<kAdd, /*kOfTruths=*/true>>);
}

}  // namespace keyrail::cuda
