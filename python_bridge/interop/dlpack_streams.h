// DLPack's `stream` argument, by which a producer orders its queued work before a consumer's.
#pragma once

#include <optional>

#include "python_bridge/state.h"

namespace keyrail::python {

// Whether a consumer that passes `stream` to our `__dlpack__` wants its work ordered after ours.
// Fails if that is no stream of the device.
bool ConsumerWaits(PyObject* stream, const KrDevice* device);

// Makes that stream wait for the current one, or else waits here for the whole device.
void OrderBeforeConsumer(State& state, PyObject* stream, const KrDevice* device);

// What to pass as `stream` to a producer: our current one on its device, if that has a number.
std::optional<int64_t> StreamForProducer(State& state, PyObject* producer);

// Reads a tuple of two integers, such as a DLPack device or version.
std::pair<int64_t, int64_t> ToPair(PyObject* object, const char* name);

}  // namespace keyrail::python
