#include <functional>
#include <thread>
#include <vector>

#include "core/testing/host.h"

namespace keyrail::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Tensors = std::vector<Tensor>;

Tensor Part(const Tensor& base, int64_t offset, int64_t count) {
  return NewView(base.get(), MakeLayout(KR_DTYPE_FLOAT32, SizeVector{count}, {}, offset));
}

Value ListOf(const Tensors& tensors) {
  return Value::List(tensors.size(), [&](size_t i) { return tensors[i]; });
}

Tensor Replay(const Value& graph, const Tensors& inputs) {
  const Value outputs = Op("proxy::run").Invoke(graph, ListOf(inputs));
  return Tensor::Share(outputs->as.items[0].as.tensor);
}

// The parameter says whether to trace in fake mode.
class ProxyTest : public testing::TestWithParam<bool> {
 protected:
  static Value MakeGraph(const std::function<Tensor(const Tensors&)>& f, const Tensors& inputs) {
    if (!GetParam()) return Record(f, inputs, inputs);
    const Value mode = Op("fake::new_mode").Invoke(true);
    const ModeScope twins(GetKey("fake_twins"), mode->as.object);
    const ModeScope fake(GetKey("fake"), mode->as.object);
    Tensors received;
    for (const Tensor& input : inputs) received.push_back(Op("fake::alias")(mode, input));
    return Record(f, inputs, received);
  }

 private:
  static Value Record(const std::function<Tensor(const Tensors&)>& f, const Tensors& inputs,
                      const Tensors& received) {
    const Value trace = Op("proxy::new_trace").Invoke(ListOf({}));
    for (size_t i = 0; i < inputs.size(); ++i) {
      Op("proxy::add_input").Invoke(trace, inputs[i], received[i], Concat("x", i).c_str());
    }
    const ModeScope tracing(GetKey("proxy"), trace->as.object);
    Op("proxy::set_outputs").Invoke(trace, ListOf({f(received)}));
    return Op("proxy::finish").Invoke(trace);
  }
};

TEST_P(ProxyTest, ReplaysListsLiteralsAndCapturedTensors) {
  const Tensor captured = Sequence({1});
  const Value graph = MakeGraph(
      [&](const Tensors& x) {
        const Tensor literal = "add_"_op("literal"_op(Sequence({2})), x[0]);
        return "concat"_op(ListOf({literal, captured}));
      },
      {Sequence({2})});
  "add_"_op(captured, 6);
  for (int i = 0; i < 2; ++i) {
    EXPECT_THAT(Elements(Replay(graph, {"add"_op(Sequence({2}), 10)})), ElementsAre(12, 14, 7));
  }
  EXPECT_EQ(StringOf(*Op("proxy::text").Invoke(graph)),
            "def graph(x0: float32[2]):\n"
            "    c0: float32[2] = [1.0, 2.0]\n"
            "    c1: float32[1]  # captured\n"
            "    v0: float32[2] = literal(c0)\n"
            "    v1: float32[2] = add_(v0, x0)\n"
            "    v2: float32[3] = concat([v1, c1])\n"
            "    return v2");
}

TEST_P(ProxyTest, GuardsAliasingBeforeItWrites) {
  const Value graph = MakeGraph([](const Tensors& x) { return "add_"_op(x[0], x[1]); },
                                {Sequence({2}), Sequence({2})});
  const Tensor base = Sequence({4});
  EXPECT_THAT([&] { Replay(graph, {Part(base, 0, 2), Part(base, 1, 2)}); },
              ThrowsMessage<Error>(HasSubstr("x1 overlaps x0 at a distance of 4 bytes")));
  Replay(graph, {Part(base, 0, 2), Part(base, 2, 2)});
  EXPECT_THAT(Elements(base), ElementsAre(4, 6, 3, 4));
}

TEST_P(ProxyTest, FollowsAnAliasThatNoCallMade) {
  const Value graph = MakeGraph(
      [](const Tensors& x) {
        const Tensor doubled = "add"_op(x[0], x[0]);
        const Tensor alias = Part(doubled, 1, 2);
        alias->keys = doubled->keys;
        return "sum"_op(alias);
      },
      {Sequence({3})});
  EXPECT_THAT(Elements(Replay(graph, {"add"_op(Sequence({3}), 1)})), ElementsAre(14));
}

