#include "conformance/watcher.h"

#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <memory>

#include "conformance/bytes.h"

namespace keyrail::conformance {
namespace {

// A multiple of any alignment that a kernel may count on.
constexpr int64_t kGuardBytes = 1024;

thread_local Watcher* current = nullptr;
std::string watched_type;

const Storage& NoiseOfAtLeast(int64_t nbytes) {
  static Storage noise;
  if (!noise || noise->nbytes < nbytes) noise = Noise(2 * nbytes, 0);
  return noise;
}

KrError* Wrapper(KrCall* call, const KrValue* args, KrValue* results) {
  const auto& def = *static_cast<const KrKernelDef*>(call->data);
  call->data = def.data;
  if (current == nullptr) return def.kernel(call, args, results);
  return Protect([&] { current->Launch(def.kernel, *call, args, results); });
}

// The host takes these plugins for a program of the first release, which knows no float8.
uint64_t loading_version = 0;
uint64_t watched_dtypes = 0;

KrError* RegisterWrapped(KrPlugin* plugin, const KrKernelDef* given, KrRegistration* undo) {
  KrKernelDef def{};
  if (given != nullptr) std::memcpy(&def, given, std::min<size_t>(given->size, sizeof(def)));
  if (def.role != KR_ROLE_DEVICE || def.kernel == nullptr || def.target == nullptr ||
      def.target != watched_type) {
    return api->kernel_register(plugin, given, undo);
  }
  def.size = sizeof(def);
  if (def.abi_version == 0) def.abi_version = loading_version;
  if (def.dtypes == 0) def.dtypes = watched_dtypes;
  def.data = new KrKernelDef(def);
  def.kernel = Wrapper;
  def.destroy = [](void* data) {
    const std::unique_ptr<KrKernelDef> inner(static_cast<KrKernelDef*>(data));
    if (inner->destroy != nullptr) inner->destroy(inner->data);
  };
  return api->kernel_register(plugin, &def, undo);
}

KrError* AllocateGuarded(KrTensor* result, const int64_t* shape) {
  return Protect([&] {
    Check(api->result_allocate(result, shape));
    if (current != nullptr && result->device->type == watched_type)
      current->GuardLateResult(result);
  });
}

void SetView(KrTensor* tensor, const Tensor& view) {
  Check(api->tensor_set_view(tensor, view->storage, &view->layout, 0));
}

}  // namespace

void LoadWatched(const std::vector<std::string>& files, const std::string& type) {
  watched_type = type;
  static KrApi table = *api;
  table.plugin_begin = [](KrPlugin*, const char*, uint64_t abi_version) -> KrError* {
    loading_version = abi_version;
    return nullptr;
  };
  table.device_define = [](KrPlugin* plugin, const KrDeviceDef* def) {
    KrError* error = api->device_define(plugin, def);
    if (error == nullptr && def->name == watched_type &&
        def->size > offsetof(KrDeviceDef, dtypes)) {
      watched_dtypes = def->dtypes;
    }
    return error;
  };
  table.kernel_register = RegisterWrapped;
  table.result_allocate = AllocateGuarded;
  for (const std::string& file : files) {
    void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* init = library != nullptr ? dlsym(library, "keyrail_plugin_init") : nullptr;
    if (init == nullptr) Fail(KR_ERROR_PLUGIN, file, " loaded once, but not again");
    Check(reinterpret_cast<decltype(&keyrail_plugin_init)>(init)(&table, nullptr));
  }
}

// One launch, in which guarded storages stand in for those that the kernel writes.
class Watcher::Launching {
 public:
  Launching(Watcher& watcher, std::string writer)
      : watcher_(watcher),
        writer_(std::move(writer)),
        outer_(std::exchange(watcher.launching_, this)) {}
  Launching(const Launching&) = delete;
  Launching& operator=(const Launching&) = delete;
  ~Launching() {
    watcher_.launching_ = outer_;
    // One call may launch many kernels, and the device may have to compile each.
    if (outer_ == nullptr) ++watcher_.position_.steps;
  }

  // If the tensor `is_new` and has no gaps, the kernel has to replace every byte of noise.
  void Guard(const KrTensor* tensor, bool is_new) {
    if (tensor->numel == 0 || !HasData(tensor) || guarded_.contains(tensor->storage)) return;
    const Storage home = Storage::Share(tensor->storage);
    const int64_t total = home->nbytes + 2 * kGuardBytes;
    const Storage guarded = NewStorage(home->device, total);
    Copy(guarded, 0, NoiseOfAtLeast(total), 0, total);
    if (!is_new || tensor->numel * tensor->itemsize != home->nbytes) {
      Copy(guarded, kGuardBytes, home, 0, home->nbytes);
    }
    guarded_[home.get()] = {home, guarded};
  }

  void MoveIfGuarded(KrTensor* tensor) {
    if (!guarded_.contains(tensor->storage)) return;
    moved_.emplace_back(tensor, ViewLike(tensor, Storage::Share(tensor->storage)));
    SetView(tensor, ViewLike(tensor, guarded_[tensor->storage].second, kGuardBytes));
  }

  Value SubstitutesFor(const KrValue& value) {
    return MapTensors(value, [&](KrTensor* tensor) -> Value {
      const auto found = guarded_.find(tensor->storage);
      if (found == guarded_.end()) return Tensor::Share(tensor);
      Tensor& substitute = substitutes_[tensor];
      if (!substitute) substitute = ViewLike(tensor, found->second.second, kGuardBytes);
      return substitute;
    });
  }

