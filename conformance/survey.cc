#include "conformance/survey.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <stdexcept>

#include "conformance/operators.h"
#include "conformance/process.h"
#include "keyrail/sdk/call.h"

namespace keyrail::conformance {
namespace {

void LoadPackagedSamples() {
  Dl_info core{};
  if (dladdr(reinterpret_cast<void*>(api->call), &core) == 0) return;
  const auto file = std::filesystem::path(core.dli_fname).replace_filename("samples.so");
  if (std::filesystem::exists(file)) api->error_free(api->plugin_load(file.c_str(), nullptr));
}

std::vector<std::string> DeviceTypes() {
  Value types;
  Check(api->device_types(types.Out()));
  std::vector<std::string> names;
  for (const KrValue& type : ItemsOf(*types)) names.emplace_back(StringOf(type));
  return names;
}

// Returns the devices to check.
std::vector<std::string> LoadPlugins(const Options& options) {
  std::vector<std::string> labels;
  if (!options.devices_of.empty()) {
    // It may need the others, as a device with generated kernels does.
    for (const std::string& file : options.plugins) {
      std::error_code missing;
      if (std::filesystem::equivalent(file, options.devices_of, missing)) continue;
      Check(api->plugin_load(file.c_str(), nullptr));
    }
    const std::vector<std::string> others = DeviceTypes();
    Check(api->plugin_load(options.devices_of.c_str(), nullptr));
    labels = DeviceTypes();
    std::erase_if(labels,
                  [&](const std::string& type) { return std::ranges::count(others, type) > 0; });
  }
  Check(api->plugin_load_default());
  for (const std::string& file : options.optional_plugins) {
    api->error_free(api->plugin_load(file.c_str(), nullptr));
  }
  for (const std::string& file : options.plugins) Check(api->plugin_load(file.c_str(), nullptr));
  LoadPackagedSamples();
  return options.device.empty() ? labels : std::vector{options.device};
}

// The copy that every other kernel needs, then the device's primitives, then its fused kernels.
int TurnOf(const KrOp* op, std::string_view type) {
  if (HasTag(op, KR_OP_HOST_COPY)) return 0;
  if (!HasKernel(op, KR_ROLE_DEVICE, type)) return 3;
  return HasKernel(op, KR_ROLE_DECOMPOSITION, "") ? 2 : 1;
}

void ListOperators(const KrDevice* device, const Journal& journal) {
  Value all;
  Check(api->op_list(all.Out()));
  std::vector<std::pair<int, std::string_view>> turns;
  bool any_samples = false;
  for (const KrValue& item : ItemsOf(*all)) {
    const KrOp* op = item.as.op;
    if (op->schema->form != KR_FORM_PLAIN || HasTag(op, KR_OP_SERVICE)) continue;
    turns.emplace_back(TurnOf(op, device->type), op->name);
    Value samples;
    Check(api->attribute_get(op, "samples", samples.Out()));
    any_samples |= samples->tag != KR_NONE;
  }
  if (!any_samples) Fail(KR_ERROR_PLUGIN, "no operator has samples: samples.so is not loaded");
  std::ranges::sort(turns);
  for (const auto& [turn, name] : turns) journal.Append({"operator", name});
}

void Explore(const Options& options, const Journal& journal) {
  const std::vector<std::string> labels = LoadPlugins(options);
  for (int i = 0; const KrPluginInfo* plugin = api->plugin_at(i); ++i) {
    if (plugin->error == nullptr) {
      journal.Append({"plugin", plugin->path});
    } else {
      std::fprintf(stderr, "keyrail check: %s was refused: %s\n", plugin->path, plugin->error);
    }
  }
  if (api->device_host() == nullptr) Fail(KR_ERROR_PLUGIN, "there is no CPU to compare with");
  Check(api->device_check(api->device_host()));
  for (const std::string& label : labels) {
    const KrDevice* device = GetDevice(label.c_str());
    KrError* unusable = api->device_check(device);
    journal.Append(
        {"device", device->label, device->type, unusable != nullptr ? Error(unusable).what() : ""});
    ListOperators(device, journal);
    const KrDeviceDef* def = api->device_def(device->type);
    if (def == nullptr || def->compile == nullptr) {
      journal.Append({"no graphs", "the device has no compiler"});
    } else if (api->op_find("proxy::run") == nullptr) {
      journal.Append({"no graphs", "the plugin proxy.so is not loaded"});
    }
  }
}

}  // namespace

Survey TakeSurvey(const Options& options) {
  const Journal journal;
  const auto work = [&] {
    if (KrError* error = Protect([&] { Explore(options, journal); })) {
      journal.Append({"error", Error(error).what()});
    }
    journal.Append({"end"});
    _exit(0);
  };
  const std::atomic<uint64_t> steps = 0;
  // A short --timeout is meant for kernels, and a driver may be slow to start.
  const std::string death =
      RunWorker(work, {steps, [&] { return std::max(options.seconds_allowed(), 60.0); }, [] {}});

  Survey survey;
  for (const Journal::Row& row : journal.Read()) {
    if (row[0] == "error") throw std::runtime_error(row[1]);
    if (row[0] == "plugin") survey.plugins.push_back(row[1]);
    if (row[0] == "device") survey.targets.push_back({row[1], row[2], row[3]});
    if (row[0] == "operator") survey.targets.back().operators.push_back(row[1]);
    if (row[0] == "no graphs") survey.targets.back().why_no_graphs = row[1];
    if (row[0] == "end") return survey;
  }
  throw std::runtime_error(
      Concat("loading the plugins and starting the device ", death.empty() ? "exited" : death));
}

}  // namespace keyrail::conformance