TEST_P(ProxyTest, AReadIsCheckedOrRefused) {
  for (const Op* read : {&"item"_op, &"read_data"_op}) {
    const auto trace = [&] {
      return MakeGraph(
          [&](const Tensors& x) {
            read->Invoke(x[0]);
            return x[0];
          },
          {Sequence({1})});
    };
    if (GetParam()) {
      EXPECT_THAT(trace, ThrowsMessage<Error>(HasSubstr("not known")));
      continue;
    }
    const Value graph = trace();
    EXPECT_THAT(Elements(Replay(graph, {Sequence({1})})), ElementsAre(1));
    EXPECT_THAT([&] { Replay(graph, {"add"_op(Sequence({1}), 1)}); },
                ThrowsMessage<Error>(HasSubstr("the graph assumes that")));
  }
}

TEST_P(ProxyTest, AStrangersOperatorWithSeveralResultsIsOneNode) {
  const Registrar registrar;
  const KrRegistration made[] = {
      registrar.Define("stranger::fan(Tensor x) -> (Tensor[], Tensor)"),
      RegisterBody(KR_ROLE_RULE, "stranger::fan", nullptr,
                   [](KrCall& call, const KrValue* args, KrValue* results) {
                     const auto like = [&](size_t /*index*/) {
                       const KrTensor* x = args[0].as.tensor;
                       return Value::Adopt(NewResult(call, DTypeOf(x), ShapeOf(x)));
                     };
                     results[0] = Value::List(2, like).Release();
                     results[1] = like(0).Release();
                   }),
      RegisterBody(KR_ROLE_DEVICE, "stranger::fan", "cpu",
                   [](KrCall& /*call*/, const KrValue* args, KrValue* results) {
                     float next = *DataOf<float>(args[0].as.tensor);
                     ForEachTensor({results, 2}, [&](KrTensor* y) { *DataOf<float>(y) = ++next; });
                   })};
  const Value graph = MakeGraph(
      [](const Tensors& x) {
        Results fanned(2);
        const KrValue operand = Borrow(x[0]);
        Check(api->call(api->op_find("stranger::fan"), &operand, 1, fanned.data()));
        return "concat"_op(Borrow({fanned[1], fanned[0].as.items[1]}));
      },
      {Sequence({1})});
  EXPECT_THAT(Elements(Replay(graph, {"add"_op(Sequence({1}), 9)})), ElementsAre(13, 12));
  EXPECT_THAT(StringOf(*Op("proxy::text").Invoke(graph)), HasSubstr("concat([v0_2, v0_1])"));
  for (const KrRegistration registration : made) api->unregister(registration);
}

TEST_P(ProxyTest, ASizeThatDependsOnDataIsAVariableOrAGuard) {
  const Registrar registrar;
  const KrRegistration made[] = {
      registrar.Define("stranger::that_many(Tensor count) -> Tensor", "", KR_OP_DYNAMIC_SHAPE),
      RegisterBody(KR_ROLE_RULE, "stranger::that_many", nullptr,
                   [](KrCall& call, const KrValue* /*args*/, KrValue* results) {
                     KrSize size = 0;
                     Check(api->unknown_size(&call, 0, 9, &size));
                     results[0] = NewResult(call, KR_DTYPE_FLOAT32, SizeVector{size});
                   }),
      RegisterBody(KR_ROLE_DEVICE, "stranger::that_many", "cpu",
                   [](KrCall& /*call*/, const KrValue* args, KrValue* results) {
                     const auto size = static_cast<int64_t>(*DataOf<float>(args[0].as.tensor));
                     Check(api->result_allocate(results[0].as.tensor, &size));
                   })};
  const auto trace = [] {
    return MakeGraph([](const Tensors& x) { return Op("stranger::that_many")(x[0]); },
                     {Sequence({1})});
  };
  const Value graph = trace();
  EXPECT_EQ(Replay(graph, {Sequence({1})})->numel, 1);
  if (GetParam()) {
    EXPECT_EQ(Replay(graph, {"add"_op(Sequence({1}), 2)})->numel, 3);
  } else {
    EXPECT_THAT(ErrorOf(KR_ERROR_GUARD, [&] { Replay(graph, {"add"_op(Sequence({1}), 2)}); }),
                HasSubstr("shape == (1,), but it gave float32[3]"));
  }
  for (const KrRegistration registration : made) api->unregister(registration);
}

TEST_P(ProxyTest, ReplaysOnAnotherDevice) {
  const auto on_toy = [](const Tensor& x) { return Op("transfer")(x, GetDevice("toy")); };
  const Value graph =
      MakeGraph([](const Tensors& x) { return "add"_op(x[0], "literal"_op(Sequence({}))); },
                {on_toy(Sequence({2}))});
  const Tensor result = Replay(graph, {on_toy("add"_op(Sequence({2}), 5))});
  EXPECT_EQ(result->device, GetDevice("toy"));
  EXPECT_THAT(Elements(result), ElementsAre(7, 8));
}