  Value OriginalsOf(const KrValue& value) const {
    return MapTensors(value, [&](KrTensor* tensor) -> Value {
      for (const auto& [original, substitute] : substitutes_) {
        if (substitute.get() == tensor) return Tensor::Share(original);
      }
      return Tensor::Share(tensor);
    });
  }

  // Throws the launch's error, if it had one. It finishes even then, so that it shows if a kernel
  // wrote to an argument first.
  void FinishAfter(KrError* error) {
    if (error == nullptr) return Finish();
    api->error_free(Protect([&] { Finish(); }));
    Throw(error);
  }

  // Only queues copies: a wait here would hide one that the device lacks.
  void Finish() {
    for (const auto& [result, original] : moved_) SetView(result, original);
    for (const auto& [key, storages] : guarded_) {
      const auto& [home, guarded] = storages;
      const Storage edges = NewStorage(home->device, 2 * kGuardBytes);
      Copy(home, 0, guarded, kGuardBytes, home->nbytes);
      Copy(edges, 0, guarded, 0, kGuardBytes);
      Copy(edges, kGuardBytes, guarded, kGuardBytes + home->nbytes, kGuardBytes);
      watcher_.edges_.push_back({writer_, home->nbytes, edges});
    }
  }

 private:
  Watcher& watcher_;
  const std::string writer_;
  Launching* const outer_;
  std::map<const KrStorage*, std::pair<Storage, Storage>> guarded_;
  std::map<KrTensor*, Tensor> substitutes_;
  std::vector<std::pair<KrTensor*, Tensor>> moved_;
};

Watcher::Watcher(const KrOp* subject, const std::set<std::string>& set_aside, Position& position)
    : subject_(subject), set_aside_(set_aside), position_(position) {
  current = this;
  NoteKernels(nullptr);
}

Watcher::~Watcher() { current = nullptr; }

void Watcher::NoteKernels(const char* running) {
  std::string names;
  for (const std::string_view name : ran_) names += Concat(names.empty() ? "" : ", ", name);
  position_.kernels.Set(names);
  position_.stage.Set(running != nullptr ? Concat("in the kernel for ", running) : "");
  position_.suspect.Set(running != nullptr ? running : ran_subject() ? subject_->name : last_);
}

void Watcher::Launch(KrKernel kernel, KrCall& call, const KrValue* args, KrValue* results) {
  const KrSchema& schema = *call.op->schema;
  const char* name = (schema.origin != nullptr ? schema.origin : call.op)->name;
  if (set_aside_.contains(name)) Fail(KR_ERROR_DECLINED, "its kernel is wrong");

  Launching launching(*this, Concat("the kernel for ", name));
  ForEachWrittenTensor(schema, args, [&](KrTensor* tensor) {
    if (tensor->device == call.device) launching.Guard(tensor, false);
  });
  ForEachTensor({results, static_cast<size_t>(call.num_results)}, [&](KrTensor* result) {
    bool is_new = result->device == call.device;
    if (!is_new) return;
    ForEachTensor(ArgsOf(call, args),
                  [&](KrTensor* x) { is_new &= x->storage != result->storage; });
    launching.Guard(result, is_new);
  });
  Arguments its_args;
  Results its_results;
  for (int i = 0; i < call.num_args; ++i) its_args.Append(launching.SubstitutesFor(args[i]));
  for (int i = 0; i < call.num_results; ++i)
    its_results.Append(launching.SubstitutesFor(results[i]));

  NoteKernels(name);
  KrError* error = kernel(&call, its_args.data(), its_results.data());
  if (error == nullptr || error->code != KR_ERROR_DECLINED) ran_.insert(last_ = name);
  NoteKernels(nullptr);

  launching.FinishAfter(error);
  for (int i = 0; i < call.num_results; ++i) {
    Value original = launching.OriginalsOf(its_results[i]);
    ReleaseValue(results[i]);
    results[i] = original.Release();
  }
}

void Watcher::RunGuarded(const std::string& writer, const std::vector<KrTensor*>& inputs,
                         const std::vector<KrTensor*>& results,
                         const std::function<KrError*()>& run) {
  Launching launching(*this, writer);
  for (const KrTensor* result : results) {
    launching.Guard(result, std::ranges::count(inputs, result->storage, &KrTensor::storage) == 0);
  }
  for (KrTensor* input : inputs) launching.MoveIfGuarded(input);
  for (KrTensor* result : results) launching.MoveIfGuarded(result);
  launching.FinishAfter(run());
}

void Watcher::GuardLateResult(KrTensor* result) {
  if (launching_ == nullptr) return;
  launching_->Guard(result, true);
  launching_->MoveIfGuarded(result);
}

std::string Watcher::FindOverrun() const {
  for (const Edges& edges : edges_) {
    const Storage found = ToHost(edges.bytes);
    const uint8_t* noise = BytesOf(NoiseOfAtLeast(0)).data();
    for (const bool past : {true, false}) {
      const uint8_t* side = BytesOf(found).data() + (past ? kGuardBytes : 0);
      const uint8_t* expected = noise + (past ? kGuardBytes + edges.nbytes : 0);
      if (std::memcmp(side, expected, kGuardBytes) == 0) continue;
      int64_t reach = 0;
      for (int64_t i = 0; i < kGuardBytes; ++i) {
        if (side[i] != expected[i]) reach = std::max(reach, past ? i + 1 : kGuardBytes - i);
      }
      return Concat(edges.writer, " wrote up to ", reach, " bytes ",
                    past ? "past the end" : "before the start", " of a storage of ", edges.nbytes);
    }
  }
  return "";
}

}  // namespace keyrail::conformance
