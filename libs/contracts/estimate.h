// How a graph tells an estimate what its plan saves. The estimator still sees each node as a call.
// Counts of bytes are floats.
#pragma once

#include "libs/contracts/contract.h"
#include "libs/contracts/keys.h"

namespace keyrail::contracts {

inline constinit const Contract<Value(KrObject*)> kEstimatedDevice(
    "estimate::device", {"mode"},
    "The device that the estimate is for. None where a plan would not count: inside another fake "
    "mode, a decomposition or another plan.");

inline constinit const Contract<void(KrObject*, KrValue)> kHoldBytes(
    "estimate::hold", {"mode", "change"},
    "Counts so many more bytes as in use, or fewer if the change is negative.");

inline constinit const Contract<void(KrObject*, bool, bool, KrValue)> kPlanCalls(
    "estimate::plan_calls", {"mode", "is_planned", "is_whole", "unmoved_bytes"},
    "Says of this thread's next calls whether hold has counted their results, whether they run "
    "whole even with no kernel, and how many of their bytes stay where they are.");

inline constinit const Contract<void(KrObject*, TensorList)> kCountResults(
    "estimate::count_results", {"mode", "results"},
    "Counts the storages of planned calls' results from now on, for as long as they live.");

}  // namespace keyrail::contracts
