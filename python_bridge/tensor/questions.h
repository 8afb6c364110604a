// Tells a trace what its function asks about a tensor, so that the graph can guard the answer.
#pragma once

#include "python_bridge/values/objects.h"

namespace keyrail::python {

// Those under way on any thread. Under the GIL. It spares other programs a look at their modes.
inline int num_traces = 0;

enum class Topic : uint8_t { kLayout, kStrides, kReadOnly };

// The name of the module whose Python code is running.
std::string_view CallingModule();
void TellTrace(KrTensor* tensor, Topic topic);
void TellTraceOfDefaultDevice();

inline void NoteQuestion(KrTensor* tensor, Topic topic = Topic::kLayout) {
  // A fake is a trace's own, so its layout follows from what is guarded already.
  if (num_traces != 0 && (topic != Topic::kLayout || HasData(tensor))) [[unlikely]] {
    TellTrace(tensor, topic);
  }
}

// The default device, for a result that depends on it although no factory shows that.
inline const KrDevice* AskDefaultDevice() {
  if (num_traces != 0) TellTraceOfDefaultDevice();
  return api->device_default();
}

void TellIfMapped(const KrTensor* tensor, PyObject* exporter);

// Spares traces the checksums of a large import, if the exporter is a read-only mapping.
inline void NoteIfMapped(const KrTensor* tensor, PyObject* exporter) {
  constexpr KrSize kLargeBytes = 16 << 20;  // Less is cheap to read whole.
  if (tensor->storage->nbytes > kLargeBytes) TellIfMapped(tensor, exporter);
}

// Adds `shares_storage`, `count_traces` and `overheard`.
void AddQuestions(PyObject* module);

}  // namespace keyrail::python
