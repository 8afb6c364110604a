// The histories of fakes, which begin as copies of their originals'.
#pragma once

#include <optional>

#include "plugins/autograd/engine.h"

namespace keyrail::autograd {

// In fake mode, a tensor's twin. No key sees a service, so each has to leave real tensors alone.
Tensor Subject(const KrValue& x);

// Gives a fake whichever of its original's history and `grad` has changed since the last call.
void CopyFlags(KrTensor* to, KrTensor* original, std::optional<KrObject*> mode);

// A graph takes its sources to be independent, and cannot reach what they were computed from. So in
// a trace this fails if the pass would have to know that.
void CheckTraceable(const Pass& pass);

}  // namespace keyrail::autograd
