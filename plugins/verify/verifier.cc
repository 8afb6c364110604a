#include "plugins/verify/verifier.h"

#include "libs/text/escape.h"
#include "plugins/verify/saved_call.h"
#include "plugins/verify/verdict.h"

namespace keyrail::verify {
namespace {

// A kernel that only checks its operands may have nothing to read back, and yet fail late.
void WaitFor(KrStream* stream) {
  if (stream == nullptr) return;
  Ref<KrEvent> event;
  Check(api->event_record(stream, event.Out()));
  Check(api->event_synchronize(event.get()));
}

std::string Culprit(const KrActivity& activity) {
  const std::string name = Printable(activity.name);
  if (activity.kind == KR_ACTIVITY_PART) return Concat("the compiled part '", name, "'");
  if (activity.plugin == nullptr) return Concat("the program's own kernel for ", name);
  return Concat("the kernel for ", name, " of the plugin '", Printable(activity.plugin), "'");
}

}  // namespace

void Verifier::Watch(const KrActivity& activity) const {
  const bool is_part = activity.kind == KR_ACTIVITY_PART;
  // The CPU's kernels are what everything else is held against.
  if (activity.device != device ||
      !(is_part || (activity.kind == KR_ACTIVITY_KERNEL && !IsHost(device)))) {
    return Check(activity.perform(&activity));
  }
  Program program(activity);
  const Tensors before =
      program.is_checkable() ? Snapshot(program.Inputs(), program.reach()) : Tensors();
  Check(activity.perform(&activity));
  WaitFor(activity.stream);
  program.TakeResults();

  const ExcludeScope unseen(~uint64_t{0});
  const Verdict verdict = program.is_checkable()
                              ? Judge(program, before, Snapshot(program.Inputs(), program.reach()),
                                      Snapshot(program.Outputs()))
                              : Verdict{Verdict::Kind::kUnknown};
  if (verdict.kind == Verdict::Kind::kUnknown) {
    const std::lock_guard lock(counts->mutex);
    ++counts->unchecked[Printable(activity.name)];
    return;
  }
  ++(is_part ? counts->parts : counts->kernels);
  if (verdict.kind == Verdict::Kind::kDisagrees) {
    Report(activity, program, before, verdict.difference);
  }
}

void Verifier::Report(const KrActivity& activity, const Program& program, const Tensors& inputs,
                      const std::string& difference) const {
  std::string text = Concat(Culprit(activity), " disagrees with the CPU on ", device->label, ": ",
                            difference, program.Describe(inputs));
  std::string path;
  if (KrError* failure = Protect([&] { path = SaveCall(program, inputs, folder); })) {
    text += Concat("\n  It could not be saved: ", Printable(Error(failure).what()));
  }
  if (on_fault->tag != KR_NONE) {
    // A path need not be UTF-8, so it goes as numbers.
    const Value bytes = Value::List(
        path.size(), [&](size_t i) { return Value::Adopt(kr_int(static_cast<uint8_t>(path[i]))); });
    "python::call"_op.Invoke(on_fault,
                             Borrow({StringValue(text), StringValue(Printable(activity.name)),
                                     kr_bool(activity.kind == KR_ACTIVITY_PART), *bytes}));
  }
  Fail(KR_ERROR_DEVICE, text, path.empty() ? "" : "\n  saved:  ", Printable(path));
}

}  // namespace keyrail::verify
