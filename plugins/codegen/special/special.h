// The pointwise operators that are no rows of the table.
#pragma once

#include "plugins/codegen/runtime/operators.h"

namespace keyrail::codegen {

void AddSpecial(const Operators& operators);

}  // namespace keyrail::codegen
