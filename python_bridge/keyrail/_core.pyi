"""The extension module, with the methods that keyrail._tensors.methods adds to its Tensor.

The build declares the rest in `OperatorMethods`: those that are operators, such as `sum` and `+`,
and those whose Python source has the types.
"""

from builtins import bool as _bool
from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from types import EllipsisType, ModuleType
from typing import Any, Self, SupportsIndex, TypeAlias, TypeVar, final, overload

from keyrail._gradients.history import Node
from keyrail._operators import OperatorMethods
from keyrail.typing import ArrayLike, DeviceLike, DTypeLike, Shape, SupportsDLPack

_Index: TypeAlias = SupportsIndex | slice | EllipsisType | ArrayLike | None
_Subclass = TypeVar("_Subclass", bound=Tensor)
_PluginRecord: TypeAlias = tuple[str, str, str | None]

class AxisError(ValueError, IndexError):
    """An axis is out of range."""

class LinAlgError(ValueError):
    """A matrix does not suit the operation."""

class PluginError(RuntimeError):
    """A plugin was refused, or misbehaved."""

class DeviceError(RuntimeError):
    """A device is missing, or cannot do this."""

class GuardError(RuntimeError):
    """A graph's inputs are not what it was traced for."""

class DataDependentError(RuntimeError):
    """The program needs values that a mode does not have."""

@final
class DType:
    """The type of a tensor's elements."""
    @property
    def name(self) -> str:
        """Such as "float32"."""
    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
    @property
    def kind(self) -> str:
        """ "b", "u", "i", "f" or "c", as in NumPy."""
    @property
    def char(self) -> str:
        """The `char` of NumPy's dtype of the same name."""
    @property
    def type(self) -> Any:
        """The `type` of NumPy's dtype of the same name."""

bool: DType
int8: DType
int16: DType
int32: DType
int64: DType
uint8: DType
uint16: DType
uint32: DType
uint64: DType
float8_e4m3fn: DType
float8_e5m2: DType
float16: DType
bfloat16: DType
float32: DType
float64: DType
complex64: DType
complex128: DType

@final
class Device:
    """A device, such as "cpu" or "cuda:1". It can be named even if it is not present."""
    def __new__(cls, label: DeviceLike, /) -> Self: ...
    @property
    def type(self) -> str:
        """The kind of device, such as "cuda"."""
    @property
    def index(self) -> int:
        """Which one of its kind it is."""

@final
class Operator:
    """An operator of the registry. Find one in `keyrail.ops`."""
    @property
    def name(self) -> str:
        """Such as "add", "add.out" or "demo::square"."""
    @property
    def schema(self) -> str:
        """Its arguments and results, as text."""
    @property
    def doc(self) -> str | None:
        """What it does."""
    @property
    def plugin(self) -> str | None:
        """The plugin that defines it."""
    @property
    def tags(self) -> frozenset[str]:
        """What modes know of it, such as "pointwise"."""
    @property
    def mutates(self) -> _bool:
        """Whether it changes an argument."""
    @property
    def is_view(self) -> _bool:
        """Whether it gives a view."""
    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of its arguments, in order."""
    @property
    def kernels(self) -> list[tuple[str, str | None, str | None]]:
        """The role, the device or key, and the plugin of each of its kernels."""
    def attribute(self, name: str, /) -> Any:
        """What a plugin has attached under this name, or None."""
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Any argument may be passed by position, in schema order."""
    def __getattr__(self, form: str) -> Operator:
        """Another form, such as `out` or `pure`."""

# They are not subclasses of these, but they act as if they were, to `isinstance` too.
@final
class SymInt(int):
    """An int that stands for a size, an argument or an element."""
    @property
    def hint(self) -> int | None:
        """Its value now, with no guard; None if data decides."""
    def specialize(self) -> int:
        """Its value now, as a plain number, with a guard on it."""

