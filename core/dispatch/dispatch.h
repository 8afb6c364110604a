// The dispatcher: the ways into an operator.
#pragma once

#include "keyrail/keyrail.h"

namespace keyrail::core {

KrError* Call(const KrOp* op, const KrValue* args, int32_t num_args, KrValue* results);
KrError* CallYielding(const KrOp* op, const KrValue* args, int32_t num_args, KrValue* results,
                      void (*yield)(void*), void* context);
KrError* Infer(const KrOp* op, const KrValue* args, const KrSym* symbols, KrValue* results);
KrError* Decompose(const KrOp* op, const KrValue* args, KrValue* results);

}  // namespace keyrail::core
