// The eager kernel of `batch_norm`, which is a map.
#include "absl/base/no_destructor.h"
#include "plugins/codegen/expressions/map_nodes.h"
#include "plugins/codegen/pointwise/map.h"
#include "plugins/codegen/reduce/reduce.h"

namespace keyrail::codegen {
namespace {

constexpr int kBatchNormInputs = 5;

// `settings` has the dtypes of the result and of the inputs.
std::string PrintBatchNorm(Type type) {
  Expressions terms;
  std::array<int, 6> operands = {};
  for (int k = 0; k < kBatchNormInputs; ++k) {
    std::string text = Concat("Decode<@>(in[", k, "], settings[", k + 1, "])");
    if (k >= 3) {
      text = Concat("settings[", k + 1, "] != kNoDType ? ", text, " : ",
                    k == 3 ? kNoWeightText : kNoBiasText);
    }
    operands[k] = terms.Given(type, std::move(text));
  }
  operands[kBatchNormInputs] = terms.NumberAt(0, type.dtype);
  const int result = BatchNormOf(terms, operands);
  return Concat(kComputeHeading, terms.Statements(), "  out[0] = Encode<T>(",
                Expressions::NameOf(result), ", settings[0]);\n}\n");
}

void BatchNormKernel(KrCall& call, const KrValue* args, KrValue* results) {
  static const absl::NoDestructor<std::string> of_floats(PrintBatchNorm({KR_DTYPE_FLOAT32}));
  static const absl::NoDestructor<std::string> of_doubles(PrintBatchNorm({KR_DTYPE_FLOAT64}));
  const Queue queue(call);
  const KrTensor* operands[1 + kBatchNormInputs] = {results[0].as.tensor};
  for (int k = 0; k < kBatchNormInputs; ++k) operands[k + 1] = TensorOf(args[k]);
  Map<1 + kBatchNormInputs> map;
  int64_t settings[1 + kBatchNormInputs] = {};
  for (int k = 0; k <= kBatchNormInputs; ++k) {
    map.AddOperand(operands[k], operands[k] != nullptr ? operands[k]->itemsize : 0);
    if (operands[k] == nullptr) continue;
    queue.Require(DTypeOf(operands[k]));
    settings[k] = DTypeOf(operands[k]);
  }
  const KrTensor* out = operands[0];
  for (int i = 0; i < RankOf(out); ++i) {
    strided::Axis<1 + kBatchNormInputs> axis = {
        out->dl.shape[i], {strided::ByteStride(out, i), strided::ByteStride(operands[1], i)}};
    for (int k = 2; i == 1 && k <= kBatchNormInputs; ++k) {
      if (operands[k] != nullptr) axis.strides[k] = strided::ByteStride(operands[k], 0);
    }
    map.AddAxis(axis);
  }
  const Type type = ComputeType(DTypeOf(out));
  int64_t eps = 0;
  StoreElement(args[kBatchNormInputs], type.dtype, &eps);
  map.Run(queue, /*results=*/1,
          {.type = type,
           .settings = settings,
           .numbers = {&eps, 1},
           .definitions = type.dtype == KR_DTYPE_FLOAT64 ? *of_doubles : *of_floats},
          out->numel);
}

}  // namespace

void AddBatchNorm(const Operators& operators) {
  operators.Add("batch_norm", 6, kKernel<BatchNormKernel>,
                KR_KERNEL_RAW_OPERANDS | KR_KERNEL_STRIDED_RESULTS);
}

}  // namespace keyrail::codegen
