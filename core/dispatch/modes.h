// Each thread's stacks of mode instances.
#pragma once

#include "core/dispatch/keys.h"
#include "core/dispatch/thread_state.h"

namespace keyrail::core {

// Stacks are immutable lists, so that a captured context can share them.
struct ModeFrame {
  static constexpr char kTypeName[] = "mode frame";

  Object instance;
  Object below;
  bool was_excluded;

  static const ModeFrame& Of(const Object& frame) {
    return *static_cast<const ModeFrame*>(kr_payload(frame.get()));
  }
};

void PushMode(const KrKey* key, KrObject* instance);
void PopMode(const KrKey* key, KrObject* instance);
KrObject* TopMode(const KrKey* key);
Object CaptureContext();
void RestoreContext(KrObject* context);

// The thread's state while a key's handler runs.
class HandlerScope {
 public:
  HandlerScope(Context& context, const KeyOrder& order, int bit)
      : context_(context),
        bit_(bit),
        pushed_(context.pushed),
        excluded_(context.excluded),
        frame_(std::move(context.stacks[bit])) {
    const uint64_t mask = uint64_t{1} << bit;
    context.excluded |= order.outer[bit];
    if (frame_) context.stacks[bit] = ModeFrame::Of(frame_).below;
    if (!context.stacks[bit]) {
      context.pushed &= ~mask;
      context.excluded |= mask & ~order.reentrant;
    } else if (ModeFrame::Of(frame_).was_excluded) {
      // The instances below were switched off before this one was pushed.
      context.excluded |= mask;
    }
  }
  HandlerScope(const HandlerScope&) = delete;
  HandlerScope& operator=(const HandlerScope&) = delete;
  ~HandlerScope() {
    const uint64_t mask = uint64_t{1} << bit_;
    context_.stacks[bit_] = std::move(frame_);
    context_.pushed = (context_.pushed & ~mask) | (pushed_ & mask);
    context_.excluded = excluded_;
  }

  KrObject* instance() const { return frame_ ? ModeFrame::Of(frame_).instance.get() : nullptr; }

 private:
  Context& context_;
  const int bit_;
  const uint64_t pushed_;
  const uint64_t excluded_;
  Object frame_;
};

}  // namespace keyrail::core
