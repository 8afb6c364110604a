// Errors: exceptions inside a library, KrError* at its boundary.
#pragma once

#include <exception>
#include <new>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "keyrail/keyrail.h"

namespace keyrail {

// This library's pointer to the host. KEYRAIL_PLUGIN sets it; a program sets it from
// keyrail_get_api.
__attribute__((visibility("hidden"))) inline const KrApi* api = nullptr;

// Owns a KrError while it is in flight.
class Error : public std::exception {
 public:
  explicit Error(KrError* owned) noexcept : error_(owned) {}
  Error(Error&& other) noexcept : error_(other.Release()) {}
  ~Error() override { api->error_free(error_); }

  KrErrorCode code() const noexcept { return error_->code; }
  const char* what() const noexcept override { return error_->message; }
  std::string Text() const {
    return error_->op != nullptr ? std::string(error_->op) + ": " + what() : what();
  }
  KrError* Release() noexcept { return std::exchange(error_, nullptr); }

 private:
  KrError* error_;
};

[[noreturn, gnu::cold, gnu::noinline]] inline void Throw(KrError* owned) { throw Error(owned); }

inline void Check(KrError* error) {
  if (error != nullptr) [[unlikely]] {
    Throw(error);
  }
}

// Joins strings, numbers and anything that has a `ToString(x)` in its namespace.
template <typename... Parts>
std::string Concat(const Parts&... parts) {
  std::string text;
  [[maybe_unused]] const auto append = [&text]<typename Part>(const Part& part) {
    if constexpr (std::is_convertible_v<const Part&, std::string_view>) {
      text += std::string_view(part);
    } else if constexpr (std::is_integral_v<Part>) {
      text += std::to_string(part);
    } else {
      text += ToString(part);
    }
  };
  (append(parts), ...);
  return text;
}

// The message should quote the bad values. The host adds the operator's name.
template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(KrErrorCode code, const Parts&... parts) {
  Throw(api->error_new(code, Concat(parts...).c_str(), nullptr));
}

// Call only inside a catch block.
[[gnu::cold, gnu::noinline]] inline KrError* CurrentError() noexcept {
  try {
    throw;
  } catch (Error& error) {
    return error.Release();
  } catch (const std::bad_alloc&) {
    return api->error_new(KR_ERROR_MEMORY, "out of host memory", nullptr);
  } catch (const std::exception& error) {
    return api->error_new(KR_ERROR_RUNTIME, error.what(), nullptr);
  }
}

// Runs `body` at a C boundary. It lets the unwinding of a thread that is being ended pass.
template <typename Body>
[[gnu::always_inline]] inline KrError* Protect(Body&& body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception&) {
    return CurrentError();
  }
}

}  // namespace keyrail
