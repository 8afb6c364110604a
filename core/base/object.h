// Reference counting.
#pragma once

#include "keyrail/keyrail.h"

namespace keyrail::core {

// The strong references together hold one weak reference.
constexpr KrObject ObjectHead(const KrObjectType* type) { return {1, 1, type}; }

const KrObjectType* NewObjectType(const KrObjectType* def);
KrObject* NewObject(const KrObjectType* type, uint64_t payload_bytes);
void Release(KrObject* object);
void WeakRetain(KrObject* object);
void WeakRelease(KrObject* object);
int32_t WeakLock(KrObject* object);

}  // namespace keyrail::core
