// The operators that make ranges and random numbers.
#pragma once

#include "plugins/codegen/runtime/operators.h"

namespace keyrail::codegen {

void AddRanges(const Operators& operators);
void AddDraws(const Operators& operators);

}  // namespace keyrail::codegen
