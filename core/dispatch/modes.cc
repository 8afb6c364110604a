#include "core/dispatch/modes.h"

#include <bit>

namespace keyrail::core {
namespace {

Object& StackOf(Context& context, const KrKey* key) {
  if (key->mask == 0) Fail(KR_ERROR_PLUGIN, "no loaded plugin provides the mode '", key->name, "'");
  return context.stacks[std::countr_zero(key->mask)];
}

}  // namespace

void PushMode(const KrKey* key, KrObject* instance) {
  Context& context = ThisThread().context;
  Object& top = StackOf(context, key);
  top = MakeObject<ModeFrame>(
      ModeFrame{Object::Share(instance), top, (context.excluded & key->mask) != 0});
  context.pushed |= key->mask;
  context.excluded &= ~key->mask;
}

void PopMode(const KrKey* key, KrObject* instance) {
  Context& context = ThisThread().context;
  Object& top = StackOf(context, key);
  if (!top || ModeFrame::Of(top).instance.get() != instance) {
    Fail(KR_ERROR_RUNTIME, "cannot leave this '", key->name,
         "' mode: it is not the one that this thread entered last");
  }
  const Object frame = std::move(top);
  top = ModeFrame::Of(frame).below;
  if (!top) context.pushed &= ~key->mask;
  if (ModeFrame::Of(frame).was_excluded) context.excluded |= key->mask;
}

KrObject* TopMode(const KrKey* key) {
  if (key->mask == 0 || current_thread == nullptr) return nullptr;
  const Object& top = StackOf(current_thread->context, key);
  return top ? ModeFrame::Of(top).instance.get() : nullptr;
}

Object CaptureContext() { return MakeObject<Context>(ThisThread().context); }

void RestoreContext(KrObject* context) {
  // Swapped, so that the old instances die with the new state in place.
  Context next = context != nullptr ? Unwrap<Context>(context) : Context();
  std::swap(ThisThread().context, next);
}

}  // namespace keyrail::core
