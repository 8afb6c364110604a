// Calls from the adapter to its Python half.
#include <ATen/ThreadLocalState.h>

#include <future>

#include "adapter.h"

namespace keyrail::pytorch {
namespace {

thread_local KrError* pending_error = nullptr;

const at::ThreadLocalState& StateOfNewThread() {
  static const auto* const state =
      std::async(std::launch::async, [] { return new at::ThreadLocalState(); }).get();
  return *state;
}

}  // namespace

void CallPython(const char* name, Stack& stack) {
  const at::ThreadLocalStateGuard plain(StateOfNewThread());
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
}

void Raise(Error& error) {
  api->error_free(std::exchange(pending_error, error.Release()));
  Stack none;
  CallPython("keyrail_adapter::raise_pending", none);
  TORCH_INTERNAL_ASSERT(false, "Python raised nothing");
}

void RethrowPending(KrCall& /*call*/, const KrValue* /*args*/, KrValue* /*results*/) {
  Check(std::exchange(pending_error, nullptr));
}

}  // namespace keyrail::pytorch
