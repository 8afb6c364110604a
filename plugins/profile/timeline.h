// What a profile has recorded. Times are nanoseconds since it began.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "keyrail/watch.h"

namespace keyrail::profile {

struct Interval {
  int64_t length() const { return end - begin; }

  int64_t begin;
  int64_t end;
};

inline constexpr int32_t kNoStream = -1;

struct Event {
  KrActivityKind kind;
  int32_t name;    // An index in `texts`.
  int32_t detail;  // The same: the types of its operands.
  int32_t thread;
  int32_t stream;  // An index in `streams`, or kNoStream if its thread did the work.
  bool is_timed;   // Whether the device's clock has given `work`. Otherwise that is `call`.
  const KrDevice* device;
  uint64_t nbytes;
  Interval call;  // What its thread spent on it.
  Interval work;
};

struct StreamName {
  const KrDevice* device;
  int32_t number;  // Among that device's streams, in the order of their first use.
};

struct Timeline {
  std::deque<Event> events;
  std::deque<std::string> texts;  // Each appears once. They may hold any bytes.
  std::vector<StreamName> streams;
};

inline const char* NameOf(KrActivityKind kind) {
  constexpr const char* kNames[] = {"kernel", "part", "copy", "fallback", "wait"};
  return kind >= KR_ACTIVITY_KERNEL && kind <= KR_ACTIVITY_WAIT ? kNames[kind - 1] : "other";
}

}  // namespace keyrail::profile
