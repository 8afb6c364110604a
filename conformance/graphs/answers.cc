#include "conformance/graphs/answers.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <optional>

#include "conformance/bytes.h"
#include "keyrail/sdk/format.h"

namespace keyrail::conformance {
namespace {

using Reals = std::vector<double>;

constexpr int kShakenRuns = 6;
constexpr double kMovesAllowed = 4;

// In row-major order.
Reals RealsOf(const Tensor& x) {
  const Tensor dense = "contiguous"_op("astype"_op(x, kr_dtype(KR_DTYPE_FLOAT64)));
  const double* first = DataOf<double>(dense.get());
  return {first, first + dense->numel};
}

// The relative error of one step. Half types compute in float32, and so round only once.
double StepErrorOf(const Tensor& x) {
  const KrDType dtype = DTypeOf(x.get());
  if (dtype == KR_DTYPE_FLOAT16) return 0x1p-10;
  if (dtype == KR_DTYPE_BFLOAT16) return 0x1p-7;
  return 32 * (dtype == KR_DTYPE_FLOAT32 ? FLT_EPSILON : DBL_EPSILON);
}

// The root of the mean square of those that are finite.
double TypicalSize(const Reals& numbers) {
  double sum = 0;
  for (const double x : numbers) sum += std::isfinite(x) ? x * x : 0;
  return std::sqrt(sum / static_cast<double>(numbers.size()));
}

// A copy with one step's error in each element. A result's error may come from larger terms.
Tensor WithStepError(const Tensor& x, bool is_result, samples::Random& coins) {
  const Reals numbers = RealsOf(x);
  const double step = StepErrorOf(x);
  const double floor = is_result ? TypicalSize(numbers) : 0;
  const Tensor moved = NewTensor(x->device, MakeLayout(KR_DTYPE_FLOAT64, ShapeOf(x.get())));
  std::ranges::transform(numbers, DataOf<double>(moved.get()), [&](double number) {
    return number + (coins.Bits() % 2 == 0 ? step : -step) * (std::abs(number) + floor);
  });
  return "astype"_op(moved, kr_dtype(DTypeOf(x.get())));
}

// For each element of each answer, the furthest that errors in all the steps move it on the CPU.
std::vector<Reals> MeasureMoves(const Program& program, const Tensors& inputs) {
  samples::Random coins(0);
  const auto with_errors = [&](const Program::Call& call, const KrValue& args) {
    if (!call.rounds) return Perform(call, args);
    const KrTensor* written = HasTag(call.op, KR_OP_MUTATES) ? args.as.items[0].as.tensor : nullptr;
    const Value shaken = MapTensors(args, [&](KrTensor* x) -> Value {
      const Tensor operand = Tensor::Share(x);
      return x == written || !IsInexact(DTypeOf(x)) ? operand
                                                    : WithStepError(operand, false, coins);
    });
    const Tensor result = Perform(call, *shaken);
    return "copy_"_op(result, WithStepError(result, true, coins));
  };
  const auto run = [&](const auto& perform) {
    Tensors copies;
    for (const Tensor& input : inputs) copies.push_back(CopyOn(input->device, input));
    std::vector<Reals> answers;
    for (const Tensor& answer : AnswersOf(Replay(program, copies, perform), copies)) {
      answers.push_back(RealsOf(answer));
    }
    return answers;
  };
  const std::vector<Reals> still = run(&Perform);
  std::vector<Reals> moves;
  moves.reserve(still.size());
  for (const Reals& answer : still) moves.emplace_back(answer.size());
  for (int round = 0; round < kShakenRuns; ++round) {
    const std::vector<Reals> moved = run(with_errors);
    for (size_t k = 0; k < still.size(); ++k) {
      for (size_t i = 0; i < still[k].size(); ++i) {
        const double move = std::abs(moved[k][i] - still[k][i]);
        if (std::isfinite(move)) moves[k][i] = std::max(moves[k][i], move);
      }
    }
  }
  return moves;
}

bool AreSameBytes(const Tensor& a, const Tensor& b) {
  return a->dl.byte_offset == b->dl.byte_offset &&
         Known(Equal(StridesOf(a.get()), StridesOf(b.get()))) &&
         a->storage->nbytes == b->storage->nbytes &&
         std::memcmp(a->storage->data, b->storage->data, a->storage->nbytes) == 0;
}

std::string IndexText(const Tensor& x, int64_t position) {
  SizeVector index(ShapeOf(x.get()));
  int64_t stride = x->numel;
  for (int axis = 0; axis < index.size(); ++axis) {
    stride /= x->dl.shape[axis];
    index[axis] = position / stride % x->dl.shape[axis];
  }
  return ToString(index);
}

}  // namespace

Tensors AnswersOf(const Tensors& outputs, const Tensors& inputs) {
  Tensors answers;
  for (const Tensor& output : outputs) answers.push_back(CopyOn(api->device_host(), output));
  for (const Tensor& x : inputs) answers.push_back(CopyOn(api->device_host(), WholeStorageOf(x)));
  return answers;
}

std::string CompareAnswers(const Program& program, const Tensors& inputs, bool may_round,
                           const Tensors& expected, const Tensors& actual) {
  std::vector<Reals> moves;  // Measured only when the last step's error does not explain a gap.
  for (size_t k = 0; k < expected.size(); ++k) {
    if (AreSameBytes(expected[k], actual[k])) continue;
    const Reals want = RealsOf(expected[k]);
    const Reals got = RealsOf(actual[k]);
    const bool is_inexact = may_round && IsInexact(DTypeOf(expected[k].get()));
    const double typical = TypicalSize(want);
    std::optional<double> typical_move;
    std::vector<int64_t> wrong;
    for (int64_t i = 0; i < std::ssize(want); ++i) {
      if (want[i] == got[i] || (std::isnan(want[i]) && std::isnan(got[i]))) continue;
      double excess = std::abs(want[i] - got[i]);
      if (is_inexact && std::isfinite(excess)) {
        excess -= StepErrorOf(expected[k]) * (std::abs(want[i]) + typical);
        if (excess <= 0) continue;
        if (moves.empty()) moves = MeasureMoves(program, inputs);
        if (!typical_move) typical_move = TypicalSize(moves[k]);
        if (excess <= kMovesAllowed * (moves[k][i] + *typical_move)) continue;
      }
      wrong.push_back(i);
    }
    if (wrong.empty()) continue;
    const size_t outputs = program.outputs.size();
    return Concat(k < outputs ? Concat("output ", k) : "the storage of an input", " has ",
                  FormatFloat(got[wrong[0]]), " at ", IndexText(expected[k], wrong[0]),
                  ", where the nodes run one by one give ", FormatFloat(want[wrong[0]]), "; ",
                  wrong.size(), " of ", want.size(), " elements differ");
  }
  return "";
}

}  // namespace keyrail::conformance
