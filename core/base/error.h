#pragma once

#include "keyrail/keyrail.h"

namespace keyrail::core {

KrError* NewError(KrErrorCode code, const char* message, KrObject* payload);
void FreeError(KrError* error);

// Both names are immortal. An outer operator replaces an inner one; the first plugin stays.
void BlameOp(KrError* error, const char* op);
void BlamePlugin(KrError* error, const char* plugin);

}  // namespace keyrail::core
