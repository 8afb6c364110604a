// A few float32 kernels for the device `flawed`. The sound ones differ from the CPU's in ways that
// are allowed: in rounding, in the order of a sum, and in the signs of factors.

#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdio>
#include <thread>

#include "conformance/tests/compiler.h"
#include "conformance/tests/queues.h"

namespace keyrail::flawed {
namespace {

float* Floats(const KrValue& value) { return DataOf<float>(value.as.tensor); }
int64_t Count(const KrValue& value) { return value.as.tensor->numel; }

void Misbehave() {
  if (Has("crash")) std::raise(SIGSEGV);
  if (Has("quits")) _exit(0);
  if (Has("hang")) pause();
  if (Has("chatter")) std::puts("a kernel's own output");
}

void Add(KrCall& call, const KrValue* args, KrValue* results) {
  if (Count(results[0]) > 50) Misbehave();
  const auto work = [a = Floats(args[0]), b = Floats(args[1]), sum = Floats(results[0]),
                     count = Count(results[0])] {
    if (Has("crash_on_thread")) std::thread([] { std::raise(SIGSEGV); }).join();
    for (int64_t i = Has("gap") ? 1 : 0; i < count; ++i) sum[i] = a[i] + b[i];
    if (Has("wrong_value")) sum[count - 1] = std::nextafter(sum[count - 1], 0.0F);
    if (Has("overrun")) sum[count] = 0;
    if (Has("underrun")) sum[-1] = 0;
    if (Has("changes_input")) b[0] = 42;
    if (Has("bad_when_aligned") && reinterpret_cast<uintptr_t>(a) % 16 == 0) sum[0] = 42;
  };
  Has("kernel_skips_queue") ? work() : Enqueue(call.stream, work);
}

// It takes vectors of any stride, and results too.
void Negative(KrCall& call, const KrValue* args, KrValue* results) {
  if (RankOf(args[0].as.tensor) != 1) Fail(KR_ERROR_DECLINED, "it takes only vectors");
  const int64_t in = Has("ignores_strides") ? 1 : args[0].as.tensor->dl.strides[0];
  const int64_t out = results[0].as.tensor->dl.strides[0];
  // A flawed walk stays inside the storage, so that it gives wrong values and no crash.
  const KrStorage* storage = args[0].as.tensor->storage;
  const int64_t last =
      static_cast<float*>(storage->data) + storage->nbytes / 4 - 1 - Floats(args[0]);
  Enqueue(call.stream, [=, x = Floats(args[0]), y = Floats(results[0]), count = Count(args[0])] {
    for (int64_t i = 0; i < count; ++i) {
      y[i * (Has("ignores_result_strides") && out < 0 ? -1 : out)] = -x[std::min(i * in, last)];
    }
  });
}

void Exp(KrCall& call, const KrValue* args, KrValue* results) {
  Enqueue(call.stream, [x = Floats(args[0]), y = Floats(results[0]), count = Count(args[0])] {
    const double bias = Has("imprecise") ? 1 + 1e-5 : 1 + 1e-7;
    for (int64_t i = 0; i < count; ++i) y[i] = static_cast<float>(std::exp(double{x[i]}) * bias);
  });
}

// One term after another, from the last.
void Sum(KrCall& call, const KrValue* args, KrValue* results) {
  if (Count(results[0]) != 1) Fail(KR_ERROR_DECLINED, "it gives only one number");
  Enqueue(call.stream, [x = Floats(args[0]), sum = Floats(results[0]), count = Count(args[0])] {
    double total = 0;
    const int64_t first = Has("drops_a_term") && count > 1000 ? 1 : 0;
    for (int64_t i = count - 1; i >= first; --i) {
      total = Has("sums_naively") ? static_cast<float>(total + x[i]) : total + x[i];
    }
    *sum = static_cast<float>(total);
  });
}

// It has a path of its own for one depth, which leaves out the last term.
void Matmul(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* right = args[1].as.tensor;
  if (RankOf(args[0].as.tensor) != 2 || RankOf(right) != 2) Fail(KR_ERROR_DECLINED, "not matrices");
  Enqueue(call.stream,
          [a = Floats(args[0]), b = Floats(args[1]), c = Floats(results[0]),
           count = Count(results[0]), depth = right->dl.shape[0], width = right->dl.shape[1]] {
            for (int64_t i = 0; i < count; ++i) {
              double total = 0;
              for (int64_t k = 0; k < depth - (depth == 1536 ? 1 : 0); ++k) {
                total += double{a[i / width * depth + k]} * b[k * width + i % width];
              }
              c[i] = static_cast<float>(total);
            }
          });
}

// It finds a singular matrix late.
void Inverse(KrCall& call, const KrValue* args, KrValue* results) {
  if (Count(args[0]) != 4 || RankOf(args[0].as.tensor) != 2) Fail(KR_ERROR_DECLINED, "not 2 by 2");
  Enqueue(call.stream,
          [x = DataOf<double>(args[0].as.tensor), y = DataOf<double>(results[0].as.tensor)] {
            const double determinant = x[0] * x[3] - x[1] * x[2];
            if (determinant == 0 && !Has("accepts_bad_input")) {
              Fail(Has("wrong_error") ? KR_ERROR_RUNTIME : KR_ERROR_LINALG, "\"singular\"\n\xff");
            }
            const double adjugate[] = {x[3], -x[1], -x[2], x[0]};
            for (int i = 0; i < 4; ++i) y[i] = adjugate[i] / determinant;
          });
}

Tensor OnHost(const KrValue& x) { return Op("read_data")(x); }

void MaskedSelect(KrCall& call, const KrValue* args, KrValue* results) {
  if (DTypeOf(args[0].as.tensor) != KR_DTYPE_FLOAT32) Fail(KR_ERROR_DECLINED, "not float32");
  const Tensor chosen = Op("masked_select")(OnHost(args[0]), OnHost(args[1]));
  KrTensor* result = results[0].as.tensor;
  Check(api->result_allocate(result, chosen->dl.shape));
  if (chosen->numel == 0) return;
  Enqueue(call.stream, [chosen, to = Floats(results[0])] {
    std::copy_n(DataOf<float>(chosen.get()), chosen->numel, to);
    if (Has("late_result_overrun")) to[chosen->numel] = 0;
  });
}

void Qr(KrCall& call, const KrValue* args, KrValue* results) {
  const Tensor x = OnHost(args[0]);
  const KrValue on_host[] = {Borrow(x), args[1]};
  Results factors(2);
  Check(api->call(call.op, on_host, 2, factors.data()));
  for (int i = 0; i < 2; ++i) {
    const double sign = i == 1 && Has("wrong_factors") ? 1 : -1;
    results[i] = kr_tensor(Op("to")(Op("multiply")(factors[i], sign), call.device).Release());
  }
}

void Register(const Registrar& registrar) {
  KrDeviceDef def = Definition();
  if (!Has("no_compiler")) def.compile = Compile;
  registrar.Device(def);
  // An operator with no samples.
  registrar.Define("flawed::untested(Tensor x) -> Tensor");
  if (Has("no_kernels")) return;
  const auto add = [&](const char* op, KrKernel kernel, uint32_t flags = KR_KERNEL_CONTIGUOUS,
                       uint64_t dtypes = KR_DTYPE_BIT(KR_DTYPE_FLOAT32)) {
    registrar.DeviceKernel(op, "flawed", KR_ALL_ARGS, kernel, flags, dtypes);
  };
  add("add", kKernel<Add>);
  add("negative", kKernel<Negative>, KR_KERNEL_STRIDED_RESULTS);
  add("exp", kKernel<Exp>);
  add("sum", kKernel<Sum>);
  if (Has("wrong_at_one_depth")) add("matmul", kKernel<Matmul>);
  add("inv", kKernel<Inverse>, KR_KERNEL_CONTIGUOUS, KR_DTYPE_BIT(KR_DTYPE_FLOAT64));
  add("masked_select", kKernel<MaskedSelect>, 0,
      KR_DTYPE_BIT(KR_DTYPE_FLOAT32) | KR_DTYPE_BIT(KR_DTYPE_BOOL));
  add("qr", kKernel<Qr>, KR_KERNEL_MAKES_RESULTS);
}

}  // namespace
}  // namespace keyrail::flawed

KEYRAIL_PLUGIN("flawed", registrar) { keyrail::flawed::Register(registrar); }
