#include "core/dispatch/dispatch.h"

#include <algorithm>
#include <bit>

#include "absl/cleanup/cleanup.h"
#include "core/dispatch/arguments.h"
#include "core/dispatch/derived_forms.h"
#include "core/dispatch/modes.h"
#include "core/dispatch/reclaim.h"
#include "core/execute/execute.h"
#include "core/execute/rules.h"

namespace keyrail::core {
namespace {

// Leaves no results, and names the operator as the program wrote it: `add` for `add.out`.
[[gnu::cold, gnu::noinline]] KrError* Failed(const KrOp* op, KrValue* results, int num_results) {
  KrError* error = CurrentError();
  for (int i = 0; i < num_results; ++i) ReleaseValue(results[i]);
  const KrSchema* schema = op->schema;
  if (schema != nullptr && (schema->tags & KR_OP_SERVICE) != 0) return error;
  const bool suffixed = schema != nullptr && schema->form >= KR_FORM_OUT;
  BlameOp(error, suffixed ? schema->origin->name : op->name);
  return error;
}

// The boundary of every entry point: `body(thread, table)` may throw.
template <typename Body>
[[gnu::always_inline]] inline KrError* Enter(const KrOp* op, KrValue* results, Body body) {
  int num_results = 0;
  try {
    ThreadState& thread = ThisThread();
    const ReadScope scope(thread);
    const DispatchTable& table = TableOf(op);
    num_results = table.schema->num_results;
    if (num_results > 0) results[0] = kr_none();
    if (num_results > 1) [[unlikely]] {
      std::fill_n(results, num_results, kr_none());
    }
    body(thread, table);
    if (thread.call_depth == thread.older_caller_depth) [[unlikely]] {
      CheckResultsFor(*thread.older_caller, {results, static_cast<size_t>(num_results)});
    }
    return nullptr;
  } catch (const std::exception&) {
    return Failed(op, results, num_results);
  }
}

void Expand(const DispatchTable& table, KrDType dtypes, const KrValue* args, KrValue* results) {
  if (table.decomposition == nullptr) {
    Fail(KR_ERROR_NOT_IMPLEMENTED, "the operator has no decomposition");
  }
  HostCall call(table, nullptr, dtypes);
  RunKernel(*table.decomposition, call, args, results);
  CheckResultTypes(*table.schema, results);
}

[[gnu::noinline]] void ExpandWithKeys(Context& context, const DispatchTable& table, uint64_t keys,
                                      KrDType dtypes, const KrValue* args, KrValue* results) {
  const uint64_t added = keys & table.key_order->spreading & ~context.included;
  context.included |= added;
  const absl::Cleanup restore = [&] { context.included &= ~added; };
  Expand(table, dtypes, args, results);
}

[[gnu::noinline]] void RunHandler(ThreadState& thread, const DispatchTable& table, uint64_t keys,
                                  KrDType dtypes, const KrValue* args, KrValue* results) {
  const KeyOrder& order = *table.key_order;
  int bit = std::countr_zero(keys);
  while ((keys & order.outer[bit]) != 0) bit = std::countr_zero(keys & order.outer[bit]);
  const HandlerScope scope(thread.context, order, bit);
  HostCall call(table, nullptr, dtypes);
  call.instance = scope.instance();
  RunKernel(*table.handlers[bit], call, args, results);
  CheckResultTypes(*table.schema, results);
}

[[gnu::noinline]] void Dispatch(ThreadState& thread, const DispatchTable& table,
                                const KrValue* args, int num_args, KrValue* results) {
  KrValue with_defaults[KR_MAX_ARGS];
  if (num_args != table.schema->num_args) {
    FillDefaults(*table.schema, args, num_args, with_defaults);
    args = with_defaults;
  }
  const ArgumentSummary summary = Summarize(*table.schema, args);
  if (table.schema->form == KR_FORM_OUT) args = WithDTypeForOut(*table.schema, args, with_defaults);
  const Context& context = thread.context;
  const uint64_t keys = (summary.keys | table.brought_keys | context.pushed | context.included) &
                        ~context.excluded & table.handled_keys;
  if (keys != 0) {
    if (table.expands) {
      ExpandWithKeys(thread.context, table, summary.keys & keys, summary.dtypes, args, results);
    } else {
      RunHandler(thread, table, keys, summary.dtypes, args, results);
    }
  } else if (table.expands) {
    Expand(table, summary.dtypes, args, results);
  } else {
    Execute(thread, table, summary, args, results);
  }
}

}  // namespace

KrError* Call(const KrOp* op, const KrValue* args, int32_t num_args, KrValue* results) {
  return Enter(op, results, [=](ThreadState& thread, const DispatchTable& table) {
    const Context& context = thread.context;
    if (num_args != table.schema->num_args ||
        ((context.pushed | context.included) & ~context.excluded) != 0 ||
        !TryExecuteDirect(table, args, num_args, results)) {
      Dispatch(thread, table, args, num_args, results);
    }
  });
}

KrError* CallYielding(const KrOp* op, const KrValue* args, int32_t num_args, KrValue* results,
                      void (*yield)(void*), void* context) {
  ThreadState* thread = nullptr;
  if (KrError* error = Protect([&] { thread = &ThisThread(); })) return error;
  const auto outer_yield = std::exchange(thread->yield, yield);
  void* const outer_context = std::exchange(thread->yield_context, context);
  KrError* error = Call(op, args, num_args, results);
  if (thread->yield != yield) [[unlikely]] {
    --yielded_calls;
  }
  thread->yield = outer_yield;
  thread->yield_context = outer_context;
  return error;
}

KrError* Infer(const KrOp* op, const KrValue* args, const KrSym* symbols, KrValue* results) {
  return Enter(op, results, [=](ThreadState&, const DispatchTable& table) {
    const Schema& schema = *table.schema;
    const ArgumentSummary summary = Summarize(schema, args);
    HostCall call(table, DeviceOfCall(schema, args, summary), summary.dtypes);
    call.symbols = {true, symbols};
    CheckWritable(schema, args);
    RunRule(table, call, args, results);
  });
}

KrError* Decompose(const KrOp* op, const KrValue* args, KrValue* results) {
  return Enter(op, results, [=](ThreadState&, const DispatchTable& table) {
    Expand(table, Summarize(*table.schema, args).dtypes, args, results);
  });
}

}  // namespace keyrail::core
