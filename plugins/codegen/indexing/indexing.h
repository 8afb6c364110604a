// The operators that index, select, join, sort and search.
#pragma once

#include "plugins/codegen/runtime/operators.h"

namespace keyrail::codegen {

void AddPicks(const Operators& operators);
void AddJoining(const Operators& operators);
void AddMasks(const Operators& operators);
void AddBags(const Operators& operators);
void AddSorting(const Operators& operators);
void AddSets(const Operators& operators);

inline void AddIndexing(const Operators& operators) {
  for (const auto add : {AddPicks, AddJoining, AddMasks, AddBags, AddSorting, AddSets}) {
    add(operators);
  }
}

}  // namespace keyrail::codegen
