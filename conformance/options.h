// The command line.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace keyrail::conformance {

// The ways in which one sample is called.
enum class Form { kPlain, kInPlace, kOut, kStridedOut, kAligned, kHostOperand };
inline constexpr const char* kFormNames[] = {"plain",       "in-place", "out",
                                             "strided-out", "aligned",  "host-operand"};
inline const char* NameOf(Form form) { return kFormNames[static_cast<int>(form)]; }

struct Options {
  std::string device;
  std::string devices_of;  // A plugin, whose devices are checked unless `device` names one.
  std::vector<std::string> plugins;
  std::vector<std::string> optional_plugins;  // Their refusal is only a warning.
  // The shell's words that start this program with the same plugins and time limit. What starts it
  // on the user's behalf passes --launcher=WORDS, which stand for all the options before them.
  std::string launcher;
  std::vector<std::string> operators;  // Patterns.
  std::vector<std::string> contracts;
  std::optional<int> sample;
  std::optional<Form> form;
  std::optional<int> graph;  // The only one.
  bool selects_graphs = false;
  std::optional<int> num_graphs;
  uint64_t seed = 0;
  std::optional<double> timeout;
  bool quick = false;
  bool json = false;
  bool in_process = false;
  bool help = false;

  bool selects() const { return !operators.empty() || !contracts.empty() || selects_graphs; }
  bool asks_for_graphs() const { return selects_graphs || num_graphs > 0; }
  int graphs_to_run() const { return num_graphs.value_or(quick ? 20 : 100); }
  double seconds_allowed() const { return timeout.value_or(60); }
};

extern const char kUsage[];

// Throws std::invalid_argument.
Options ParseOptions(std::span<const char* const> words);

// A shell command that checks `device` with the same plugins, and with `selection` for its flags.
std::string CommandFor(const Options& options, const std::string& device,
                       const std::vector<std::string>& selection);

}  // namespace keyrail::conformance
