// A timeline's totals.
#pragma once

#include <string>
#include <vector>

#include "plugins/profile/timeline.h"

namespace keyrail::profile {

// All the events of one kind and name on one device.
struct Row {
  KrActivityKind kind;
  std::string name;  // Printable.
  const KrDevice* device;
  int64_t calls = 0;
  double seconds = 0;
  uint64_t nbytes = 0;
  bool is_launch_time = false;  // The work was queued, and its device did not time it.
};

// The longest first.
std::vector<Row> RowsOf(const Timeline& timeline);
std::string FormatTable(const std::vector<Row>& rows);

}  // namespace keyrail::profile
