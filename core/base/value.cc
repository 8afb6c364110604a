#include "core/base/value.h"

#include <algorithm>
#include <utility>

#include "core/base/object.h"
#include "keyrail/sdk/value.h"

namespace keyrail::core {
namespace {

KrObject* HeldObject(const KrValue& value) {
  if (value.tag >= KR_TENSOR && value.tag <= KR_OBJECT) return value.as.object;
  return IsSymbolic(value) ? value.as.sym->owner : nullptr;
}

[[gnu::noinline]] void DropOther(KrValue old) {
  if (KrObject* held = HeldObject(old)) {
    Release(held);
  } else if (HasItems(old)) {
    for (KrValue item : ItemsOf(old)) DropValue(&item);
    delete[] old.as.items;
  } else if (old.tag == KR_STRING) {
    delete[] old.as.chars;
  } else if (old.tag == KR_COMPLEX) {
    delete[] old.as.parts;
  }
}

}  // namespace

KrValue NewList(uint32_t count) { return kr_list(new KrValue[count](), count); }

KrValue CopyValue(const KrValue& value) {
  if (KrObject* held = HeldObject(value)) {
    kr_retain(held);
    return value;
  }
  if (HasItems(value)) {
    Value list = Value::Adopt(NewList(value.count));
    std::ranges::transform(ItemsOf(value), const_cast<KrValue*>(list->as.items), CopyValue);
    KrValue copy = list.Release();
    copy.tag = value.tag;
    return copy;
  }
  if (value.tag == KR_STRING) {
    auto* chars = new char[size_t{value.count} + 1];
    *std::copy_n(value.as.chars, value.count, chars) = '\0';
    return kr_string(chars, value.count);
  }
  if (value.tag == KR_COMPLEX)
    return kr_complex(new double[2]{value.as.parts[0], value.as.parts[1]});
  return value;
}

void DropValue(KrValue* value) {
  const KrValue old = std::exchange(*value, kr_none());
  old.tag == KR_TENSOR ? Release(old.as.object) : DropOther(old);
}

void VisitValue(const KrValue& value, KrVisitor visitor, void* context) {
  if (KrObject* held = HeldObject(value)) visitor(held, context);
  for (const KrValue& item : ItemsOf(value)) VisitValue(item, visitor, context);
}

}  // namespace keyrail::core
