// Command queues, and a bound on how far the host runs ahead of one.
#pragma once

#include "plugins/opencl/loader.h"

namespace keyrail::opencl {

// An event at the end of the queue's work, which has all been sent to the device.
cl_event Mark(cl_command_queue queue);

// Call it before each command, with the bytes that the command holds until it has run. Drivers
// queue without limit, and some start nothing until they are told to, so this flushes and waits.
void MakeRoom(cl_command_queue queue, uint64_t held_bytes = 0);

void ReleaseQueue(cl_command_queue queue);

}  // namespace keyrail::opencl
