// Variances and standard deviations, from sums that a kernel or a fused part provides.
#pragma once

#include <functional>

#include "plugins/cpu/reduce/reduce.h"

namespace keyrail::cpu {

// Leaves in the results the sums of the squared deviations, or the means of the other terms.
using AddUp = std::function<void(Reduction::Terms)>;

// `results` is one dense row of float32 or float64. Each has `count` terms, and their sum of
// squares is divided by `freedom`.
void FindSpread(const Matrix& results, int64_t count, double freedom, bool takes_root,
                const AddUp& add_up);

}  // namespace keyrail::cpu
