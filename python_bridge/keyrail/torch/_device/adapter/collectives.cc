// torch.distributed's collectives, for tensors on the device. Each goes to the group's backend for
// the CPU, with copies in host memory, and its results come back when that has finished.
#include "adapter.h"

#ifdef USE_DISTRIBUTED
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/StreamGuard.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

namespace keyrail::pytorch {
namespace {

std::vector<at::Tensor> TensorsIn(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  ForEachTorchTensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  return tensors;
}

// Brings one collective's results to the device, on whichever thread first finds them ready.
class Delivery {
 public:
  Delivery(const c10::IValue& targets, const c10::IValue& on_host, bool is_needed)
      : targets_(TensorsIn(targets)), on_host_(TensorsIn(on_host)) {
    if (!is_needed) return;
    for (const at::Tensor& target : targets_) {
      streams_.push_back(c10::impl::getDeviceGuardImpl(kDeviceType)->getStream(target.device()));
    }
  }

  const std::vector<at::Tensor>& Make() {
    const std::lock_guard lock(mutex_);
    const at::AutoDispatchBelowADInplaceOrView as_on_the_cpu;
    for (size_t i = 0; i < streams_.size(); ++i) {
      const c10::StreamGuard guard(streams_[i]);
      targets_[i].copy_(on_host_[i]);
      streams_[i].synchronize();  // Whoever waits for the work may be on any stream.
    }
    streams_.clear();
    on_host_.clear();
    return targets_;
  }

 private:
  std::mutex mutex_;
  const std::vector<at::Tensor> targets_;
  std::vector<at::Tensor> on_host_;
  std::vector<c10::Stream> streams_;  // The caller's, for each target that is still to be written.
};

class StagedWork final : public c10d::Work {
 public:
  StagedWork(c10::intrusive_ptr<c10d::Work> on_host, std::shared_ptr<Delivery> delivery)
      : Work(/*rank=*/-1, on_host->retrieveOpType()),
        on_host_(std::move(on_host)),
        delivery_(std::move(delivery)) {
    c10::intrusive_ptr<c10::ivalue::Future> finished;
    try {
      finished = on_host_->getFuture();
    } catch (const c10::Error&) {
      return;  // Work that has none, such as gloo's `recv`, is finished only by `wait`.
    }
    const auto deliver = [delivery = delivery_](c10::ivalue::Future& future) {
      future.value();  // It throws what has failed.
      return c10::IValue(delivery->Make());
    };
    future_ = finished->then(deliver, c10::ListType::ofTensors());
  }

  bool wait(std::chrono::milliseconds timeout) override {
    if (!on_host_->wait(timeout)) return false;
    delivery_->Make();
    return true;
  }
  bool isCompleted() override {
    return on_host_->isCompleted() && (!future_ || future_->completed());
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    return future_ ? future_ : on_host_->getFuture();
  }
  std::vector<at::Tensor> result() override {
    on_host_->result();  // It throws if they are not there yet.
    return delivery_->Make();
  }
  bool isSuccess() const override { return on_host_->isSuccess(); }
  std::exception_ptr exception() const override { return on_host_->exception(); }
  int sourceRank() const override { return on_host_->sourceRank(); }
  void abort() override { on_host_->abort(); }

 private:
  const c10::intrusive_ptr<c10d::Work> on_host_;
  const std::shared_ptr<Delivery> delivery_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

// No schema says so, but a collective writes only to its first argument. It returns its work, and
// before that perhaps the first argument.
void ThroughHost(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Stack args = torch::jit::pop(*stack, schema.arguments().size());
  const bool fills_first = schema.arguments()[0].name().starts_with("output") &&
                           !schema.argumentIndexWithName("root_rank");
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  Stack on_host;
  for (const c10::IValue& value : args) {
    const bool is_read = !on_host.empty() || !fills_first;
    on_host.push_back(MapTorchTensors(value, [&](const at::Tensor& tensor) {
      const at::Tensor copy = tensor.new_empty(tensor.sizes(), tensor.options().device(c10::kCPU));
      return is_read ? copy.copy_(tensor) : copy;
    }));
  }
  const bool writes = schema.name() != "c10d::send" && schema.name() != "c10d::barrier";
  auto delivery = std::make_shared<Delivery>(args[0], on_host[0], writes);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &on_host);

  auto work = on_host.back().toCustomClass<c10d::Work>();
  if (work) {
    work = c10::make_intrusive<StagedWork>(std::move(work), std::move(delivery));
  } else {
    delivery->Make();  // The backend has waited itself.
  }
  if (on_host.size() > 1) stack->push_back(args[0]);
  stack->emplace_back(std::move(work));
}

// For the statistics of DistributedDataParallel, which warns if a device has no timer.
class HostTimer final : public c10d::Timer {
  std::optional<int64_t> measureDifference(Event start, Event end) override {
    const std::optional<int64_t> from = getTimestamp(start);
    const std::optional<int64_t> to = getTimestamp(end);
    return from && to && *to >= *from ? std::optional(*to - *from) : std::nullopt;
  }
};

class Silence final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

void RegisterCollectives(torch::Library& library) {
  c10d::TimerRegistry()->Register(kDeviceType,
                                  [](c10::Device) { return std::make_unique<HostTimer>(); });
  // PyTorch warns that its own kernels are replaced, which would hand gloo the device's memory.
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (name.name.starts_with("c10d::") &&
        dispatcher.findOp(name)->hasKernelForDispatchKey(kDeviceKey)) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<ThroughHost>());
    }
  }
}

}  // namespace keyrail::pytorch
#else
void keyrail::pytorch::RegisterCollectives(torch::Library& /*library*/) {}
#endif
