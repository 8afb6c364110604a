#include "plugins/proxy/guards.h"

#include <algorithm>
#include <cstring>

#include "keyrail/sdk/format.h"
#include "plugins/proxy/placement.h"
#include "plugins/proxy/text.h"

namespace keyrail::proxy {
namespace {

constinit const Op kTwin("fake::twin");
constinit const Op kNoteOffset("note_offset");

// A guard's text serves both in the list of guards and in the error when it fails.

std::string DTypeGuard(const Source& source, const ValueInfo& info) {
  return Concat(source.label, ".dtype == ", DTypeName(info.layout.dtype));
}
std::string DeviceGuard(const Source& source, const ValueInfo& info) {
  return Concat(source.label, ".device == '", info.device->label, "'");
}
std::string ShapeGuard(const Source& source, const ValueInfo& info) {
  return Concat(source.label, ".shape == ", info.shape());
}
std::string StridesGuard(const Source& source, const ValueInfo& info) {
  return Concat(source.label, ".stride() == ", info.strides());
}
std::string OffsetGuard(const Source& source, const ValueInfo& info) {
  return Concat(source.label, ".storage_offset() == ", info.layout.offset);
}
std::string StorageGuard(const Source& source) {
  return Concat("the storage of ", source.label, " has at least ", source.storage_bytes, " bytes");
}
std::string WritableGuard(const Source& source) {
  return Concat("not ", source.label, ".readonly");
}
std::string IdentityGuard(const Graph& graph, const Source& source) {
  return Concat(source.label, " is ", graph.sources[source.same_as].label);
}
std::string DistinctGuard(const Source& source) {
  return Concat(source.label, ", whose layout changes, is no other input or captured tensor");
}
std::string DefaultDeviceGuard(const Graph& graph) {
  return Concat("the default device is '", graph.default_device->label, "'");
}
std::string PlacementText(const Graph& graph, int32_t index, Placement placement) {
  const std::string& label = graph.sources[index].label;
  if (placement.leader == kNobody) return label + " overlaps no other input or captured tensor";
  if (placement.leader == index) return label + " overlaps a later input or captured tensor";
  return Concat(label, " overlaps ", graph.sources[placement.leader].label, " at a distance of ",
                placement.distance, " bytes");
}

template <typename... Parts>
[[noreturn]] void Violated(const std::string& guard, const Parts&... found) {
  Fail(KR_ERROR_GUARD, "the graph assumes that ", guard, ", but ", found...);
}

void CheckMetadata(const Source& source, const ValueInfo& info, const KrTensor* tensor) {
  if (DTypeOf(tensor) != info.layout.dtype) {
    Violated(DTypeGuard(source, info), "it is ", DTypeName(DTypeOf(tensor)));
  }
  if (tensor->device != info.device) {
    Violated(DeviceGuard(source, info), "it is '", tensor->device->label, "'");
  }
  if (!Guard(Equal(ShapeOf(tensor), info.shape()))) {
    Violated(ShapeGuard(source, info), "it is ", ShapeOf(tensor));
  }
  if (!info.StridesAgree(tensor)) {
    Violated(StridesGuard(source, info), "it is ", StridesOf(tensor));
  }
  if (source.uses_offset) {
    if (tensor->layout.offset != info.layout.offset) {
      Violated(OffsetGuard(source, info), "it is ", Size(tensor->layout.offset));
    }
    if (Guard(Size(tensor->storage->nbytes) < source.storage_bytes)) {
      Violated(StorageGuard(source), "it has ", Size(tensor->storage->nbytes));
    }
    // A trace that records this call inherits the assumption.
    if (api->keys_active() != 0) kNoteOffset.Invoke(tensor);
  }
  if (source.written && (tensor->flags & KR_TENSOR_READ_ONLY) != 0) {
    Violated(WritableGuard(source), "it is read-only");
  }
}

// One tensor for each source; null for those that have no guards of their own.
using Bound = std::vector<KrTensor*>;

void CheckDistinct(const Graph& graph, const Bound& bound) {
  for (size_t i = 0; i < bound.size(); ++i) {
    if (!graph.sources[i].relaid) continue;
    for (size_t other = 0; other < bound.size(); ++other) {
      if (other != i && bound[other] == bound[i]) {
        Violated(DistinctGuard(graph.sources[i]), "it is ", graph.sources[other].label);
      }
    }
  }
}

void CheckPlacements(const Graph& graph, const Bound& bound) {
  // In fake mode an input may be a view of a captured tensor's twin.
  static const KrKey* const fake_key = GetKey("fake");
  const Object fake_mode = Object::Share(api->mode_top(fake_key));
  std::vector<Footprint> footprints(bound.size());
  for (size_t i = 0; i < bound.size(); ++i) {
    if (bound[i] == nullptr) continue;
    const Tensor seen = fake_mode ? kTwin(fake_mode, bound[i]) : Tensor::Share(bound[i]);
    footprints[i] = Footprint(seen->storage, seen->layout, graph.sources[i].uses_offset);
  }
  const std::vector<Placement> placements = Place(footprints);

  std::vector<bool> group_is_written(bound.size());
  for (size_t i = 0; i < bound.size(); ++i) {
    if (graph.sources[i].written && placements[i].leader != kNobody) {
      group_is_written[placements[i].leader] = true;
    }
  }
  // Backwards, since a follower's placement says more than its leader's.
  for (auto i = static_cast<int32_t>(bound.size()); i-- > 0;) {
    const Placement assumed = graph.sources[i].placement;
    const Placement found = placements[i];
    const bool matters =
        assumed.leader != kNobody || (found.leader != kNobody && group_is_written[found.leader]);
    if (matters && found != assumed) {
      Violated(PlacementText(graph, i, assumed), PlacementText(graph, i, found));
    }
  }
}

bool SameBytes(const KrTensor* seen, const KrTensor* now) {
  return Guard(Equal(ShapeOf(seen), ShapeOf(now))) && DTypeOf(seen) == DTypeOf(now) &&
         (seen->numel == 0 || std::memcmp(kr_tensor_data(seen), kr_tensor_data(now),
                                          seen->numel * seen->itemsize) == 0);
}

}  // namespace

void CheckGuards(const Graph& graph, std::span<const KrValue> inputs) {
  if (std::ssize(inputs) != graph.num_inputs) {
    Violated(Concat("there are ", graph.num_inputs, " input tensors"), "there are ", inputs.size());
  }
  if (graph.default_device != nullptr && graph.default_device != api->device_default()) {
    const KrDevice* device = api->device_default();
    Violated(DefaultDeviceGuard(graph), "it is '", device != nullptr ? device->label : "", "'");
  }
  Bound bound(graph.sources.size());
  bool aliasing_matters = false;
  for (size_t i = 0; i < bound.size(); ++i) {
    const Source& source = graph.sources[i];
    if (!source.IsGuarded()) continue;
    KrTensor* tensor = i < inputs.size() ? inputs[i].as.tensor : source.tensor.get();
    if (source.same_as != kNobody) {
      if (tensor != bound[source.same_as]) {
        Violated(IdentityGuard(graph, source), "they are two tensors",
                 source.tensor ? "; a trace with mode='fake' can tell them apart" : "");
      }
      continue;
    }
    CheckMetadata(source, graph.values[source.value], tensor);
    bound[i] = tensor;
    aliasing_matters |= source.written || source.relaid || source.placement.leader != kNobody;
  }
  if (aliasing_matters && bound.size() > 1) {
    CheckDistinct(graph, bound);
    CheckPlacements(graph, bound);
  }
}

std::vector<std::string> DescribeGuards(const Graph& graph) {
  std::vector<std::string> lines;
  for (int32_t i = 0; i < std::ssize(graph.sources); ++i) {
    const Source& source = graph.sources[i];
    if (!source.IsGuarded()) continue;
    if (source.same_as != kNobody) {
      lines.push_back(IdentityGuard(graph, source));
      continue;
    }
    const ValueInfo& info = graph.values[source.value];
    lines.push_back(DTypeGuard(source, info));
    lines.push_back(DeviceGuard(source, info));
    lines.push_back(ShapeGuard(source, info));
    if (info.layout.ndim > 0) lines.push_back(StridesGuard(source, info));
    if (source.uses_offset) {
      lines.push_back(OffsetGuard(source, info));
      lines.push_back(StorageGuard(source));
    }
    if (source.written) lines.push_back(WritableGuard(source));
    if (graph.sources.size() == 1) continue;
    if (source.relaid) lines.push_back(DistinctGuard(source));
    if (source.placement.leader == kNobody ? source.written : source.placement.leader != i) {
      lines.push_back(PlacementText(graph, i, source.placement));
    }
  }
  if (graph.default_device != nullptr) lines.push_back(DefaultDeviceGuard(graph));
  for (const Node& node : graph.nodes) {
    if (ReadsValues(node)) lines.push_back(FormatRead(graph, node));
  }
  return lines;
}

void CheckResult(const Graph& graph, const Node& node, const KrValue& term, const KrValue& result) {
  if (term.tag == kOpenList) {
    if (result.tag != KR_LIST || result.count != term.count) {
      Violated(Concat(FormatCall(graph, node), " gives a list of ", term.count), "it gave ",
               FormatValue(result));
    }
    for (uint32_t i = 0; i < term.count; ++i) {
      CheckResult(graph, node, term.as.items[i], result.as.items[i]);
    }
  } else if (term.tag == kReference) {
    if (!HasTag(node.op, KR_OP_DYNAMIC_SHAPE)) return;
    const Sizes shape = graph.values[term.as.i].shape();
    if (result.tag != KR_TENSOR || !Guard(Equal(ShapeOf(result.as.tensor), shape))) {
      Violated(Concat(FormatCall(graph, node), ".shape == ", shape), "it gave ",
               FormatValue(result));
    }
  } else if (term.tag == KR_TENSOR) {
    const KrTensor* now = TensorOf(result);
    if (now == nullptr || !IsHostBlock(now) || !SameBytes(term.as.tensor, now)) {
      Violated(FormatRead(graph, node), "it gave other values");
    }
  } else if (!Identical(term, result)) {
    Violated(FormatRead(graph, node), "it gave ", FormatValue(result));
  }
}

}  // namespace keyrail::proxy
