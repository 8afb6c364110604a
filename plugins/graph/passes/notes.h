// The operator `proxy::note`, whose nodes let one list of nodes hold both a rewritten graph and its
// original. Such lists exist only in a trace that has not finished, and in files.
#pragma once

#include "keyrail/sdk/plugin.h"
#include "plugins/graph/ir/graph.h"

namespace keyrail::proxy {

inline constinit const Op kNote("proxy::note");

void RegisterNotes(const Registrar& registrar);

// Whether NoteDecomposed takes calls of this operator: it makes new tensors of known shapes, or it
// is the in-place or out= form of one that does.
bool CanNote(const KrOp* op);
// Tells the current trace that the decomposition of this call has just given `results`. With
// `are_copies`, each of those is a `restride` that was made only for the note. For a form that
// writes, the next call has to be the `copy_` to its destination.
void NoteDecomposed(const KrOp* op, std::span<const KrValue> args, std::span<const KrValue> results,
                    bool are_copies);
// From a finished trace with such notes: the decomposed graph, whose original has the calls whole.
Object SeparateDecomposed(const Graph& traced);

// A rewritten graph's nodes, a note, and then its original's. That is left out if it would bring
// memory that the graph itself does not hold, as it would after freezing, or would make a file
// need more operators.
Object JoinOriginal(const Graph& graph, bool is_for_file);
// Undoes that, and takes the calls to be on `device` unless it is null. Gives null for a graph with
// no such note, and fails with KR_ERROR_VALUE for a malformed one.
Object SeparateOriginal(const Graph& joined, const KrDevice* device = nullptr);

}  // namespace keyrail::proxy
