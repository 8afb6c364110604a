#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>

namespace keyrail::core {

// Keeps `owner` reachable until the process ends, for what the ABI calls immortal.
void KeepForever(std::shared_ptr<const void> owner);

template <typename T, typename... Args>
T* NewImmortal(Args&&... args) {
  auto owner = std::make_shared<T>(std::forward<Args>(args)...);
  KeepForever(owner);
  return owner.get();
}

inline const char* ImmortalString(std::string_view text) {
  return NewImmortal<std::string>(text)->c_str();
}

}  // namespace keyrail::core
