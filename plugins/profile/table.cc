#include "plugins/profile/table.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <map>
#include <tuple>

#include "libs/text/escape.h"

namespace keyrail::profile {
namespace {

std::string FormatSeconds(double seconds) {
  const auto [scale, unit] = seconds >= 1      ? std::pair(1.0, "s ")
                             : seconds >= 1e-3 ? std::pair(1e3, "ms")
                                               : std::pair(1e6, "us");
  char text[40];
  std::snprintf(text, sizeof(text), "%.2f %s", seconds * scale, unit);
  return text;
}

}  // namespace

std::vector<Row> RowsOf(const Timeline& timeline) {
  std::vector<Row> rows;
  std::map<std::tuple<KrActivityKind, int32_t, const KrDevice*>, size_t> places;
  for (const Event& event : timeline.events) {
    const auto [place, is_new] =
        places.try_emplace({event.kind, event.name, event.device}, rows.size());
    if (is_new) rows.push_back({event.kind, Printable(timeline.texts[event.name]), event.device});
    Row& row = rows[place->second];
    ++row.calls;
    row.seconds += static_cast<double>(event.work.length()) * 1e-9;
    row.nbytes += event.nbytes;
    row.is_launch_time |= event.stream != kNoStream && !event.is_timed;
  }
  std::ranges::stable_sort(rows, std::greater(), &Row::seconds);
  return rows;
}

std::string FormatTable(const std::vector<Row>& rows) {
  // The name comes last, so that its width does not matter.
  constexpr size_t kNumWords = 2;
  constexpr size_t kName = 6;
  std::vector<std::array<std::string, kName + 1>> lines = {
      {"KIND", "DEVICE", "CALLS", "TOTAL", "MEAN", "BYTES", "NAME"}};
  for (const Row& row : rows) {
    lines.push_back({NameOf(row.kind), row.device->label, std::to_string(row.calls),
                     (row.is_launch_time ? "*" : "") + FormatSeconds(row.seconds),
                     FormatSeconds(row.seconds / static_cast<double>(row.calls)),
                     row.kind == KR_ACTIVITY_COPY ? std::to_string(row.nbytes) : "", row.name});
  }
  std::array<size_t, kName> widths = {};
  for (const auto& cells : lines) {
    for (size_t i = 0; i < kName; ++i) widths[i] = std::max(widths[i], cells[i].size());
  }
  std::string table;
  for (const auto& cells : lines) {
    if (!table.empty()) table += '\n';
    for (size_t i = 0; i < kName; ++i) {
      const std::string padding(widths[i] - cells[i].size(), ' ');
      table += i < kNumWords ? cells[i] + padding : padding + cells[i];
      table += "  ";
    }
    table += cells[kName];
  }
  if (std::ranges::any_of(rows, &Row::is_launch_time)) {
    table += "\n* The device did not time this work, so this is the time that queueing it took.";
  }
  return table;
}

}  // namespace keyrail::profile
