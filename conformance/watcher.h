// Stands between the host and a device's kernels. It notes which of them run, and has each write
// into the middle of a storage full of noise, so that both a gap and an overrun show.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "conformance/ledger.h"
#include "keyrail/sdk/call.h"

namespace keyrail::conformance {

// Loads files that the host's loader has accepted in another process. They get a table through
// which each kernel for the kind of device `type` is registered inside a wrapper.
void LoadWatched(const std::vector<std::string>& files, const std::string& type);

// Watches this thread's kernels while it lives.
class Watcher {
 public:
  // `subject` is the operator under test. The kernels of those in `set_aside` decline.
  Watcher(const KrOp* subject, const std::set<std::string>& set_aside, Position& position);
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;
  ~Watcher();

  bool ran_subject() const { return ran_.contains(subject_->name); }
  // Says which kernel wrote outside its storage, if one did. It waits for the device.
  std::string FindOverrun() const;

  void Launch(KrKernel kernel, KrCall& call, const KrValue* args, KrValue* results);
  void GuardLateResult(KrTensor* result);
  // Guards the results of a compiled part likewise, by moving its tensors for as long as `run`
  // takes. `writer` is what people call the part.
  void RunGuarded(const std::string& writer, const std::vector<KrTensor*>& inputs,
                  const std::vector<KrTensor*>& results, const std::function<KrError*()>& run);

 private:
  class Launching;

  // The guard bytes from both ends of a storage, as a kernel left them.
  struct Edges {
    std::string writer;
    int64_t nbytes;  // Between them.
    Storage bytes;
  };

  void NoteKernels(const char* running);

  const KrOp* const subject_;
  const std::set<std::string>& set_aside_;
  Position& position_;
  Launching* launching_ = nullptr;
  std::set<std::string_view> ran_;
  const char* last_ = "";
  std::vector<Edges> edges_;
};

}  // namespace keyrail::conformance
