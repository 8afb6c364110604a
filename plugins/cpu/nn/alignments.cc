// The kernels of ctc_loss and its gradient, which sum over all alignments of a target to an input.
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "plugins/cpu/nn/labels.h"

namespace keyrail::cpu {
namespace {

constexpr double kNever = -std::numeric_limits<double>::infinity();

double LogOfSum(double a, double b, double c) {
  const double largest = std::max({a, b, c});
  if (std::isinf(largest)) return std::isnan(a + b + c) ? NAN : largest;
  return largest + std::log(std::exp(a - largest) + std::exp(b - largest) + std::exp(c - largest));
}

// The classes of one step of one sample.
Matrix ClassesAt(const KrTensor* x, int64_t step, int64_t sample) {
  return RepeatedRow(x, 1).Shifted(step * ByteStride(x, 0) + sample * ByteStride(x, 1));
}

// An alignment walks through the states: the target's labels, with a blank around each.
struct Sequence {
  int64_t steps;
  std::vector<int64_t> states;
};

// Checks the arguments (log_probs, targets, input_lengths, target_lengths, blank).
std::vector<Sequence> SequencesOf(const KrValue* args) {
  const int64_t* shape = args[0].as.tensor->dl.shape;
  KrTensor* given = args[1].as.tensor;
  const Labels targets(given);
  const Labels input_lengths(args[2].as.tensor);
  const Labels target_lengths(args[3].as.tensor);
  const bool is_padded = RankOf(given) == 2;
  const int64_t room = given->dl.shape[RankOf(given) - 1];
  input_lengths.CheckBelow(shape[0] + 1, "input length");
  target_lengths.CheckBelow(room + 1, "target length");
  std::vector<Sequence> sequences;
  int64_t start = 0;
  for (int64_t i = 0; i < shape[1]; ++i) {
    const int64_t length = target_lengths[i];
    if (start + length > targets.size()) {
      Fail(KR_ERROR_INDEX, "the target lengths add up to more than the ", room, " targets");
    }
    std::vector<int64_t> states(2 * length + 1, args[4].as.i);
    for (int64_t k = 0; k < length; ++k) {
      const int64_t label = targets[start + k];
      if (label < 0 || label >= shape[2]) {
        Fail(KR_ERROR_INDEX, "label ", label, " is outside the range [0, ", shape[2], ")");
      }
      states[2 * k + 1] = label;
    }
    sequences.push_back({input_lengths[i], std::move(states)});
    start += is_padded ? room : length;
  }
  return sequences;
}

// For each state, the log-probability of all the walks so far that end in it.
class Walks {
 public:
  explicit Walks(std::span<const int64_t> states) : states_(states), logs_(states.size(), kNever) {
    logs_[0] = 0;
  }

  // A walk stays, moves on, or skips a blank between two labels that differ.
  void Move() {
    for (int64_t s = std::ssize(logs_) - 1; s > 0; --s) {
      const bool skips = s > 1 && states_[s] != states_[s - 2];
      logs_[s] = LogOfSum(logs_[s], logs_[s - 1], skips ? logs_[s - 2] : kNever);
    }
  }
  void Emit(const double* log_probs) {
    for (size_t s = 0; s < logs_.size(); ++s) logs_[s] += log_probs[states_[s]];
  }
  // Of those that have passed every label.
  double Finished() const {
    return LogOfSum(logs_.back(), logs_.size() > 1 ? logs_[logs_.size() - 2] : kNever, kNever);
  }
  const std::vector<double>& logs() const { return logs_; }

 private:
  std::span<const int64_t> states_;
  std::vector<double> logs_;
};

const double* LogProbsAt(const KrTensor* x, int64_t step, int64_t sample, Scratch& scratch) {
  return StageInput(ClassesAt(x, step, sample), KR_DTYPE_FLOAT64, scratch).At<double>(0);
}

// Gives the log-likelihood of the target. `history`, if given, gets the walks after each step.
double WalkForward(const KrTensor* x, int64_t sample, const Sequence& sequence,
                   std::vector<double>* history) {
  Scratch scratch;
  Walks walks(sequence.states);
  for (int64_t step = 0; step < sequence.steps; ++step) {
    walks.Move();
    walks.Emit(LogProbsAt(x, step, sample, scratch));
    if (history != nullptr)
      history->insert(history->end(), walks.logs().begin(), walks.logs().end());
  }
  return walks.Finished();
}

template <typename Body>
void ForEachSequence(const KrValue* args, const Body& body) {
  const std::vector<Sequence> sequences = SequencesOf(args);
  if (sequences.empty()) return;
  const int64_t* shape = args[0].as.tensor->dl.shape;
  const int64_t cost = 1 + shape[0] * (shape[2] + 64 * std::ssize(sequences[0].states));
  ParallelFor(std::ssize(sequences), cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i, sequences[i]);
  });
}

void CtcLoss(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  ForEachSequence(args, [&](int64_t sample, const Sequence& sequence) {
    double loss = -WalkForward(args[0].as.tensor, sample, sequence, nullptr);
    CopyMatrix(RepeatedRow(results[0].as.tensor, 1).Cols(sample, 1),
               Matrix::Dense(&loss, KR_DTYPE_FLOAT64, 1, 1));
  });
}

// The walks from the end are those of the reversed target through the reversed input.
void CtcLossGradient(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  ForEachSequence(args, [&](int64_t sample, const Sequence& sequence) {
    const int64_t count = std::ssize(sequence.states);
    std::vector<double> history;
    history.reserve(sequence.steps * count);
    const double likelihood = WalkForward(x, sample, sequence, &history);
    const std::vector<int64_t> reversed(sequence.states.rbegin(), sequence.states.rend());
    Walks rest(reversed);
    Scratch scratch;
    std::vector<double> slopes(x->dl.shape[2]);
    for (int64_t step = x->dl.shape[0] - 1; step >= 0; --step) {
      const bool is_read = step < sequence.steps;
      std::ranges::fill(slopes, is_read && !std::isfinite(likelihood) ? NAN : 0.0);
      if (is_read) {
        rest.Move();
        for (int64_t s = 0; s < count; ++s) {
          slopes[sequence.states[s]] -=
              std::exp(history[step * count + s] + rest.logs()[count - 1 - s] - likelihood);
        }
        rest.Emit(LogProbsAt(x, step, sample, scratch));
      }
      CopyMatrix(ClassesAt(results[0].as.tensor, step, sample),
                 Matrix::Dense(slopes.data(), KR_DTYPE_FLOAT64, 1, std::ssize(slopes)));
    }
  });
}

}  // namespace

void RegisterAlignments(const Registrar& registrar) {
  registrar.DeviceKernel("ctc_loss", kDevice, 5, kKernel<CtcLoss>, KR_KERNEL_RAW_OPERANDS);
  registrar.DeviceKernel("ctc_loss_gradient", kDevice, 5, kKernel<CtcLossGradient>,
                         KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::cpu
