#include "core/dispatch/keys.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/immortal.h"
#include "core/base/sized_struct.h"
#include "core/dispatch/registration.h"
#include "core/dispatch/registry.h"

namespace keyrail::core {
namespace {

// For each name, the names that come before it. Keys that are not loaded take part, so that the
// order of two keys does not depend on whether one between them is there.
using Constraints = std::map<std::string_view, std::set<std::string_view>>;

struct KeyTable {
  std::map<std::string, KrKey, std::less<>> keys;
  Constraints constraints;
  const KeyOrder* order = NewImmortal<KeyOrder>();
};

KeyTable& Table() {
  static absl::NoDestructor<KeyTable> table;
  return *table;
}

KrKey* Intern(std::string_view name) {
  auto found = Table().keys.find(name);
  if (found == Table().keys.end()) {
    if (!IsLowerCaseName(name)) Fail(KR_ERROR_VALUE, "'", name, "' cannot be a key's name");
    found = Table().keys.emplace(name, KrKey{}).first;
    found->second.name = found->first.c_str();
  }
  return &found->second;
}

std::vector<std::string_view> NamesIn(const char* list) {
  std::vector<std::string_view> names;
  for (const std::string_view name :
       absl::StrSplit(list != nullptr ? list : "", ' ', absl::SkipEmpty())) {
    names.emplace_back(Intern(name)->name);
  }
  return names;
}

std::vector<std::string_view> Sort(Constraints waiting, std::string_view added) {
  std::vector<std::string_view> sorted;
  while (!waiting.empty()) {
    const auto next =
        std::ranges::find_if(waiting, [](auto& entry) { return entry.second.empty(); });
    if (next == waiting.end()) {
      // Every cycle passes through the new key, so walking back from it comes round.
      std::vector<std::string_view> path = {added};
      while (std::ranges::count(path, path.back()) < 2)
        path.push_back(*waiting[path.back()].begin());
      std::ranges::reverse(path);
      Fail(KR_ERROR_PLUGIN, "the order of keys has a cycle: ", absl::StrJoin(path, " before "));
    }
    sorted.push_back(next->first);
    waiting.erase(next);
    for (auto& [name, earlier] : waiting) earlier.erase(sorted.back());
  }
  return sorted;
}

}  // namespace

void DefineKey(KrPlugin* plugin, const KrKeyDef* given) {
  Register(plugin, [&]() -> Undo {
    const KrKeyDef def = CopySized(given, "KrKeyDef");
    KeyTable& table = Table();
    KrKey* key = Intern(def.name != nullptr ? def.name : "");
    if (key->mask != 0) Fail(KR_ERROR_PLUGIN, "key '", key->name, "' already exists");
    if (table.order->keys.size() == kMaxKeys) {
      Fail(KR_ERROR_PLUGIN, "no room for key '", key->name, "': all 64 are taken");
    }

    Constraints constraints = table.constraints;
    constraints.try_emplace(key->name);
    for (const std::string_view later : NamesIn(def.before)) constraints[later].insert(key->name);
    for (const std::string_view earlier : NamesIn(def.after)) {
      constraints.try_emplace(earlier);
      constraints[key->name].insert(earlier);
    }
    const std::vector<std::string_view> sorted = Sort(constraints, key->name);

    auto* order = NewImmortal<KeyOrder>();
    order->keys.reserve(kMaxKeys);
    Undo undo = [key, old_order = table.order, old_constraints = table.constraints]() mutable {
      key->mask = 0;
      Table().order = old_order;
      Table().constraints = std::move(old_constraints);
      InvalidateAllTables();
    };
    key->mask = uint64_t{1} << table.order->keys.size();
    order->reentrant =
        table.order->reentrant | ((def.flags & KR_KEY_REENTRANT) != 0 ? key->mask : 0);
    order->spreading = table.order->spreading | ((def.flags & KR_KEY_SPREADS) != 0 ? key->mask : 0);
    uint64_t outer = 0;
    for (const std::string_view name : sorted) {
      const KrKey* next = Intern(name);
      if (next->mask == 0) continue;
      order->keys.push_back(next);
      order->outer[std::countr_zero(next->mask)] = outer;
      outer |= next->mask;
    }
    table.order = order;
    table.constraints = std::move(constraints);
    InvalidateAllTables();
    return undo;
  });
}

const KrKey* InternKey(std::string_view name) {
  const RegistryLock lock;
  return Intern(name);
}

const KeyOrder& CurrentKeyOrder() {
  const RegistryLock lock;
  return *Table().order;
}

}  // namespace keyrail::core
