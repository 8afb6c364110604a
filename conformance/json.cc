// The report, for programs.

#include "conformance/report.h"
#include "keyrail/sdk/format.h"
#include "libs/text/escape.h"

namespace keyrail::conformance {
namespace {

std::string StringOrNull(const std::string& text) {
  return text.empty() ? "null" : JsonString(text);
}

using Parts = std::vector<std::string>;

// With an `indent`, each part has a line.
std::string Join(const char* brackets, const Parts& parts, const std::string& indent = "") {
  std::string json(1, brackets[0]);
  for (size_t i = 0; i < parts.size(); ++i) {
    json += Concat(i == 0           ? ""
                   : indent.empty() ? ", "
                                    : ",",
                   indent.empty() ? "" : "\n", indent, parts[i]);
  }
  if (!indent.empty() && !parts.empty()) json += "\n" + indent.substr(2);
  return json + brackets[1];
}

template <typename Json>
std::string Member(std::string_view name, const Json& json) {
  return Concat(JsonString(name), ": ", json);
}

std::string Findings(const std::vector<Finding>& findings, bool with_calls) {
  Parts all;
  for (const Finding& finding : findings) {
    Parts members = {Member("verdict", JsonString(kVerdictNames[finding.verdict]))};
    Parts calls;
    for (const Verdict verdict : kOperatorVerdicts) {
      const int64_t count = finding.tally->calls[verdict];
      if (count > 0 && verdict != kNoSamples)
        calls.push_back(Member(kVerdictNames[verdict], count));
    }
    if (with_calls) members.push_back(Member("calls", Join("{}", calls)));
    const std::string reason = finding.tally->why_skipped.get();
    if (!reason.empty()) members.push_back(Member("why_skipped", JsonString(reason)));
    all.push_back(Member(finding.name, Join("{}", members)));
  }
  return Join("{}", all, "    ");
}

void AddFailures(const char* kind, const std::vector<Finding>& findings, Parts& all) {
  for (const Finding& finding : findings) {
    for (const auto& [failure, command] : finding.failures) {
      const bool sampled = failure.sample >= 0;
      all.push_back(Join(
          "{}",
          {Member("kind", JsonString(kind)), Member("name", JsonString(finding.name)),
           Member("sample", sampled ? Concat(failure.sample) : "null"),
           Member("form", sampled ? JsonString(NameOf(failure.form)) : "null"),
           Member("call", StringOrNull(failure.call)),
           Member("kernels", StringOrNull(failure.kernels)),
           Member("message", JsonString(failure.message)), Member("repeat", JsonString(command))}));
    }
  }
}

}  // namespace

std::string FormatJson(const Report& report) {
  Parts totals;
  for (const Verdict verdict : kOperatorVerdicts) {
    const Total& total = report.totals[verdict];
    totals.push_back(
        Member(kVerdictNames[verdict],
               Join("{}", {Member("operators", total.operators), Member("calls", total.calls),
                           Member("calls_through_cpu", total.calls_through_cpu)})));
  }
  Parts failures;
  AddFailures("contract", report.contract, failures);
  AddFailures("operator", report.operators, failures);
  AddFailures("graph", report.graphs, failures);
  const GraphTotal& graphs = report.graph_total;
  Parts suggestions;
  for (const Suggestion& suggestion : report.suggestions) {
    Parts callers;
    for (const std::string& name : suggestion.callers) callers.push_back(JsonString(name));
    suggestions.push_back(Join(
        "{}", {Member("op", JsonString(suggestion.op)), Member("fallbacks", suggestion.round_trips),
               Member("has_kernel", suggestion.has_kernel ? "true" : "false"),
               Member("reached_by", Join("[]", callers))}));
  }
  const Parts members = {
      Member("device", JsonString(report.device)),
      Member("ok", report.ok ? "true" : "false"),
      Member("seconds", FormatFloat(std::round(report.seconds * 1000) / 1000)),
      Member("totals", Join("{}", totals, "    ")),
      Member("graphs",
             Join("{}", {Member("ran", graphs.ran), Member("with_parts", graphs.with_parts),
                         Member("parts", graphs.parts), Member("skipped", graphs.skipped),
                         Member("why_skipped", StringOrNull(graphs.why_skipped))})),
      Member("failures", Join("[]", failures, "    ")),
      Member("suggestions", Join("[]", suggestions, "    ")),
      Member("contract", Findings(report.contract, false)),
      Member("operators", Findings(report.operators, true))};
  return Join("{}", members, "  ") + "\n";
}

}  // namespace keyrail::conformance
