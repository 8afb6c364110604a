// Keeps the values of a function that is being differentiated from leaving as plain numbers or as
// another library's array, where their gradient would be lost.
#pragma once

#include "plugins/autograd/node.h"

namespace keyrail::autograd {

// While the result lives, these histories, and all that lead to them, are being differentiated.
Object BeginDifferentiating(std::vector<Edge> inputs);
bool IsDifferentiated(KrTensor* x);
// For a call that reads or shares data. An answer of yes or no has no gradient to lose.
void RefuseLossyRead(const KrCall& call, const KrValue* args);

}  // namespace keyrail::autograd
