// libFuzzer's way into one of the targets of fuzzing.h, which FUZZ_TARGET names.
#include "keyrail/sdk/error.h"
#include "tests/hardening/fuzzing.h"

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  keyrail::api = keyrail_get_api(KR_ABI_VERSION);
  keyrail::Check(keyrail::api->plugin_load_default());
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  keyrail::test::FUZZ_TARGET({reinterpret_cast<const char*>(data), size});
  return 0;
}
