// Indices that hold arrays or bools, with NumPy's rules.
#pragma once

#include <span>

#include "python_bridge/values/objects.h"

namespace keyrail::python {

inline bool IsPosition(const KrValue& item) { return item.tag == KR_INT || item.tag == KR_SYM_INT; }

// Each item is a basic one, a bool, or a tensor of integers or bools on x's device.
PyRef ReadSelection(State& state, const KrTensor* x, std::span<const KrValue> items);
// The source is a Python number, or a tensor on x's device.
void WriteSelection(State& state, const KrTensor* x, std::span<const KrValue> items,
                    PyObject* source);

}  // namespace keyrail::python
