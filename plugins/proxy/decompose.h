// The key `decompose`, and the notes through which a trace also keeps each decomposed call whole.
#pragma once

#include "keyrail/sdk/plugin.h"
#include "plugins/proxy/graph_names.h"

namespace keyrail::proxy {

void RegisterDecomposition(const Registrar& registrar);
void RegisterNotes(const Registrar& registrar);

// For Tracer::trace_decomposition.
Object TraceDecomposition(const KrOp* op, std::span<const KrValue> args);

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

}  // namespace keyrail::proxy