TEST_P(ProxyTest, ALongGraphHoldsTwoValuesAtATime) {
  constexpr int64_t kSize = 1000;
  const Value graph = MakeGraph(
      [](const Tensors& x) {
        Tensor y = x[0];
        for (int i = 0; i < 20'000; ++i) y = "add"_op(y, 1);
        return y;
      },
      {Sequence({kSize})});
  const Tensors inputs = {Sequence({kSize})};
  KrMemoryStats stats{};
  stats.size = sizeof(stats);
  api->memory_reset_peak(api->device_host());
  Check(api->memory_stats(api->device_host(), &stats));
  const uint64_t before = stats.allocated_bytes;
  EXPECT_EQ(Elements(Replay(graph, inputs))[0], 20'001);
  Check(api->memory_stats(api->device_host(), &stats));
  EXPECT_LT(stats.peak_bytes - before, 3 * kSize * sizeof(float));
}

TEST_P(ProxyTest, ThreadsShareAGraph) {
  const Tensor captured = Sequence({1});
  const Value graph = MakeGraph(
      [&](const Tensors& x) { return "concat"_op(ListOf({"add"_op(x[0], captured), x[0]})); },
      {Sequence({1})});
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int t = 0; t < 4; ++t) {
    threads.emplace_back([&graph, t] {
      for (int i = 0; i < 200; ++i) {
        EXPECT_THAT(Elements(Replay(graph, {"add"_op(Sequence({1}), t)})),
                    ElementsAre(t + 2, t + 1));
      }
    });
  }
}

TEST_P(ProxyTest, KeepsAliveOnlyWhatItCaptured) {
  Tensor input = Sequence({2});
  Tensor captured = Sequence({2});
  Tensor refused = Sequence({3});
  const WeakRef<KrStorage> weak[] = {WeakRef(input->storage), WeakRef(captured->storage),
                                     WeakRef(refused->storage)};
  Value graph = MakeGraph(
      [&](const Tensors& x) {
        EXPECT_THROW("add"_op(x[0], refused), Error);
        return "add"_op(x[0], captured);
      },
      {input});
  input = captured = refused = nullptr;
  EXPECT_TRUE(weak[0].expired());
  EXPECT_FALSE(weak[1].expired());
  EXPECT_TRUE(weak[2].expired());
  graph = Value();
  EXPECT_TRUE(weak[1].expired());
}

TEST_P(ProxyTest, ServicesRefuseBadArguments) {
  const Value graph = MakeGraph([](const Tensors& x) { return x[0]; }, {Sequence({1})});
  EXPECT_THAT([&] { Replay(graph, {}); }, ThrowsMessage<Error>(HasSubstr("there are 0")));
  EXPECT_THAT([&] { Op("proxy::node").Invoke(graph, 0); },
              ThrowsMessage<Error>(HasSubstr("no node 0")));
  EXPECT_THAT([&] { Op("proxy::finish").Invoke(graph); },
              ThrowsMessage<Error>(HasSubstr("expected a trace")));
}

Value TraceSymbolicWrite() {
  const Value mode = Op("fake::new_mode").Invoke(true);
  const ModeScope twins(GetKey("fake_twins"), mode->as.object);
  const ModeScope fake(GetKey("fake"), mode->as.object);
  const Tensor example = Sequence({3});
  const Tensor x = Op("fake::symbolic")(mode, example, "x");
  const Value n = Op("fake::symbol").Invoke(mode, 1, "n");
  const Value trace = Op("proxy::new_trace").Invoke(ListOf({}));
  Op("proxy::add_input").Invoke(trace, example, x, "x");
  Op("proxy::add_integer").Invoke(trace, n, "n");
  const ModeScope tracing(GetKey("proxy"), trace->as.object);
  Op("copy_")(x, Op("slice_scatter")(x, 0, Borrow({*n})));
  Op("proxy::set_outputs").Invoke(trace, Borrow({(ShapeOf(x.get())[0] + Size::Of(*n)).AsValue()}));
  return Op("proxy::finish").Invoke(trace);
}

TEST(SymbolicGraphTest, ThreadsRunItAtTheirOwnSizesAfterItsSymbolsHaveGone) {
  const Value graph = TraceSymbolicWrite();
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int64_t n = 0; n < 4; ++n) {
    threads.emplace_back([&graph, n] {
      const Tensor x = Sequence({n + 2});
      const Value outputs = Op("proxy::run").Invoke(graph, Borrow({Borrow(x), kr_int(n)}));
      EXPECT_EQ(outputs->as.items[0].as.i, 2 * n + 2);
      EXPECT_EQ(Elements(x)[n], 0);
      EXPECT_EQ(Elements(x)[n + 1], n + 2);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(, ProxyTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "Fake" : "Real"; });

}  // namespace
}  // namespace keyrail::test
