// Running sums and products. With few lines, groups first find the totals of their chunks, and a
// scan of those gives each chunk its start.
#include <bit>

#include "keyrail/sdk/call.h"
#include "plugins/codegen/kernels/rows_interface.h"
#include "plugins/codegen/pointwise/pointwise.h"
#include "plugins/codegen/reduce/reduce.h"

namespace keyrail::codegen {
namespace {

struct ScanJob {
  pointwise::Map operation;
  Type type;
  Place in;
  KrDType in_dtype;
  Place out;
  KrDType out_dtype;
  int64_t lines;
  int64_t length;
  int64_t out_length;
  int64_t inner;
  int64_t work;
};

// As on the CPU, a running sum of floats is kept in double, if there is one.
Type ScanTypeOf(const Queue& queue, pointwise::Map operation, KrDType dtype) {
  if (!IsInexact(dtype)) return {KR_DTYPE_INT64};
  if (operation != pointwise::Map::kAdd || !queue.dialect().has_float64) return ComputeType(dtype);
  return {KindOf(dtype) == Kind::kComplex ? KR_DTYPE_COMPLEX128 : KR_DTYPE_FLOAT64};
}

Launch ScanLaunch(const Queue& queue, const char* function, const ScanJob& job) {
  Launch launch(queue, function, {job.type}, job.work);
  launch.Hint("operation", static_cast<int>(job.operation))
      .Buffer("in", job.in)
      .DType("in_dtype", job.in_dtype)
      .Buffer("out", job.out)
      .DType("out_dtype", job.out_dtype)
      .Number("length", job.length)
      .Number("out_length", job.out_length)
      .Number("inner", job.inner);
  return launch;
}

void RunScanJob(const Queue& queue, const ScanJob& job) {
  constexpr int64_t kFewestSideBySide = 1 << 14;
  constexpr int64_t kSerialShare = 1 << 14;
  const Dialect& dialect = queue.dialect();
  if (dialect.is_serial() && job.inner >= 8 && job.lines * job.length >= kFewestSideBySide) {
    return ScanLaunch(queue, "ScanSideBySide", job)
        .Run(job.lines / job.inner * CeilDiv(job.inner, kScanWidth));
  }
  // A stretch of a product may overflow where the running one does not, as after a zero.
  const bool may_share = job.operation != pointwise::Map::kMultiply || IsInteger(job.type.dtype);
  // Where lines lie side by side, neighbouring threads take neighbouring lines.
  const int64_t most_lanes = may_share && job.inner < 8 ? dialect.threads : 1;
  const auto lanes = static_cast<int64_t>(
      std::bit_ceil<uint64_t>(std::min(CeilDiv(job.length, kScanRun), most_lanes)));
  const int64_t tile = lanes * kScanRun;
  const int64_t turns =
      dialect.is_serial() ? CeilDiv(kSerialShare, job.length) : dialect.threads / lanes;
  // Chunks read everything twice, so a processor needs several cores to gain by them.
  const int64_t groups = CeilDiv(job.lines, turns);
  const int64_t wanted = dialect.is_serial()
                             ? std::min(dialect.units / groups, job.length / kSerialShare)
                             : std::min(4 * dialect.units / groups, job.length / (2 * tile));
  const int64_t share =
      CeilDiv(CeilDiv(job.length, tile), may_share && wanted >= 4 ? wanted : 1) * tile;
  const int64_t chunks = CeilDiv(job.length, share);
  const Tensor totals = chunks > 1 ? queue.Scratch(job.type.dtype, job.lines * chunks) : Tensor();
  const auto launch = [&](const ScanJob& pass) {
    ScanLaunch(queue, "ScanLines", pass)
        .Buffer("totals", totals)
        .Number("lines", job.lines)
        .Number("chunks", chunks)
        .Number("share", share)
        .Number("lanes", lanes)
        .Number("turns", turns)
        .Shared("shared", dialect.threads * kTeamBytesPerThread)
        .Run(CeilDiv(job.lines * chunks, turns));
  };
  if (chunks > 1) {
    ScanJob of_chunks = job;
    of_chunks.out_dtype = KR_DTYPE_NONE;
    launch(of_chunks);
    RunScanJob(queue, {job.operation, job.type, totals, job.type.dtype, totals, job.type.dtype,
                       job.lines, chunks, chunks, /*inner=*/1, totals->numel});
  }
  launch(job);
}

template <pointwise::Map kOperation>
void CumulativeKernel(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  const KrTensor* out = results[0].as.tensor;
  const KrDType dtype = DTypeOf(out);
  Tensor x = Tensor::Share(args[0].as.tensor);
  const int axis = args[1].tag == KR_NONE ? 0 : AxisOf(args[1], x.get());
  const int64_t initial = args[3].as.i;
  if (initial != 0) {
    SizeVector shape(ShapeOf(out));
    shape[axis] = 1;
    const Tensor first = NewView(out, MakeLayout(dtype, shape, StridesOf(out), out->layout.offset));
    Copy(queue, first.get(), kr_int(kOperation == pointwise::Map::kAdd ? 0 : 1));
  }
  if (x->numel == 0) return;
  // Integers may wrap at the end instead. Bools add up as counts, which are stored as truths.
  const bool is_read_alike = IsInteger(dtype) && !IsInexact(DTypeOf(x.get()));
  if (DTypeOf(x.get()) != dtype && !is_read_alike) x = "cast"_op(x, kr_dtype(dtype));
  int64_t inner = 1;
  for (int i = axis + 1; i < RankOf(out); ++i) inner *= out->dl.shape[i];
  const int64_t length = x->dl.shape[axis];
  RunScanJob(queue, {kOperation, ScanTypeOf(queue, kOperation, dtype), x, DTypeOf(x.get()),
                     Place(out, initial * inner * out->itemsize), dtype, x->numel / length, length,
                     length + initial, inner, WorkOfFold(x.get())});
}

// `cast` keeps its operand's order in memory, so a contiguous one stays so.
constexpr uint32_t kScanFlags = KR_KERNEL_RAW_OPERANDS | KR_KERNEL_CONTIGUOUS;

}  // namespace

void AddScans(const Operators& operators) {
  using enum pointwise::Map;
  operators.Add("cumulative_sum", 4, kKernel<CumulativeKernel<kAdd>>, kScanFlags);
  operators.Add("cumulative_prod", 4, kKernel<CumulativeKernel<kMultiply>>, kScanFlags);
}

}  // namespace keyrail::codegen
