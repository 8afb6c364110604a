// Puts a run's smaller temporaries in the blocks that its larger ones need anyway.
//
// The allocator never splits a block, so left alone it holds blocks of every size that a graph
// uses, or gives them back and asks for them again in each run. One block for everything would mend
// that too, but it would have to last beside the results, and so raise the peak. These blocks are
// no larger than the largest temporary, and the peak stays what it was.
#pragma once

#include <span>
#include <vector>

#include "plugins/graph/compile/buffers.h"

namespace keyrail::graph {

// By step: the bytes of the buffers that are alive. With a device, only of those on it.
std::vector<double> CountLiveBytes(std::span<const Buffer> buffers, int32_t num_steps,
                                   const KrDevice* device = nullptr);

// Gives them homes, and adds the blocks' unused bytes to what the plan says that it holds.
void PackBuffers(Draft& draft, const Buffers& buffers);

}  // namespace keyrail::graph
