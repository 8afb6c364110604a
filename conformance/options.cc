#include "conformance/options.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "keyrail/sdk/error.h"

namespace keyrail::conformance {
namespace {

constexpr int kMostGraphs = 10'000;

template <typename... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
  throw std::invalid_argument(Concat(parts...));
}

template <typename Number>
Number ParseNumber(const std::string& flag, const std::string& text, Number least) {
  Number number = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end || !(number >= least)) {
    Refuse(flag, " takes ",
           std::is_integral_v<Number> ? "a whole number from 0" : "a positive number", ", not '",
           text, "'");
  }
  return number;
}

Form ParseForm(const std::string& text) {
  std::string names;
  for (size_t i = 0; i < std::size(kFormNames); ++i) {
    if (text == kFormNames[i]) return static_cast<Form>(i);
    names += Concat(i > 0 ? ", " : "", kFormNames[i]);
  }
  Refuse("--form takes one of ", names, ", not '", text, "'");
}

void AppendSplit(const std::string& list, std::vector<std::string>& items) {
  for (size_t begin = 0, end = 0; begin <= list.size(); begin = end + 1) {
    end = std::min(list.find(',', begin), list.size());
    items.push_back(list.substr(begin, end - begin));
  }
}

std::string Quote(const std::string& word) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("_-+./:,@").find(c) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

bool* FindSwitch(const std::string& flag, Options& options) {
  if (flag == "--json") return &options.json;
  if (flag == "--quick") return &options.quick;
  if (flag == "--in-process") return &options.in_process;
  return flag == "--help" || flag == "-h" ? &options.help : nullptr;
}

// `value()` takes the flag's value.
template <typename TakeValue>
void SetOption(const std::string& flag, TakeValue value, Options& options) {
  if (flag == "--op") {
    AppendSplit(value(), options.operators);
  } else if (flag == "--contract") {
    AppendSplit(value(), options.contracts);
  } else if (flag == "--sample") {
    options.sample = ParseNumber(flag, value(), 0);
  } else if (flag == "--form") {
    options.form = ParseForm(value());
  } else if (flag == "--graph") {
    const std::string text = value();
    options.selects_graphs = true;
    if (text != "*") options.graph = ParseNumber(flag, text, 0);
  } else if (flag == "--graphs") {
    options.num_graphs = ParseNumber(flag, value(), 0);
    if (options.num_graphs > kMostGraphs) {
      Refuse("--graphs takes at most ", kMostGraphs, "; for more, run again with another --seed");
    }
  } else if (flag == "--seed") {
    options.seed = ParseNumber(flag, value(), uint64_t{0});
  } else if (flag == "--timeout") {
    options.timeout = ParseNumber(flag, value(), 1e-3);
  } else if (flag == "--plugin") {
    options.plugins.push_back(value());
  } else if (flag == "--devices-of") {
    options.devices_of = value();
  } else if (flag == "--launcher") {
    options.launcher = value();
  } else if (flag == "--optional-plugin") {
    options.optional_plugins.push_back(value());
  } else {
    Refuse("there is no option ", flag);
  }
}

}  // namespace

const char kUsage[] = R"(usage: keyrail check DEVICE [OPTION...]

Tests the device contract, runs every operator's samples on DEVICE against the CPU, and runs random
graphs through its compiler.
The exit status is 0 if nothing is wrong, 1 if something is, and 2 if it could not check.

  --json              print the report as JSON
  --quick             leave out large samples, and most of those that need no kernel of the device
  --op NAMES          only these operators: add,exp or 'bitwise_*'
  --sample N          only this sample of them
  --form FORM         only plain, in-place, out, strided-out, aligned or host-operand calls
  --contract NAMES    only these checks of the contract: 'copy*', or '*' for all
  --graph N           only this graph, or '*' for all
  --graphs COUNT      how many graphs there are (default 100, or 20 with --quick)
  --seed N            draw other graphs (default 0)
  --timeout SECONDS   after which a call counts as hung (default 60); a graph gets 5 times that
  --plugin FILE       load this plugin too
  --devices-of FILE   load this plugin and, with no DEVICE, check each device that it defines
  --in-process        use no worker process, so that a debugger sees a crash
)";

Options ParseOptions(std::span<const char* const> words) {
  Options options;
  options.launcher = Quote(words[0]);
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string word = words[i];
    if (!word.starts_with('-')) {
      if (!options.device.empty()) Refuse("give one device, not ", options.device, " and ", word);
      options.device = word;
    } else if (bool* on = FindSwitch(word, options)) {
      *on = true;
    } else {
      const std::string flag = word.substr(0, word.find('='));
      const auto value = [&]() -> std::string {
        const bool joined = flag.size() < word.size();
        if (!joined && ++i == words.size()) Refuse(flag, " needs a value");
        std::string text = joined ? word.substr(flag.size() + 1) : words[i];
        if (flag == "--timeout" || flag == "--devices-of" || flag.ends_with("-plugin")) {
          options.launcher += Concat(" ", flag, " ", Quote(text));
        }
        return text;
      };
      SetOption(flag, value, options);
    }
  }
  if (options.help) return options;
  if (options.device.empty() && options.devices_of.empty()) Refuse("name the device to check");
  if ((options.sample || options.form) && options.operators.empty()) {
    Refuse("--sample and --form need --op");
  }
  return options;
}

std::string CommandFor(const Options& options, const std::string& device,
                       const std::vector<std::string>& selection) {
  const char* path = std::getenv("KEYRAIL_PLUGIN_PATH");
  std::string command = path != nullptr ? "KEYRAIL_PLUGIN_PATH=" + Quote(path) + " " : "";
  command += options.launcher + " " + Quote(device);
  for (const std::string& word : selection) command += " " + Quote(word);
  return command;
}

}  // namespace keyrail::conformance
