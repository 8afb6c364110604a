#include "conformance/graphs/program.h"

#include <map>

#include "conformance/bytes.h"

namespace keyrail::conformance {

Tensor DrawInput(const Program::Input& input, uint64_t seed) {
  const samples::Array example(input.example);
  Tensor numbers =
      samples::Random(seed).Values({example.StorageSize()}, example.dtype, input.spread).tensor;
  if (input.scale != 1) numbers = "multiply"_op(numbers, input.scale);
  return ViewLike(input.example.get(), Storage::Share(numbers->storage));
}

Tensor WholeStorageOf(const Tensor& tensor) {
  const SizeVector shape = {Size(tensor->storage->nbytes / tensor->itemsize)};
  return NewView(tensor.get(), MakeLayout(DTypeOf(tensor.get()), shape));
}

Tensor CopyOn(const KrDevice* device, const Tensor& tensor) {
  return ViewLike(tensor.get(), CopyTo(device, Storage::Share(tensor->storage)));
}

Tensor Perform(const Program::Call& call, const KrValue& args) {
  Value result;
  Check(api->call(call.op, args.as.items, static_cast<int32_t>(args.count), result.Out()));
  return result.TakeTensor();
}

Tensors Replay(const Program& program, const Tensors& inputs,
               const std::function<Tensor(const Program::Call&, const KrValue&)>& perform) {
  std::map<const KrTensor*, Tensor> values;
  for (size_t i = 0; i < inputs.size(); ++i) values[program.inputs[i].example.get()] = inputs[i];
  for (const Program::Call& call : program.calls) {
    const Value args = MapTensors(*call.args, [&](KrTensor* x) -> Value { return values.at(x); });
    values[call.result.get()] = perform(call, *args);
  }
  Tensors outputs;
  for (const Tensor& output : program.outputs) outputs.push_back(values.at(output.get()));
  return outputs;
}

}  // namespace keyrail::conformance
