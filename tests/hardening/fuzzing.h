// The fuzz targets of the core. Each returns whether the runtime accepted what the bytes describe,
// and throws if it broke a promise. tools/fuzz links them with libFuzzer.
#pragma once

#include <string_view>

namespace keyrail::test {

bool TrySchema(std::string_view bytes);
bool TryDLPackImport(std::string_view bytes);

}  // namespace keyrail::test
