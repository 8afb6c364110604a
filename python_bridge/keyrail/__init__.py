"""Keyrail: a tensor runtime in which everything but the dispatcher is a plugin."""
# ruff: noqa: F401

from math import e, inf, nan, pi

from keyrail import autograd, fft, library, linalg, nn, random, typing
from keyrail._core import (
    AxisError,
    DataDependentError,
    Device,
    DeviceError,
    DType,
    GuardError,
    Operator,
    PluginError,
    SymBool,
    SymFloat,
    SymInt,
    Tensor,
    asarray,
    bfloat16,
    bool,
    complex64,
    complex128,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    from_dlpack,
    int8,
    int16,
    int32,
    int64,
    shares_storage,
    sym_max,
    sym_min,
    uint8,
    uint16,
    uint32,
    uint64,
)
from keyrail._functions.creation import array, eye, full, linspace, meshgrid
from keyrail._functions.dtypes import can_cast, finfo, iinfo, isdtype, result_type
from keyrail._functions.inspection import __array_api_version__, __array_namespace_info__
from keyrail._functions.manipulation import (
    broadcast_arrays,
    broadcast_shapes,
    concatenate,
    split,
    unstack,
)
from keyrail._functions.padding import pad
from keyrail._functions.products import einsum, tensordot, vecdot
from keyrail._functions.selection import nonzero, where
from keyrail._functions.shorthands import (
    argwhere,
    array_equal,
    atleast_1d,
    atleast_2d,
    diag,
    dot,
    hstack,
    identity,
    isclose,
    nan_to_num,
    outer,
    ravel,
    trace,
    unique,
    vstack,
)
from keyrail._functions.sorting import (
    argsort,
    sort,
    topk,
    unique_all,
    unique_counts,
    unique_inverse,
)
from keyrail._functions.statistics import cumprod, cumsum, std, var
from keyrail._gradients.grad_mode import autocast, enable_grad, is_grad_enabled, no_grad
from keyrail._gradients.transforms import grad, value_and_grad
from keyrail._graphs.graph import Graph, load_graph, no_compile
from keyrail._modes.dispatch_mode import DispatchMode
from keyrail._modes.estimate import estimate
from keyrail._modes.fake import FakeMode, fake_mode
from keyrail._modes.functional import functionalize
from keyrail._modes.report import Estimate
from keyrail._nn.quantized import Quantized, dequantize, quantize
from keyrail._runtime import startup as _startup
from keyrail._runtime.devices import (
    device_stats,
    devices,
    empty_cache,
    fallback_counts,
    get_default_device,
    get_num_threads,
    memory_stats,
    no_fallback,
    reset_peak_memory,
    set_default_device,
    set_num_threads,
    synchronize,
    transfer_stats,
)
from keyrail._runtime.ops import ops
from keyrail._runtime.plugins import Plugin, load_plugin, plugin_mode, plugins
from keyrail._runtime.streams import Event, Stream, current_stream
from keyrail._tensors.symbolic_numbers import assume
from keyrail._tracing.trace import make_graph, primitives
from keyrail._watching.profiling import Profile, profile
from keyrail._watching.verification import Verification, VerificationError, verify
from keyrail._weights.reading import SafetensorsFile, load_safetensors
from keyrail._weights.writing import save_safetensors

__version__ = "0.1.0"

newaxis = None

# It adds the operators whose definitions say "kr", and lists the public names in `__all__`.
# It comes last, since the module behind an entry point may import this package and use it.
_startup.start()