@final
class SymBool(int):
    """A condition on SymInts. A branch on it records a guard."""
    @property
    def hint(self) -> _bool | None:
        """Its value now, with no guard; None if data decides."""
    def specialize(self) -> _bool:
        """Its value now, as a plain number, with a guard on it."""

@final
class SymFloat(float):
    """A float that is computed from SymInts."""
    @property
    def hint(self) -> float | None:
        """Its value now, with no guard; None if data decides."""
    def specialize(self) -> float:
        """Its value now, as a plain number, with a guard on it."""

@final
class Object:
    """An object that only a plugin's services can look into. It compares by identity."""
    @property
    def type_name(self) -> str:
        """What its plugin calls it."""

class Tensor(OperatorMethods):
    """An n-dimensional array on a device."""
    @staticmethod
    def make_wrapper(
        cls: type[_Subclass],
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        storage_offset: int | None = None,
        *,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
        requires_grad: _bool = False,
    ) -> _Subclass:
        """An instance of `cls` with this layout and no data. Its operators go to the class."""
    def as_subclass(self, cls: type[_Subclass]) -> _Subclass:
        """A view of all of it that is an instance of `cls`. `kr.Tensor` gives a plain one."""
    @classmethod
    def __keyrail_dispatch__(cls, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs the operator on the tensors themselves, as if they were plain. For `super()`."""
    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
    @property
    def ndim(self) -> int:
        """The number of axes."""
    @property
    def size(self) -> int:
        """The number of elements."""
    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
    @property
    def nbytes(self) -> int:
        """The bytes in all the elements."""
    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in bytes."""
    @property
    def dtype(self) -> DType:
        """The type of the elements."""
    @property
    def device(self) -> Device:
        """Where the elements are."""
    @property
    def readonly(self) -> _bool:
        """Whether writes are refused."""
    @property
    def is_fake(self) -> _bool:
        """Whether fake mode made it, with no data."""
    @property
    def requires_grad(self) -> _bool:
        """Whether backward passes reach it."""
    @requires_grad.setter
    def requires_grad(self, value: _bool) -> None: ...
    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that it has collected, or None."""
    @grad.setter
    def grad(self, value: Tensor | None) -> None: ...
    @property
    def is_leaf(self) -> _bool:
        """Whether no recorded call gave it its value."""
    @property
    def retains_grad(self) -> _bool:
        """Whether `retain_grad` was called."""
    @property
    def grad_fn(self) -> Node | None:
        """The node of the call that gave it its value, or None."""
    def requires_grad_(self, requires_grad: _bool = True) -> Self:
        """Makes it a leaf whose `grad` collects gradients, or stops that. Returns it."""
    @property
    def is_cpu(self) -> _bool:
        """Whether it is on the CPU. Each loaded kind of device has such a property."""
    @property
    def is_cuda(self) -> _bool: ...
    @property
    def is_mtia(self) -> _bool: ...
    @property
    def is_opencl(self) -> _bool: ...
    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
    @property
    def real(self) -> Tensor:
        """A view of the real parts."""
    @real.setter
    def real(self, value: ArrayLike) -> None: ...
    @property
    def imag(self) -> Tensor:
        """A view of the imaginary parts; read-only zeros for a real dtype."""
    @imag.setter
    def imag(self, value: ArrayLike) -> None: ...
    def stride(self) -> tuple[int, ...]:
        """The step along each axis, in elements."""
    def storage_offset(self) -> int:
        """How many elements into its storage it starts."""
    def is_contiguous(self) -> _bool:
        """Whether it is row-major with no gaps."""
    def tolist(self) -> Any:
        """The elements, as nested lists of Python numbers."""
    def to(
        self, device: DeviceLike | DTypeLike | None = None, dtype: DTypeLike | None = None
    ) -> Tensor:
        """The tensor on that device or with that dtype; itself if nothing changes."""
    def view(self, dtype: DTypeLike | Shape, *sizes: SupportsIndex) -> Tensor:
        """A view of the same bytes as another dtype; or, as in PyTorch, in another shape."""
    def __divmod__(self, other: ArrayLike, /) -> tuple[Tensor, Tensor]: ...
    def __rdivmod__(self, other: ArrayLike, /) -> tuple[Tensor, Tensor]: ...
    def __lt__(self, other: ArrayLike, /) -> Tensor: ...
    def __le__(self, other: ArrayLike, /) -> Tensor: ...
    def __gt__(self, other: ArrayLike, /) -> Tensor: ...
    def __ge__(self, other: ArrayLike, /) -> Tensor: ...
    def __eq__(self, other: object, /) -> Tensor: ...  # type: ignore[override]
    def __ne__(self, other: object, /) -> Tensor: ...  # type: ignore[override]
    def __neg__(self) -> Tensor: ...
    def __pos__(self) -> Tensor: ...
    def __abs__(self) -> Tensor: ...
    def __invert__(self) -> Tensor: ...
    def __copy__(self) -> Tensor: ...
    def __bool__(self) -> _bool: ...
    def __int__(self) -> int: ...
    def __float__(self) -> float: ...
    def __complex__(self) -> complex: ...
    @overload
    def __round__(self, ndigits: None = None) -> int: ...
    @overload
    def __round__(self, ndigits: int) -> Tensor: ...
    def __index__(self) -> int: ...
    def __len__(self) -> int: ...
    def __hash__(self) -> int: ...
    def __iter__(self) -> Iterator[Tensor]: ...
    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __contains__(self, value: ArrayLike, /) -> _bool: ...
    def __getitem__(self, index: _Index | tuple[_Index, ...], /) -> Tensor: ...
    def __setitem__(self, index: _Index | tuple[_Index, ...], value: ArrayLike, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __array__(self, dtype: Any = None, copy: _bool | None = None) -> Any: ...
    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any: ...
    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: _bool | None = None,
    ) -> Any: ...

def asarray(
    obj: ArrayLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
    copy: _bool | None = None,
) -> Tensor:
    """A tensor from an array, a buffer, a number or nested sequences.

    It shares memory where it can, unless `copy` is True. If `copy` is False, it must.
    """

def from_dlpack(
    x: SupportsDLPack, /, *, device: DeviceLike | None = None, copy: _bool | None = None
) -> Tensor:
    """A tensor that shares the memory of another library's array."""

def shares_storage(a: Tensor, b: Tensor, /) -> _bool:
    """Whether two tensors are views of one storage, or of imported memory that overlaps."""

# The rest is for the package's own modules. None stands for the default device.

class Setting:
    """A context manager that Ctrl-C cannot leave half done."""

    def _keyrail_changes(self) -> tuple[Any, tuple[tuple[Any, Any], ...]]:
        """A subclass gives what `__enter__` returns, and the changes to make, in order.

        `(key, instance)` pushes a mode, and `(key, None)` suspends all on that key.
        `(switch, value)` calls a function in C that returns the earlier value.
        """

    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

def sym_min(a: int, b: int, /) -> int:
    """min(a, b), with no guard if they are symbolic ints."""

def sym_max(a: int, b: int, /) -> int:
    """max(a, b), with no guard if they are symbolic ints."""

def assume(condition: object, /) -> _bool: ...
def read_bytes(x: Tensor, /) -> bytearray: ...
def row_major_bytes(x: Tensor, may_share: _bool, /) -> Tensor | bytearray | bytes: ...
def adopt_bytes(data: bytearray, /) -> Tensor | None: ...
def find_op(name: str, /) -> Operator | None: ...
def list_ops() -> list[Operator]: ...
def list_keys() -> list[str]: ...
def make_function(op: str, module: str, /) -> Callable[..., Any]: ...
def make_shortcut(op: str, module: str, general: Callable[..., Any], /) -> Callable[..., Any]: ...
def make_method(op: str, name: str, variadic: _bool, /) -> None: ...
def mode_push(key: str, instance: Object, /) -> None: ...
def mode_pop(key: str, instance: Object, /) -> None: ...
def mode_top(key: str, /) -> Object | None: ...
def capture_context() -> Object: ...
def restore_context(context: Object, /) -> None: ...
def hold(obj: object, /) -> Object: ...
def held(holder: Object, /) -> Any: ...
def define(schema: str, doc: str, tags: Sequence[str], derive: int, /) -> Operator: ...
def describe_op(op: Operator, /) -> tuple[Operator | None, int, tuple[str | None, ...]]: ...
def register_kernel(
    op: Operator, role: str, target: str | None, function: Callable[..., Any], /
) -> int: ...
def register_attribute(op: Operator, name: str, value: object, /) -> int: ...
def unregister(registration: int, /) -> None: ...
def unknown_size(min: int, max: int, /) -> int: ...
def dispatch_tables_built() -> int: ...
def new_shell(
    shape: Sequence[int],
    strides: Sequence[int] | None,
    offset: int | None,
    dtype: DTypeLike,
    device: DeviceLike,
    /,
) -> Tensor:
    """A tensor with no data."""

def bind_subclass(cls: type[_Subclass], tensor: Tensor, traits: int, /) -> _Subclass:
    """A new instance, which from now on is that very tensor's object."""

def traits(tensor: Tensor, /) -> int: ...
def take_layout(tensor: Tensor, shell: Tensor, /) -> None: ...
def are_unshared(tensors: list[Tensor], /) -> _bool:
    """Whether nothing but the list holds its tensors, or their storages."""

def call_plainly(function: Callable[..., Any], args: Sequence[Any], /) -> Any:
    """Calls it with no operator going to a subclass."""

def count_traces(begins: _bool, /) -> None:
    """Getters tell a trace what they are asked only while some trace is under way."""

def overheard(
    service: Operator, listener: Callable[[Tensor, Any], None], /
) -> Callable[[Tensor], Any]:
    """A getter that calls the service, and during any trace also `listener(x, answer)`."""

def watch(tensor: Tensor, /) -> None:
    """Shows it to the cycle collector, since its tensor may now lead back to Python."""

def load_plugin(path: str | PathLike[str], /) -> _PluginRecord: ...
def list_plugins() -> list[_PluginRecord]: ...
def list_devices() -> list[Device]: ...
def list_device_types() -> list[str]: ...
def resolve_device(device: DeviceLike | None, /) -> Device: ...
def set_default_device(device: DeviceLike | None, /) -> None: ...
def synchronize(device: DeviceLike | None, /) -> None: ...
def device_stats(device: DeviceLike | None, /) -> list[tuple[str, int | float | str]]: ...
def memory_stats(device: DeviceLike | None, /) -> dict[str, int]: ...
def transfer_stats(device: DeviceLike | None, reset: _bool, /) -> dict[str, int]: ...
def reset_peak_memory(device: DeviceLike | None, /) -> None: ...
def empty_cache(device: DeviceLike | None, /) -> None: ...
def fallback_counts(device: DeviceLike | None, reset: _bool, /) -> list[list[Any]]: ...
def announce_fallback(device: DeviceLike | None, name: str, /) -> None: ...
def allow_fallback(allowed: _bool, /) -> _bool: ...
def new_stream(device: DeviceLike | None, /) -> Object: ...
def current_stream(device: DeviceLike | None, /) -> Object: ...
def set_stream(stream: Object, /) -> Object: ...
def wait_event(stream: Object, event: Object, /) -> None: ...
def record_event(stream: Object, timed: _bool, /) -> Object: ...
def event_done(event: Object, /) -> _bool: ...
def elapsed_time(start: Object, end: Object, /) -> float: ...
def synchronize_event(event: Object, /) -> None: ...
def close_releases() -> None: ...
def restart_releases() -> None: ...
