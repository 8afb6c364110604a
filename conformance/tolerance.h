// How far a device's numbers may be from the CPU's. docs/conformance.md gives the reasons.
#pragma once

#include <string>

#include "conformance/trial.h"
#include "libs/tolerance/tolerance.h"

namespace keyrail::conformance {

// Compares the values that two outcomes of a trial hold, whose types and shapes agree. Returns the
// first difference that rounding does not explain, or nothing.
std::string CompareValues(const Trial& trial, const Tolerance& tolerance, bool decomposed,
                          const Outcome& expected, const Outcome& actual);

}  // namespace keyrail::conformance
