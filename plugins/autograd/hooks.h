// Callbacks that see, and may replace, the gradients around a node.
#pragma once

#include "plugins/autograd/node.h"

namespace keyrail::autograd {

// Returns a handle for `RemoveHook`, which keeps nothing alive.
Object AddHook(const Edge& place, Hook::Kind kind, const KrOp* function, Object state);
void RemoveHook(KrObject* handle);
// Those that run when a pass ends at this history.
std::vector<Hook> HooksOn(const Edge& history);
// Gives them to a node with one output.
void CopyHooks(const Edge& from, Node& to);

// Each runs the hooks of its kind, in order. A hook may write to the gradients that it can replace.
void RunTensorHooks(std::span<const Hook> hooks, const Node& node, Gradients& outputs);
void RunPreHooks(std::span<const Hook> hooks, const Node& node, Gradients& outputs);
void RunPostHooks(std::span<const Hook> hooks, const Node& node, Gradients& inputs,
                  const Gradients& outputs);

}  // namespace keyrail::autograd
