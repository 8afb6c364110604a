// Compares what two runs of a program have left. docs/reference/conformance.md gives the formula.
#pragma once

#include <string>

#include "conformance/graphs/program.h"

namespace keyrail::conformance {

// Copies on the host of the outputs, and then of each input's whole storage.
Tensors AnswersOf(const Tensors& outputs, const Tensors& inputs);

// Returns the first difference, or nothing. If the compiler `may_round`, it is one that rounding
// does not explain. `inputs` are on the host, as both runs found them.
std::string CompareAnswers(const Program& program, const Tensors& inputs, bool may_round,
                           const Tensors& expected, const Tensors& actual);

}  // namespace keyrail::conformance
