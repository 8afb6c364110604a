// The stand-in's kernels and graphs.
#include <algorithm>
#include <memory>
#include <sstream>
#include <utility>

#include "plugins/cuda/testing/host_compiler.h"
#include "plugins/cuda/testing/machine.h"

using namespace keyrail::stand_in;

struct CUfunc_st {
  CUcontext context;
  std::shared_ptr<HostKernel> kernel;  // Null if it was only recorded, or is the real NVRTC's.
};

struct CUmod_st : CUfunc_st {};

struct CUgraphNode_st {
  CUgraph graph;
  size_t index;
};

// Only chains of nodes are supported.
struct CUgraph_st {
  std::vector<std::function<void()>> work;
  std::deque<CUgraphNode_st> nodes;
};

struct CUgraphExec_st {
  CUcontext context;
  CUgraph original;
  std::vector<std::function<void()>> work;
};

namespace {

int64_t captures = 0;
int64_t live_graphs = 0;
int64_t live_modules = 0;

CUresult Bind(const CUDA_KERNEL_NODE_PARAMS& p, std::function<void()>& work) {
  if (p.func->context != CurrentContext()) return CUDA_ERROR_INVALID_HANDLE;
  const std::shared_ptr<HostKernel>& kernel = p.func->kernel;
  if (p.gridDimX == 0 || p.gridDimX > INT32_MAX || p.blockDimX == 0 ||
      (kernel != nullptr && p.blockDimX > kernel->most_threads())) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (p.gridDimY * p.gridDimZ * p.blockDimY * p.blockDimZ != 1 || p.sharedMemBytes != 0 ||
      p.extra != nullptr || p.kern != nullptr) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  work = [] {};
  if (kernel == nullptr) return CUDA_SUCCESS;
  work = [loaded = std::weak_ptr(kernel),
          run = kernel->Bind(p.kernelParams, p.gridDimX, p.blockDimX)] {
    if (loaded.expired()) Die("a kernel was unloaded before its launch had run");
    run();
  };
  return CUDA_SUCCESS;
}

CUresult AddNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies, size_t count,
                 std::function<void()> work) {
  if (graph->nodes.empty() ? count != 0 : count != 1 || *dependencies != &graph->nodes.back()) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  *node = &graph->nodes.emplace_back(graph, graph->work.size());
  graph->work.push_back(std::move(work));
  return CUDA_SUCCESS;
}

std::function<void()> InTurn(std::vector<std::function<void()>> steps) {
  return [steps = std::move(steps)] {
    for (const auto& step : steps) step();
  };
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// For tests.
int64_t stand_in_captures() { return captures; }
int64_t stand_in_live_graphs() { return live_graphs; }
int64_t stand_in_live_modules() { return live_modules; }

// The stand-in for NVRTC gives a line with the target and a size, and then a library of that size.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  KEYRAIL_ENTER_CONTEXT();
  const std::string_view text = static_cast<const char*>(image);
  std::string target;
  size_t size = 0;
  if (!text.starts_with("\177ELF") && text.find(".entry keyrail_kernel") == std::string::npos) {
    std::istringstream(std::string(text)) >> target >> size;
    if (!target.starts_with("compute_") && target != "sm_" + std::to_string(Capability())) {
      return CUDA_ERROR_NO_BINARY_FOR_GPU;
    }
  }
  *module = new CUmod_st{{CurrentContext()}};
  ++live_modules;
  if (size == 0) return CUDA_SUCCESS;
  (*module)->kernel =
      std::make_shared<HostKernel>(std::string_view(text.data() + text.find('\n') + 1, size));
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  KEYRAIL_ENTER_CONTEXT();
  *function = module;
  return std::string_view(name) == "keyrail_kernel" ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuModuleUnload(CUmodule module) {
  KEYRAIL_ENTER_CONTEXT();
  if (module->context != CurrentContext()) return CUDA_ERROR_INVALID_VALUE;
  delete module;
  --live_modules;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  KEYRAIL_ENTER_CONTEXT();
  std::function<void()> work;
  const CUresult result = Bind({function, blocks, grid_y, grid_z, threads, block_y, block_z,
                                shared_bytes, parameters, extra},
                               work);
  return result != CUDA_SUCCESS ? result : Enqueue(stream, std::move(work));
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  KEYRAIL_ENTER_CONTEXT();
  // Capturing a blocking stream would break other libraries' use of the legacy one.
  if (stream->captured || stream->is_blocking) return CUDA_ERROR_ILLEGAL_STATE;
  stream->captured.emplace();
  ++captures;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  auto captured = std::exchange(stream->captured, std::nullopt);
  KEYRAIL_ENTER_CONTEXT();
  if (!captured) return CUDA_ERROR_ILLEGAL_STATE;
  *graph = new CUgraph_st{*std::move(captured)};
  ++live_graphs;
  return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  KEYRAIL_ENTER_CONTEXT();
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  *graph = new CUgraph_st;
  ++live_graphs;
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  KEYRAIL_ENTER_CONTEXT();
  delete graph;
  --live_graphs;
  return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS* parameters) {
  KEYRAIL_ENTER_CONTEXT();
  std::function<void()> work;
  const CUresult result = Bind(*parameters, work);
  return result != CUDA_SUCCESS ? result : AddNode(node, graph, dependencies, count, work);
}

CUresult cuGraphAddChildGraphNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                                  size_t count, CUgraph child) {
  KEYRAIL_ENTER_CONTEXT();
  return AddNode(node, graph, dependencies, count, InTurn(child->work));
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  KEYRAIL_ENTER_CONTEXT();
  *executable = new CUgraphExec_st{CurrentContext(), graph, graph->work};
  ++live_graphs;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* parameters) {
  KEYRAIL_ENTER_CONTEXT();
  if (node->graph != executable->original) return CUDA_ERROR_INVALID_VALUE;
  return Bind(*parameters, executable->work[node->index]);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  KEYRAIL_ENTER_CONTEXT();
  if (executable->context != CurrentContext()) return CUDA_ERROR_INVALID_VALUE;
  return Enqueue(stream, InTurn(executable->work));
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  KEYRAIL_ENTER_CONTEXT();
  delete executable;
  --live_graphs;
  return CUDA_SUCCESS;
}

}  // extern "C"
#pragma GCC visibility pop
