// Names and messages from plugins and programs may hold any bytes. These keep them mere text.
#pragma once

#include <string>
#include <string_view>

namespace keyrail {

// With its quotes. A byte that is not part of valid UTF-8 becomes U+FFFD.
std::string JsonString(std::string_view text);

// Valid UTF-8 for one line of a terminal. Control characters and invalid bytes become `\xNN`.
std::string Printable(std::string_view text);

}  // namespace keyrail
