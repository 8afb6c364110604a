#include "plugins/autograd/variable.h"

#include <pthread.h>

#include "keyrail/sdk/format.h"

namespace keyrail::autograd {
namespace {

constexpr char kHiddenWrite[] =
    "cannot record a write to a view that was taken under no_grad(); take the view with recording "
    "on, or write under no_grad() too";

// Owns every attachment of the plugin, for ever.
struct Owner {
  static constexpr char kTypeName[] = "autograd";
};
KrObject* owner = nullptr;
constinit std::mutex attaching;

// A tensor that needs no gradient has no key, so its views are made unseen. If a write gives one of
// them a history, only the storage can bring that to the others.
struct StorageState {
  static constexpr char kTypeName[] = "autograd storage";

  void Visit(KrVisitor visitor, void* context) const {
    const Lock lock = LockGraph();
    if (family) visitor(family.get(), context);
  }

  Object family;
  std::vector<WeakRef<KrObject>> savers;
};

template <typename Target>
Object Attached(Target* target) {
  Value slot = GetAttachment(target, owner);
  return Object::Adopt(slot->tag == KR_OBJECT ? slot.Release().as.object : nullptr);
}

// Of two threads that each want to attach a new T, one does.
template <typename T, typename Target, typename SetUp>
Object AttachOnce(Target* target, const SetUp& set_up) {
  if (Object found = Attached(target)) return found;
  const std::lock_guard lock(attaching);
  if (Object found = Attached(target)) return found;
  Object object = MakeObject<T>();
  set_up(Unwrap<T>(object.get()));
  SetAttachment(target, owner, Borrow(object));
  return object;
}

Object StateOf(KrStorage* storage) {
  return AttachOnce<StorageState>(storage, [](StorageState&) {});
}

bool HasKey(const KrTensor* x) {
  return (__atomic_load_n(&x->keys, __ATOMIC_ACQUIRE) & autograd_key->mask) != 0;
}

void AddKey(KrTensor* x) { __atomic_fetch_or(&x->keys, autograd_key->mask, __ATOMIC_RELEASE); }

void Attach(KrTensor* x, const Object& variable) {
  SetAttachment(x, owner, Borrow(variable));
  AddKey(x);
}

Object FamilyOfStorage(KrStorage* storage) {
  if (!HasFamily(storage)) return nullptr;
  const Object state = StateOf(storage);
  const Lock lock = LockGraph();
  return Unwrap<StorageState>(state.get()).family;
}

Object Join(KrTensor* x, const Object& family, bool as_root) {
  Object object = AttachOnce<Variable>(x, [&](Variable& variable) {
    variable.family = family;
    variable.is_root = as_root;
    if (family && as_root) Family::Of(family).root_variable = WeakRef(ObjectOf(&variable));
  });
  AddKey(x);
  return object;
}

bool CoversStorage(const KrTensor* x) {
  return Known(Size(x->numel) * x->itemsize == Size(x->storage->nbytes)) &&
         (Known(Contiguity(x)) || !RepeatsElements(x->storage, x->layout));
}

// The caller holds the lock.
Family& FamilyOf(Variable& variable, const KrTensor* x) {
  if (variable.family) return Family::Of(variable.family);
  // Views can reach all of the storage, and write to it unless it is a leaf's.
  const Edge& own = variable.history;
  variable.is_root = (own && own.node().is_leaf()) || CoversStorage(x);
  const Region root = variable.is_root ? Region(x) : Region::StorageOf(x);
  const Edge history = variable.is_root || !own ? own : root.Write({}, Region(x), own);
  variable.family = MakeObject<Family>(
      Family{root, false, history, 0, WeakRef(ObjectOf(&variable)), variable.was_alone});
  variable.writes = 0;
  return Family::Of(variable.family);
}

// Whether the edge leads to a leaf that still requires a gradient. The caller holds the lock.
bool IsLiveLeaf(const Edge& edge) {
  if (!edge || !edge.node().is_leaf()) return false;
  const Object variable = edge.node().Observed().receivers.at(0).Lock();
  return variable && Variable::Of(variable).history == edge;
}

// The caller holds the lock.
bool LiesInLeaf(const Variable& variable) {
  return IsLiveLeaf(variable.history) ||
         (variable.family && IsLiveLeaf(Family::Of(variable.family).history));
}

// The caller holds the lock.
void RefuseIfLeaf(const Variable& variable, const KrTensor* x) {
  if (!LiesInLeaf(variable)) return;
  Fail(KR_ERROR_RUNTIME, "cannot change ", FormatType(DTypeOf(x), ShapeOf(x)), ", which is ",
       IsLiveLeaf(variable.history) ? "" : "a view of ",
       "a leaf that requires a gradient; do it under no_grad()");
}

// For a tensor with no variable, whose storage has others on it.
Object StartFamilyOfStorage(KrTensor* x) {
  const bool covers = CoversStorage(x);
  const Object state = StateOf(x->storage);
  const Object family =
      MakeObject<Family>(Family{covers ? Region(x) : Region::StorageOf(x), true, {}});
  {
    const Lock lock = LockGraph();
    Unwrap<StorageState>(state.get()).family = family;
  }
  __atomic_fetch_or(&x->storage->keys, autograd_key->mask | views_key->mask, __ATOMIC_RELEASE);
  return Join(x, family, covers);
}

// Tells each storage which nodes of a history have saved a tensor on it. No node is visited twice.
void NoteSavers(const Edge& history) {
  std::vector<Node*> nodes;
  std::vector<std::pair<Tensor, Node*>> found;
  Lock lock = LockGraph();
  const auto reach = [&](const Edge& edge) {
    if (!edge || edge.node().savers_noted) return;
    nodes.push_back(&edge.node());
    edge.node().savers_noted = true;
  };
  for (reach(history); !nodes.empty();) {
    Node* node = nodes.back();
    nodes.pop_back();
    const auto note = [&](const Tensor& saved) {
      // If nothing else is on the storage, nothing can write to it.
      if (saved && kr_use_count(&saved->storage->object) > 1) found.emplace_back(saved, node);
    };
    for (const Output& output : node->outputs) note(output.saved.alias);
    for (const Input& input : node->inputs) {
      note(input.saved.alias);
      reach(input.edge);
    }
  }
  lock.unlock();
  for (const auto& [saved, node] : found) {
    const Object state = StateOf(saved->storage);
    const Lock relocked = LockGraph();
    std::vector<WeakRef<KrObject>>& savers = Unwrap<StorageState>(state.get()).savers;
    if (savers.size() == savers.capacity()) {
      std::erase_if(savers, [](const WeakRef<KrObject>& saver) { return saver.expired(); });
      savers.reserve(2 * savers.size());
    }
    savers.emplace_back(ObjectOf(node));
  }
}

// What they saved is overwritten, and would keep the storage and its history alive in a cycle.
void DropSavedAliases(KrStorage* storage) {
  const Object state = StateOf(storage);
  std::vector<WeakRef<KrObject>> savers;
  {
    const Lock lock = LockGraph();
    savers.swap(Unwrap<StorageState>(state.get()).savers);
  }
  for (const WeakRef<KrObject>& saver : savers) {
    if (const Object node = saver.Lock()) Node::Of(node.get()).Drop(Saved::kOverwritten, storage);
  }
}

// The caller holds the lock.
void AddReceiver(Variable& variable) {
  std::vector<WeakRef<KrObject>>& receivers = variable.history.node().Observed().receivers;
  if (std::ranges::count(receivers, ObjectOf(&variable), &WeakRef<KrObject>::address) == 0) {
    receivers.emplace_back(ObjectOf(&variable));
  }
}

// A tensor that was alone has views with no variable only if `no_grad` hid them. A recorded write
// to one gives the storage a history, of which the tensor's own knows nothing.
void RefuseHiddenWrites(Variable& variable, KrStorage* storage) {
  const Object of_storage = FamilyOfStorage(storage);
  const Lock lock = LockGraph();
  Family* family = variable.family ? &Family::Of(variable.family) : nullptr;
  Edge& own = family != nullptr ? family->history : variable.history;
  const Edge& written = Family::Of(of_storage).history;
  if (!own || own.node().is_leaf() || !written) return;
  own = Opaque(std::array{own, written}, kHiddenWrite).Add(own.node().outputs[own.output].type);
  (family != nullptr ? family->was_alone : variable.was_alone) = false;
  if (family != nullptr) ++family->writes;
}

// A child must not inherit a lock from a thread that it does not have. Whoever holds one of these
// waits for nothing that the forking thread can hold, such as an interpreter's lock.
void GuardForks() {
  const auto before = [] {
    attaching.lock();
    graph_mutex.lock();
  };
  const auto after = [] {
    graph_mutex.unlock();
    attaching.unlock();
  };
  if (pthread_atfork(before, after, after) != 0) throw std::bad_alloc();
}

}  // namespace

void Variable::Visit(KrVisitor visitor, void* context) const {
  const Lock lock = LockGraph();
  for (KrObject* held : {history.object.get(), family.get(), leaf.get(), AsObject(grad.get())}) {
    if (held != nullptr) visitor(held, context);
  }
}

Edge Variable::SetHistory(Edge edge) {
  std::swap(history, edge);
  if (family) writes = Family::Of(family).writes;
  if (retains_grad && history) AddReceiver(*this);
  return edge;
}

void StartVariables() {
  if (owner != nullptr) return;  // An earlier attempt to load got this far.
  Object made = MakeObject<Owner>();
  GuardForks();
  owner = made.Release();
}

bool HasFamily(const KrStorage* storage) {
  return (__atomic_load_n(&storage->keys, __ATOMIC_ACQUIRE) & autograd_key->mask) != 0;
}

Object FindVariable(KrTensor* x) {
  Object object = HasKey(x) ? Attached(x) : nullptr;
  if (!object) {
    const Object family = FamilyOfStorage(x->storage);
    if (!family || !IsInexact(DTypeOf(x))) return nullptr;
    object = Join(x, family, /*as_root=*/false);
  }
  Variable& variable = Variable::Of(object);
  Edge old;
  Lock lock = LockGraph();
  if (HasFamily(x->storage) &&
      (variable.family ? Family::Of(variable.family).was_alone : variable.was_alone)) {
    lock.unlock();
    RefuseHiddenWrites(variable, x->storage);
    lock.lock();
  }
  if (!variable.IsCurrent()) {
    const Family& family = Family::Of(variable.family);
    old = variable.SetHistory(variable.is_root ? family.history
                                               : family.root.Read(family.history, Region(x)));
  }
  return object;
}

Object VariableOf(KrTensor* x) {
  Object object = FindVariable(x);
  return object ? object : Join(x, nullptr, /*as_root=*/true);
}

Edge HistoryOf(KrTensor* x) {
  const Object object = FindVariable(x);
  if (!object) return {};
  const Lock lock = LockGraph();
  return Variable::Of(object).history;
}

void Track(KrTensor* x, Edge history) {
  const Object object = MakeObject<Variable>();
  Variable::Of(object).was_alone = history && !HasFamily(x->storage);
  Variable::Of(object).history = std::move(history);
  Attach(x, object);
}

void TrackHiddenView(KrTensor* view) {
  const Object object = MakeObject<Variable>();
  Variable::Of(object).is_hidden_view = true;
  Attach(view, object);
}

void TrackView(KrTensor* view, KrTensor* base, Edge history) {
  const Object of_base = FindVariable(base);
  if (!of_base) return;
  const Object object = MakeObject<Variable>();
  Variable& variable = Variable::Of(object);
  {
    const Lock lock = LockGraph();
    variable.family = Object::Share(ObjectOf(&FamilyOf(Variable::Of(of_base), base)));
    variable.is_root = false;
    variable.is_hidden_view = Variable::Of(of_base).is_hidden_view;
    history = variable.SetHistory(std::move(history));
  }
  Attach(view, object);
}

Edge HistoryByPlace(KrTensor* base, const KrLayout& layout) {
  const Object object = VariableOf(base);
  const bool repeats = RepeatsElements(base->storage, base->layout);
  const Region own(base);
  const Region part(base, layout);
  const Lock lock = LockGraph();
  const Variable& variable = Variable::Of(object);
  if (variable.is_root && repeats) {
    Fail(KR_ERROR_NOT_IMPLEMENTED, "cannot record this view of a leaf whose elements overlap");
  }
  if (variable.is_root || own.IsAll()) return own.Read(variable.history, part);
  // It may reach beyond its base. What it shares with the base goes by way of the base's hooks.
  const Family& family = Family::Of(variable.family);
  return family.root.Read(
      repeats ? family.history : family.root.Write(family.history, own, variable.history), part);
}

void PrepareToRelay(KrTensor* x) {
  const Object object = VariableOf(x);
  const Lock lock = LockGraph();
  Variable& variable = Variable::Of(object);
  if (IsLiveLeaf(variable.history)) RefuseIfLeaf(variable, x);
  FamilyOf(variable, x);
}

void FinishRelay(KrTensor* x, Edge history) {
  const Object object = Attached(x);
  const Lock lock = LockGraph();
  Variable::Of(object).is_root = false;
  history = Variable::Of(object).SetHistory(std::move(history));
}

void LeaveFamily(KrTensor* x) {
  if (HasKey(x)) Track(x, {});
}

bool PrepareToWrite(KrTensor* x) {
  Object object = FindVariable(x);
  const bool is_first = !object && kr_use_count(&x->storage->object) == 1;
  if (!object) object = is_first ? VariableOf(x) : StartFamilyOfStorage(x);
  const Lock lock = LockGraph();
  Variable& variable = Variable::Of(object);
  variable.was_alone |= is_first;
  RefuseIfLeaf(variable, x);
  if (variable.is_hidden_view) Fail(KR_ERROR_RUNTIME, kHiddenWrite);
  return variable.family && Family::Of(variable.family).of_storage;
}

void FinishWrite(KrTensor* x, Edge history) {
  const Object object = Attached(x);
  Variable& variable = Variable::Of(object);
  Object root_variable;
  Edge old[2];
  Lock lock = LockGraph();
  if (!variable.family) {
    old[0] = variable.SetHistory(std::move(history));
    return;
  }
  Family& family = Family::Of(variable.family);
  if (!variable.is_root) {
    if (history) history.node().writes_view = true;
    history = family.root.Write(family.history, Region(x), history);
  }
  old[0] = std::exchange(family.history, history);
  ++family.writes;
  // The root cannot wait to be used, since it may retain the gradient that its views pass on.
  root_variable = family.root_variable.Lock();
  if (root_variable) {
    Variable& root = Variable::Of(root_variable);
    if (root.is_root && root.family.get() == variable.family.get())
      old[1] = root.SetHistory(history);
  }
  if (!family.of_storage) return;
  lock.unlock();
  NoteSavers(history);
  DropSavedAliases(x->storage);
}

bool IsView(KrTensor* x) {
  const Object object = FindVariable(x);
  const Lock lock = LockGraph();
  return object && !Variable::Of(object).is_root;
}

bool LiesInLeaf(KrTensor* x) {
  const Object object = FindVariable(x);
  const Lock lock = LockGraph();
  return object && LiesInLeaf(Variable::Of(object));
}

void SetRequiresGrad(KrTensor* x, bool requires_grad) {
  if (const Edge history = HistoryOf(x); static_cast<bool>(history) == requires_grad) {
    return;
  } else if (history && !history.node().is_leaf()) {
    Fail(KR_ERROR_RUNTIME, "only a leaf can stop requiring a gradient, and this is a result of ",
         history.node().name(), "; use detach()");
  }
  if (const Kind kind = KindOf(DTypeOf(x)); kind != Kind::kFloat) {
    Fail(kind == Kind::kComplex ? KR_ERROR_NOT_IMPLEMENTED : KR_ERROR_TYPE,
         "only real floating-point tensors have gradients, not ", DTypeName(DTypeOf(x)), " ones");
  }
  const Object object = VariableOf(x);
  Variable& variable = Variable::Of(object);
  Object old_family;
  const Lock lock = LockGraph();
  if (!variable.leaf) {
    variable.tensor = WeakRef(x);
    variable.leaf = MakeObject<Node>(nullptr, Rule());
    Node::Of(variable.leaf.get()).outputs.push_back({Type(x), {}});
    Node::Of(variable.leaf.get()).Observed().receivers.emplace_back(object.get());
  }
  old_family = std::move(variable.family);
  variable.is_root = true;
  variable.is_hidden_view = false;
  variable.history = requires_grad ? Edge{variable.leaf} : Edge();
}

void RetainGrad(KrTensor* x) {
  const Object object = VariableOf(x);
  Variable& variable = Variable::Of(object);
  const Lock lock = LockGraph();
  AddReceiver(variable);
  variable.retains_grad = true;
  variable.tensor = WeakRef(x);
}

Tensor GradOf(KrTensor* x) {
  const Object variable = FindVariable(x);
  const Lock lock = LockGraph();
  return variable ? Variable::Of(variable).grad : nullptr;
}

void AssignGrad(KrTensor* x, Tensor grad) {
  const Object variable = grad ? VariableOf(x) : FindVariable(x);
  const Lock lock = LockGraph();
  if (variable) std::swap(Variable::Of(variable).grad, grad);
}

void Accumulate(const Object& object, Tensor gradient, bool in_place, bool owned) {
  // Taking the sum out, and putting it back if nobody else has, lets threads add at once.
  Tensor& slot = Variable::Of(object).grad;
  for (;; owned = true) {
    Lock lock = LockGraph();
    if (owned && !slot) {  // NOLINT(bugprone-use-after-move): a move leaves it null.
      slot = std::move(gradient);
      return;
    }
    Tensor sum = std::move(slot);
    lock.unlock();
    try {
      if (!sum) {
        gradient = Owned(std::move(gradient));
      } else {
        const bool writes = in_place && (sum->flags & KR_TENSOR_READ_ONLY) == 0;
        gradient = (writes ? "add_"_op : "add"_op)(sum, gradient);
      }
    } catch (const std::exception&) {
      lock.lock();
      if (!slot) slot = std::move(sum);
      throw;
    }
  }
}

}  // namespace keyrail::autograd
