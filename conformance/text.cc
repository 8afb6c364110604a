// The report, for people.

#include <algorithm>
#include <map>

#include "conformance/report.h"
#include "keyrail/sdk/error.h"

namespace keyrail::conformance {
namespace {

constexpr size_t kWidth = 100;
constexpr size_t kSuggestionsShown = 10;

using Names = std::vector<std::string>;

std::string Paragraph(const std::string& heading, const Names& names) {
  if (names.empty()) return "";
  std::string text;
  std::string line = heading + ":";
  for (size_t i = 0; i < names.size(); ++i) {
    if (line.size() + names[i].size() + 2 > kWidth) text += std::exchange(line, " ") + "\n";
    line += " " + names[i] + (i + 1 < names.size() ? "," : "");
  }
  return text + line + "\n";
}

// The first column is set left, and the others right.
std::string Table(const std::vector<Names>& rows) {
  std::vector<size_t> widths(rows[0].size());
  for (const Names& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Names& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      text += "  " + (i == 0 ? row[i] + padding : padding + row[i]);
    }
    text += "\n";
  }
  return text;
}

Names NamesWith(const std::vector<Finding>& findings, Verdict verdict) {
  Names names;
  for (const Finding& finding : findings) {
    if (finding.verdict == verdict) names.push_back(finding.name);
  }
  return names;
}

std::string Skipped(const std::vector<Finding>& findings) {
  std::map<std::string, Names> by_reason;
  for (const Finding& finding : findings) {
    const std::string reason = finding.tally->why_skipped.get();
    if (reason.empty()) continue;
    by_reason[reason].push_back(
        finding.verdict == kSkipped
            ? finding.name
            : Concat(finding.name, " (", finding.tally->calls[kSkipped], ")"));
  }
  std::string text;
  for (auto& [reason, names] : by_reason) {
    if (const size_t count = names.size(); count > 20) {
      names.resize(10);
      names.push_back(Concat("and ", count - 10, " more"));
    }
    text += Paragraph("Skipped, since " + reason, names);
  }
  return text;
}

std::string Operators(const Report& report) {
  if (report.operators.empty()) return "";
  std::vector<Names> rows = {{"", "operators", "calls", "through the CPU"}};
  Total all;
  const auto add_row = [&](const char* name, const Total& total) {
    rows.push_back(
        {name, Concat(total.operators), Concat(total.calls), Concat(total.calls_through_cpu)});
  };
  for (const Verdict verdict : kOperatorVerdicts) {
    const Total& total = report.totals[verdict];
    add_row(kVerdictNames[verdict], total);
    all = {all.operators + total.operators, all.calls + total.calls,
           all.calls_through_cpu + total.calls_through_cpu};
  }
  add_row("total", all);

  Names native;
  for (const Finding& finding : report.operators) {
    if (finding.verdict != kNative) continue;
    const int64_t* calls = finding.tally->calls;
    const int64_t computed = calls[kNative] + calls[kDecomposed] + calls[kFallback];
    native.push_back(calls[kNative] == computed
                         ? finding.name
                         : Concat(finding.name, " (", 100 * calls[kNative] / computed, "%)"));
  }
  return Table(rows) + "\n" + Paragraph("Native", native) +
         Paragraph("Fallback", NamesWith(report.operators, kFallback)) +
         Paragraph("No samples", NamesWith(report.operators, kNoSamples)) +
         Skipped(report.operators);
}

std::string Graphs(const GraphTotal& total) {
  std::string text;
  if (total.ran > 0) {
    text =
        Concat("Graphs: ", total.ran, " ran, plain and optimized. The compiler took ", total.parts,
               total.parts == 1 ? " part" : " parts", ", in ", total.with_parts, " of them.\n");
  }
  if (total.why_skipped.empty()) return text;
  return Concat(text, "Graphs: ", total.ran > 0 ? Concat(total.skipped, " were not") : "none was",
                " checked, since ", total.why_skipped, ".\n");
}

std::string Suggestions(const Report& report) {
  if (report.suggestions.empty()) return "";
  std::vector<Names> rows = {{"", "fallbacks", "operators that reach it"}};
  for (const Suggestion& suggestion : report.suggestions) {
    if (rows.size() > kSuggestionsShown) break;
    rows.push_back({suggestion.op + (suggestion.has_kernel ? " (for more calls)" : ""),
                    Concat(suggestion.round_trips), Concat(suggestion.callers.size())});
  }
  return "The kernels that would remove the most fallbacks:\n" + Table(rows);
}

std::string Failures(const Finding& finding, size_t most) {
  std::string text;
  for (size_t i = 0; i < std::min(most, finding.failures.size()); ++i) {
    const auto& [failure, command] = finding.failures[i];
    text += "WRONG " + finding.name;
    if (failure.sample >= 0)
      text += Concat(", sample ", failure.sample, ", ", NameOf(failure.form));
    text += ": " + failure.message + "\n";
    if (!failure.call.empty()) text += "  call:    " + failure.call + "\n";
    if (!failure.kernels.empty()) text += "  kernels: " + failure.kernels + "\n";
    text += "  repeat:  " + command + "\n";
  }
  if (finding.failures.size() > most) {
    text += Concat("WRONG ", finding.name, " in ", finding.failures.size() - most,
                   " more calls, which --json or --op lists\n");
  }
  const std::string kernel = finding.tally->set_aside.get();
  return kernel.empty()
             ? text
             : Concat(text, "Later operators ran without the kernel for ", kernel, ".\n");
}

}  // namespace

std::string FormatText(const Report& report, size_t failures_each) {
  Names sections = {
      Paragraph("Contract, passed", NamesWith(report.contract, kPassed)) + Skipped(report.contract),
      Operators(report), Graphs(report.graph_total), Suggestions(report)};
  Names wrong;
  for (const std::vector<Finding>* findings :
       {&report.contract, &report.operators, &report.graphs}) {
    for (const Finding& finding : *findings) {
      if (finding.verdict != kWrong) continue;
      sections.push_back(Failures(finding, failures_each));
      wrong.push_back(finding.name);
    }
  }
  std::string text;
  for (const std::string& section : sections) text += section.empty() ? "" : section + "\n";
  const auto tenths = static_cast<int64_t>(report.seconds * 10);
  const std::string heading = Concat(report.device, ", in ", tenths / 10, ".", tenths % 10, " s: ");
  return text + (report.ok ? heading + "nothing is wrong\n"
                           : Paragraph(Concat(heading, wrong.size(), " wrong"), wrong));
}

}  // namespace keyrail::conformance
