// A functionalized function computes each input's new value, and copies it to the input at the end.
// Once the old value has been read for the last time, the input can lend its memory to the new one.
// The copy then has nothing to do.
#pragma once

#include "plugins/graph/compile/draft.h"

namespace keyrail::graph {

void PlanLoans(Draft& draft);

}  // namespace keyrail::graph
