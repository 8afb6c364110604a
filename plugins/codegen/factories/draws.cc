// The kernels that draw random numbers.
#include <bit>

#include "libs/random/parameters.h"
#include "plugins/codegen/factories/factories.h"
#include "plugins/codegen/kernels/draws_interface.h"
#include "plugins/codegen/runtime/items.h"

namespace keyrail::codegen {
namespace {

constexpr int64_t kDrawCost = 4;
constexpr int64_t kRejectionCost = 64;

// For a kernel whose blocks each give 16 bytes of `drawn`.
void RunOverBlocks(const Queue& queue, Launch& launch, const KrValue& state, Type drawn,
                   const KrTensor* out) {
  const int64_t blocks = queue.dialect().is_serial() ? kSerialDrawBlocks : 1;
  const int64_t per_item = blocks * sizeof(random::PhiloxBlock) / ItemSize(drawn.dtype);
  launch.Buffer("state", state.as.tensor)
      .Buffer("out", out)
      .DType("dtype", out)
      .Number("length", out->numel)
      .Number("is_aligned", Place(out).alignment_bits % kPackBytes == 0);
  RunItems(queue, launch, CeilDiv(out->numel, per_item), per_item * kDrawCost);
}

int DigitsOfUniform(KrDType dtype) {
  if (dtype == KR_DTYPE_FLOAT16) return 11;
  if (dtype == KR_DTYPE_BFLOAT16) return 8;
  return dtype == KR_DTYPE_FLOAT32 ? random::kFloatDigits<float> : random::kFloatDigits<double>;
}

template <DrawLaw kLaw>
void Draw(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  const KrTensor* out = results[0].as.tensor;
  const Type type = kLaw == kIntegersLaw ? Type{KR_DTYPE_UINT64} : ComputeType(DTypeOf(out));
  KrValue first = args[2];
  KrValue second = args[3];
  if (kLaw == kUniformLaw) second = kr_float(second.as.f - first.as.f);
  if (kLaw == kIntegersLaw) {
    first = kr_uint(first.as.u);
    second = kr_uint(second.as.u - first.as.u + (args[5].as.i != 0 ? 1 : 0));
  }
  RunOverBlocks(queue,
                Launch(queue, "DrawBlocks", {type}, out->numel)
                    .Hint("law", kLaw)
                    .Element("first", first, type)
                    .Element("second", second, type)
                    .Hint("digits", DigitsOfUniform(DTypeOf(out))),
                args[0], type, out);
}

void Dropout(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  const KrTensor* out = results[0].as.tensor;
  const Type type = ComputeType(DTypeOf(out));
  const Type drawn = {KR_DTYPE_FLOAT32};
  const double p = args[2].as.f;
  RunOverBlocks(queue,
                Launch(queue, "DropElements", {type}, out->numel)
                    .Buffer("x", args[0].as.tensor)
                    .Element("chance", args[2], drawn)
                    .Element("scale", kr_float(p < 1 ? 1 / (1 - p) : 0), type),
                args[1], drawn, out);
}

Tensor CheckedParameters(const Queue& queue, const KrTensor* given,
                         const random::ParameterRange& range) {
  queue.Require(KR_DTYPE_FLOAT64);
  Tensor checked = queue.Scratch(KR_DTYPE_FLOAT64, given->numel);
  const auto describe = [range](int64_t bits) -> Failure {
    return {KR_ERROR_VALUE, range.Complaint(std::bit_cast<double>(bits))};
  };
  RunItems(queue,
           Launch(queue, "CheckDrawParameters", {}, /*work=*/0)
               .Buffer("given", given)
               .DType("dtype", given)
               .Element("most", kr_float(range.most), {KR_DTYPE_FLOAT64})
               .Buffer("checked", checked)
               .Check("fault", describe),
           given->numel);
  return checked;
}

template <DrawLaw kLaw, const random::ParameterRange& kFirstRange>
void DrawByRejection(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  const KrTensor* out = results[0].as.tensor;
  const Tensor first = CheckedParameters(queue, args[1].as.tensor, kFirstRange);
  Tensor second;
  if (kLaw == kBinomialLaw) {
    second = CheckedParameters(queue, args[2].as.tensor, random::kProbabilities);
  }
  RunItems(queue,
           Launch(queue, "DrawByRejection", {int64_t{kLaw}}, /*work=*/0)
               .Buffer("state", args[0].as.tensor)
               .Buffer("first", first)
               .Buffer("second", second)
               .Buffer("out", out)
               .DType("dtype", out),
           out->numel, kRejectionCost);
}

}  // namespace

void AddDraws(const Operators& operators) {
  const auto add = [&](const char* op, int num_args, KrKernel kernel) {
    operators.Add(op, num_args, kernel, KR_KERNEL_CONTIGUOUS);
  };
  add("random_uniform", 5, kKernel<Draw<kUniformLaw>>);
  add("random_normal", 5, kKernel<Draw<kNormalLaw>>);
  add("random_integers", 6, kKernel<Draw<kIntegersLaw>>);
  add("dropout", 3, kKernel<Dropout>);
  add("random_gamma", 2, kKernel<DrawByRejection<kGammaLaw, random::kConcentrations>>);
  add("random_poisson", 2, kKernel<DrawByRejection<kPoissonLaw, random::kRates>>);
  add("random_binomial", 3, kKernel<DrawByRejection<kBinomialLaw, random::kTrials>>);
}

}  // namespace keyrail::codegen
