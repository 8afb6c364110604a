#pragma once

#include "keyrail/sdk/call.h"

namespace keyrail::autograd {

// The key's handler: makes the call, and gives its results and what it wrote a history.
void Record(KrCall& call, const KrValue* args, KrValue* results);

// The handler of the key that a storage with a history brings even under `no_grad`. A view that is
// taken then would otherwise look like one from before the history, and follow it.
void CutOffViews(KrCall& call, const KrValue* args, KrValue* results);

// Records work that was done unseen, so that a gradient which reaches it is an error.
void RecordOpaque(std::span<const Tensor> results, std::span<const Tensor> written,
                  std::span<const Tensor> inputs, std::string_view reason);

}  // namespace keyrail::autograd
