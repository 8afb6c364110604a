// `keyrail check`: the conformance kit.

#include <algorithm>
#include <cstdio>
#include <stdexcept>

#include "conformance/report.h"
#include "conformance/run.h"
#include "keyrail/sdk/error.h"

namespace keyrail::conformance {
namespace {

constexpr int kExitWrong = 1;
constexpr int kExitUnchecked = 2;

bool CheckDevice(const Options& options, const Survey& survey, const Target& target) {
  const double start = Seconds();
  const Ledger ledger(ChooseTasks(options, target));
  RunTasks(options, survey, target, ledger);
  const Report report = MakeReport(options, target, ledger, Seconds() - start);
  const bool called =
      std::ranges::any_of(report.totals, [](const Total& t) { return t.calls > 0; });
  if ((options.sample || options.form) && report.ok && !called) {
    throw std::invalid_argument("there is no call with that --sample and --form");
  }
  const size_t failures_each = options.operators.empty() ? 3 : SIZE_MAX;
  std::fputs((options.json ? FormatJson(report) : FormatText(report, failures_each)).c_str(),
             stdout);
  return report.ok;
}

int Main(std::span<const char* const> words) {
  const Options options = ParseOptions(words);
  if (options.help) {
    std::fputs(kUsage, stdout);
    return 0;
  }
  api = keyrail_get_api(KR_ABI_VERSION);
  if (api == nullptr) throw std::runtime_error("libkeyrail.so is older than this program");
  const Survey survey = TakeSurvey(options);
  if (options.in_process && survey.targets.size() > 1) {
    throw std::invalid_argument("--in-process checks one device, and the plugin has several");
  }
  FILE* notes = options.json ? stderr : stdout;
  if (survey.targets.empty()) {
    std::fprintf(notes, "%s loads, and defines no device\n", options.devices_of.c_str());
  }
  bool ok = true;
  for (const Target& target : survey.targets) {
    if (target.unusable.empty()) {
      ok &= CheckDevice(options, survey, target);
    } else if (!options.device.empty()) {
      throw std::runtime_error(target.unusable);
    } else {
      std::fprintf(notes, "%s is skipped: %s\n", target.type.c_str(), target.unusable.c_str());
    }
  }
  return ok ? 0 : kExitWrong;
}

}  // namespace
}  // namespace keyrail::conformance

int main(int argc, char** argv) {
  try {
    return keyrail::conformance::Main({argv, static_cast<size_t>(argc)});
  } catch (const std::invalid_argument& error) {
    std::fprintf(stderr, "keyrail check: %s\nTry keyrail check --help.\n", error.what());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "keyrail check: %s\n", error.what());
  }
  return keyrail::conformance::kExitUnchecked;
}
