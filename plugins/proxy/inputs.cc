// The start of a trace: its inputs, their names and their variables.
#include "absl/strings/ascii.h"
#include "keyrail/sdk/format.h"
#include "libs/contracts/autograd.h"
#include "libs/contracts/fake.h"
#include "plugins/proxy/trace.h"

namespace keyrail::proxy {

// A symbol that the example has too belongs to an outer trace.
void Trace::DeclareSizes(const KrTensor* example, const KrTensor* stand_in) {
  if (RankOf(example) != RankOf(stand_in)) {
    Fail(KR_ERROR_VALUE, FormatValue(Borrow(stand_in)), " cannot stand for ",
         FormatValue(Borrow(example)));
  }
  const auto declare = [&](Size was, Size is) {
    if (was.raw() == is.raw() || !symbols_.IsNewVariable(is.AsValue())) return;
    symbols_.Declare(is.AsValue(), Concat("s", num_sizes_++));
  };
  for (int i = 0; i < RankOf(example); ++i) declare(ShapeOf(example)[i], ShapeOf(stand_in)[i]);
  for (int i = 0; i < RankOf(example); ++i) declare(StridesOf(example)[i], StridesOf(stand_in)[i]);
  declare(example->layout.offset, stand_in->layout.offset);
  declare(example->storage->nbytes, stand_in->storage->nbytes);
}

std::string Trace::UniqueName(std::string_view label) {
  std::string name;
  for (const char c : label) {
    if (absl::ascii_isalnum(c) || c == '_' || !absl::ascii_isascii(c)) {
      name += c;
    } else if (!name.ends_with('_')) {
      name += '_';
    }
  }
  if (name.ends_with('_') && !label.ends_with('_')) name.pop_back();
  // Constants are c0, c1, ..., sizes s0, unknowns u0, and results v0.
  const bool reserved = name.size() > 1 && name.find_first_of("csuv") == 0 &&
                        name.find_first_not_of("0123456789_", 1) == std::string::npos &&
                        name[1] != '_';
  if (reserved || name.empty() || absl::ascii_isdigit(name[0])) name = "in_" + name;
  while (!names_.insert(name).second) name += '_';
  return name;
}

void Trace::AddInput(KrTensor* tensor, KrTensor* stand_in, std::string_view label, bool is_weight) {
  const bool had_history = contracts::IsRecorded(stand_in);
  const std::lock_guard lock(mutex_);
  Graph& g = graph();
  if (std::ssize(g.values) != g.num_inputs) Fail(KR_ERROR_RUNTIME, "inputs have to come first");
  const ValueId earlier = AttachedValue(stand_in, self());
  const Tensor seen =
      fake_mode_ ? contracts::kTwin(fake_mode_.get(), stand_in) : Tensor::Share(stand_in);
  DeclareSizes(tensor, seen.get());
  Source& input = AddSource(Source::Kind::kInput, tensor, seen.get());
  origins_.back().had_history = had_history;
  ++g.num_inputs;
  g.inputs.push_back(Reference(input.value));
  input.name = UniqueName(label);
  input.label = label;
  input.is_declared_weight = is_weight;
  if (earlier != kNobody) {
    input.same_as = g.values[earlier].source;
    return;
  }
  SetAttachment(seen.get(), self(), kr_int(input.value));
  SetAttachment(stand_in, self(), kr_int(input.value));
  // Another tensor on a real input's storage was captured. One on a stand-in's has an original.
  if (stand_in != tensor) SetAttachment(stand_in->storage, self(), kr_int(input.value));
}

void Trace::AddInteger(const KrValue& variable, std::string_view label) {
  const std::lock_guard lock(mutex_);
  Graph& g = graph();
  if (!symbols_.IsNewVariable(variable)) {
    Fail(KR_ERROR_VALUE, label, " has to be a new variable, not ", FormatValue(variable));
  }
  symbols_.Declare(variable, UniqueName(label));
  g.inputs.push_back(symbols_.TermOf(variable));
}

void Trace::Tie(KrTensor* input) {
  const std::lock_guard lock(mutex_);
  const int32_t index = graph().values[Resolve(input)].source;
  Source& captured = AddSource(Source::Kind::kCaptured, input, input);
  captured.label = "the tensor that the function can also reach without its arguments";
  captured.same_as = index;
}

}  // namespace keyrail::proxy
