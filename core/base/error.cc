#include "core/base/error.h"

#include <cstdlib>
#include <cstring>

#include "core/base/object.h"

namespace keyrail::core {
namespace {

// Shared by every thread, so never written and never freed.
KrError no_memory_for_error = {KR_ERROR_MEMORY, 0, "out of host memory", nullptr, nullptr, nullptr};

}  // namespace

KrError* NewError(KrErrorCode code, const char* message, KrObject* payload) {
  if (message == nullptr) message = "";
  const size_t length = std::strlen(message) + 1;
  auto* error = static_cast<KrError*>(std::malloc(sizeof(KrError) + length));
  if (error == nullptr) return &no_memory_for_error;
  auto* text = static_cast<char*>(std::memcpy(error + 1, message, length));
  if (payload != nullptr) kr_retain(payload);
  *error = {code, 0, text, nullptr, nullptr, payload};
  return error;
}

void FreeError(KrError* error) {
  if (error == nullptr || error == &no_memory_for_error) return;
  Release(error->payload);
  std::free(error);
}

void BlameOp(KrError* error, const char* op) {
  if (error != &no_memory_for_error) error->op = op;
}

void BlamePlugin(KrError* error, const char* plugin) {
  if (error != &no_memory_for_error && error->plugin == nullptr) error->plugin = plugin;
}

}  // namespace keyrail::core
