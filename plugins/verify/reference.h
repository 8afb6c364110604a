// One run of a program on the CPU.
#pragma once

#include "plugins/verify/program.h"
#include "plugins/verify/rounding.h"

namespace keyrail::verify {

// What a run leaves behind, on the host: its outputs, and then its inputs.
struct Answer {
  Tensors tensors;
  std::vector<Leeway> leeways;  // Each is that of the last step that wrote the tensor.
};

struct Variation {
  uint64_t seed = 0;       // Unless it is 0, each step is off by as much as rounding allows.
  double unspecified = 0;  // What the results of operators such as `empty` hold.
};

// It leaves `inputs` as they are.
Answer RunOnCpu(const Program& program, const Tensors& inputs, Variation variation = {});

// Whether a seed would make any difference that the leeways do not cover.
bool ShakingMatters(const Program& program);

// For a kernel whose results are not unique: what the operator's `invariants` makes of these.
Answer InvariantsOf(const Program& program, const Tensors& inputs, std::span<const Tensor> outputs);

}  // namespace keyrail::verify
