#include "plugins/profile/chrome_trace.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "keyrail/sdk/error.h"
#include "libs/text/escape.h"

namespace keyrail::profile {
namespace {

struct Slice {
  const Event* event;
  Interval time;
};

// Viewers drop a slice that starts inside another and ends after it. A device's clock can make
// two do that by rounding, and so can threads that share a stream. This trims as little as it can.
void Nest(std::vector<Slice>& slices) {
  std::ranges::sort(
      slices, {}, [](const Slice& slice) { return std::pair(slice.time.begin, -slice.time.end); });
  std::vector<int64_t> open_ends;
  int64_t latest_begin = 0;
  for (Slice& slice : slices) {
    auto& [begin, end] = slice.time;
    begin = std::max(begin, latest_begin);
    end = std::max(begin, end);
    while (!open_ends.empty()) {
      const int64_t outer_end = open_ends.back();
      if (outer_end - begin > std::max<int64_t>(end - outer_end, 0)) {
        end = std::min(end, outer_end);
        break;
      }
      begin = std::max(begin, outer_end);
      open_ends.pop_back();
    }
    open_ends.push_back(end);
    latest_begin = begin;
  }
}

// Some releases of Perfetto multiply by 1000 and truncate, and so read 1.005 as 1004 ns. Slices
// that touch would then overlap. The next larger double is read rightly.
std::string Microseconds(int64_t nanoseconds) {
  const auto exact = static_cast<double>(nanoseconds);
  double microseconds = exact / 1000;
  if (microseconds * 1000 < exact) microseconds = std::nextafter(microseconds, HUGE_VAL);
  char text[32];
  return {text, std::to_chars(text, std::end(text), microseconds, std::chars_format::fixed).ptr};
}

// The format has processes and threads. Here each device is a process, and its streams are threads.
class Writer {
 public:
  explicit Writer(const Timeline& timeline) : timeline_(timeline) {}

  void AddTrack(const std::string& group, const std::string& name, std::vector<Slice> slices) {
    const auto [process, is_new] = processes_.try_emplace(group, 0);
    if (is_new) process->second = ++last_id_;
    const std::string place = Concat(R"("pid":)", process->second, R"(,"tid":)", ++last_id_);
    if (is_new) AddName("process_name", place, group);
    AddName("thread_name", place, name);
    Nest(slices);
    for (const Slice& slice : slices) AddSlice(place, slice, group == kHost);
  }

  std::string Finish() { return std::move(json_ += "\n]}\n"); }

  static constexpr char kHost[] = "host";

 private:
  void Add(const std::string& fields) {
    json_ += json_.back() == '[' ? "\n{" : ",\n{";
    json_ += fields;
    json_ += '}';
  }

  void AddName(const char* what, const std::string& place, const std::string& name) {
    Add(Concat(R"("ph":"M","name":")", what, "\",", place, R"(,"args":{"name":)", JsonString(name),
               "}"));
  }

  void AddSlice(const std::string& place, const Slice& slice, bool is_on_thread) {
    const Event& event = *slice.event;
    const bool is_launch = is_on_thread && event.stream != kNoStream;
    std::string args = Concat(R"("device":)", JsonString(event.device->label), R"(,"clock":")",
                              event.is_timed && !is_on_thread ? "device" : "host", "\"");
    if (const std::string& operands = timeline_.texts[event.detail]; !operands.empty()) {
      args += Concat(R"(,"operands":)", JsonString(operands));
    }
    if (event.kind == KR_ACTIVITY_COPY) args += Concat(R"(,"bytes":)", event.nbytes);
    Add(Concat(R"("ph":"X","cat":")", is_launch ? "launch" : NameOf(event.kind), R"(","name":)",
               JsonString(timeline_.texts[event.name]), ",", place, R"(,"ts":)",
               Microseconds(slice.time.begin), R"(,"dur":)", Microseconds(slice.time.length()),
               R"(,"args":{)", args, "}"));
  }

  const Timeline& timeline_;
  std::string json_ = R"({"displayTimeUnit":"ns","traceEvents":[)";
  std::map<std::string, int64_t> processes_;
  int64_t last_id_ = 0;
};

}  // namespace

std::string ChromeTrace(const Timeline& timeline) {
  std::map<int32_t, std::vector<Slice>> threads;
  std::vector<std::vector<Slice>> streams(timeline.streams.size());
  for (const Event& event : timeline.events) {
    threads[event.thread].push_back({&event, event.call});
    if (event.stream != kNoStream) streams[event.stream].push_back({&event, event.work});
  }
  Writer writer(timeline);
  for (auto& [thread, slices] : threads) {
    writer.AddTrack(Writer::kHost, Concat("thread ", thread), std::move(slices));
  }
  for (size_t i = 0; i < streams.size(); ++i) {
    const auto [device, number] = timeline.streams[i];
    writer.AddTrack(device->label, Concat("stream ", number), std::move(streams[i]));
  }
  return writer.Finish();
}

}  // namespace keyrail::profile
