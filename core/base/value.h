// Ownership of values.
#pragma once

#include "keyrail/keyrail.h"

namespace keyrail::core {

KrValue CopyValue(const KrValue& value);
void DropValue(KrValue* value);
KrValue NewList(uint32_t count);
// Reports each strong reference that an owned value holds.
void VisitValue(const KrValue& value, KrVisitor visitor, void* context);

}  // namespace keyrail::core
