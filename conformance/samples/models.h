// Calls in the shapes of real models: MiniLM, GPT-2, SmolLM2 and ResNet-50. A kernel often has a
// path for some depth or row length that small samples never reach. One axis of each call is a
// model's, and the others are short, so that the calls stay quick.
#pragma once

#include <map>
#include <string>

#include "conformance/samples/families.h"

namespace keyrail::samples {

// By operator.
const std::map<std::string, Generator>& ModelGenerators();

}  // namespace keyrail::samples
