// The error that the operator `check_all` raises, worded alike by every device's kernel.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "keyrail/sdk/element.h"
#include "keyrail/sdk/error.h"
#include "keyrail/sdk/format.h"

namespace keyrail::failed_check {

// For the argument `error`.
inline KrErrorCode CodeOf(const KrValue& name) {
  constexpr std::pair<std::string_view, KrErrorCode> kCodes[] = {
      {"value", KR_ERROR_VALUE},       {"index", KR_ERROR_INDEX},
      {"overflow", KR_ERROR_OVERFLOW}, {"zero_division", KR_ERROR_ZERO_DIVISION},
      {"linalg", KR_ERROR_LINALG},     {"guard", KR_ERROR_GUARD},
  };
  for (const auto& [known, code] : kCodes) {
    if (known == StringOf(name)) return code;
  }
  Fail(KR_ERROR_VALUE, "error must be 'value', 'index', 'overflow', 'zero_division', 'linalg' or ",
       "'guard', not ", FormatValue(name));
}

// The message, with an element in place of its first "{}". `dtype` is none if there is no element.
inline std::string Describe(std::string_view message, KrDType dtype, const void* element) {
  const size_t place = message.find("{}");
  if (dtype == KR_DTYPE_NONE || place == std::string_view::npos) return std::string(message);
  return Concat(message.substr(0, place), FormatValue(*LoadElement(dtype, element)),
                message.substr(place + 2));
}

}  // namespace keyrail::failed_check
