#include "core/testing/host.h"

#include "keyrail/sdk/element.h"

namespace keyrail::test {
namespace {

class Host : public testing::Environment {
  void SetUp() override {
    api = keyrail_get_api(KR_ABI_VERSION);
    Check(api->plugin_load_default());
    for (int i = 0; api->plugin_at(i) != nullptr; ++i) {
      ASSERT_EQ(api->plugin_at(i)->error, nullptr) << api->plugin_at(i)->error;
    }
  }
};

[[maybe_unused]] const testing::Environment* const kHost =
    testing::AddGlobalTestEnvironment(new Host);

struct Token {
  static constexpr char kTypeName[] = "token";
};

}  // namespace

Tensor Sequence(const SizeVector& shape, KrDType dtype) {
  Tensor tensor = NewTensor(api->device_host(), MakeLayout(dtype, shape));
  for (int64_t i = 0; i < tensor->numel; ++i) {
    StoreElement(kr_int(i + 1), dtype, DataOf<char>(tensor.get()) + i * tensor->itemsize);
  }
  return tensor;
}

std::vector<double> Elements(const Tensor& tensor) {
  const Tensor dense = Op("read_data")(tensor);
  std::vector<double> elements(dense->numel);
  for (int64_t i = 0; i < dense->numel; ++i) {
    const char* address = DataOf<char>(dense.get()) + i * dense->itemsize;
    elements[i] = NumberAs<double>(*LoadElement(DTypeOf(dense.get()), address));
  }
  return elements;
}

std::vector<int64_t> Numbers(Sizes sizes) { return {sizes.raw(), sizes.raw() + sizes.size()}; }

std::string ErrorOf(KrErrorCode code, const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), code) << error.Text();
    return error.Text();
  }
  ADD_FAILURE() << "no error was thrown";
  return "";
}

KrRegistration RegisterBody(KrKernelDef def, KernelBody body) {
  def.data = new KernelBody(std::move(body));
  def.destroy = [](void* data) { delete static_cast<KernelBody*>(data); };
  def.kernel = [](KrCall* call, const KrValue* args, KrValue* results) {
    return Protect([&] { (*static_cast<KernelBody*>(call->data))(*call, args, results); });
  };
  return Registrar().Register(def);
}

KrRegistration RegisterBody(KrRole role, const char* op, const char* target, KernelBody body) {
  KrKernelDef def{};
  def.role = role;
  def.op = op;
  def.target = target;
  def.num_args = KR_ALL_ARGS;
  return RegisterBody(def, std::move(body));
}

Object NewToken() { return MakeObject<Token>(); }

}  // namespace keyrail::test
