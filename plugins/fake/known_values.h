// The values of small literals, and of what is computed from them alone.
//
// A fake storage whose bytes are known has a shadow: a real storage on the host, on which operators
// really run. Views share the storage, so a write through any alias updates or drops the shadow.
#pragma once

#include "keyrail/sdk/call.h"

namespace keyrail::fake {

// A result with more elements than this gets no shadow.
inline constexpr int64_t kMaxKnownElements = 256;

// After a call that is not a view has been inferred: computes what it made and what it wrote,
// and gives its results the sizes that the rule left unknown.
// Returns false, having done nothing, if an operand is not known or a result is large.
bool ComputeKnownValues(const KrCall& call, const KrValue* args, const KrValue* results);

void ForgetKnownValues(KrStorage* storage);

// Runs a call that hands data to the host. Returns false if an operand is not known.
bool ReadKnownValues(const KrCall& call, const KrValue* args, KrValue* results);

// Whether the call spells out values. Given a tensor with no data, `literal` is an ordinary copy.
bool IsLiteral(const KrOp* op, const KrValue* args);

}  // namespace keyrail::fake
