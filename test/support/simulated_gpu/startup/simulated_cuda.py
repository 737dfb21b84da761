"""Load the simulated GPU, and supply the parts of `torch.cuda` that a CPU build lacks.

Where it can, this replaces only the compiled functions under `torch.cuda`, so that torch's own
code for starting CUDA and for seeding it runs.
"""

import ctypes
import os
import types

import torch

library = ctypes.PyDLL(os.environ["SIMULATED_GPU_LIBRARY"])
library.wrap_default_generator.restype = ctypes.py_object
library.set_capacity.argtypes = [ctypes.c_int64]
for _getter in (library.get_allocated, library.get_peak, library.get_capacity):
    _getter.restype = ctypes.c_int64
library.register_kernels()

_n_devices = int(os.environ.get("CUDA_VISIBLE_DEVICES", "0") not in ("", "-1"))
_forks = []  # It has an entry in a fork of a process that has started CUDA.
_properties = types.SimpleNamespace(
    name="Simulated GPU",
    major=8,
    minor=0,
    total_memory=library.get_capacity(),
    multi_processor_count=108,
)
_gates = torch.library.Library("aten", "IMPL", "AutogradCUDA")


def _start():
    if not _n_devices:
        raise RuntimeError("No CUDA GPUs are available")
    os.register_at_fork(after_in_child=lambda: _forks.append(None))
    torch.cuda.default_generators = (library.wrap_default_generator(),)


def set_capacity(n_bytes):
    _properties.total_memory = n_bytes
    library.set_capacity(n_bytes)


def _get_memory(device=None):
    torch.cuda.init()
    return library.get_capacity() - library.get_allocated(), library.get_capacity()


class _Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, device=None, **options):
        return super().__new__(cls, "cuda")


class _Event(torch.Event):
    def __new__(cls, *options, **named_options):
        return super().__new__(cls, "cuda")


def _refuse_graphs(*arguments, **options):
    raise RuntimeError("the simulated GPU has no CUDA graphs")


def _make_storage(cls, *arguments, **options):
    device = options.get("device")
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *arguments, **options)
    return torch.empty(arguments or 0, dtype=torch.uint8, device=device).untyped_storage()


def _add_bias(gates, bias):
    return gates if bias is None else gates + bias


@torch.library.impl(_gates, "_thnn_fused_gru_cell")
def _apply_gru_gates(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = _add_bias(from_input, input_bias), _add_bias(from_hidden, hidden_bias)
    reset, update, _ = (x + h).sigmoid().chunk(3, -1)
    new = (x.chunk(3, -1)[2] + reset * h.chunk(3, -1)[2]).tanh()
    return new + update * (hidden - new), hidden.new_empty(0)


@torch.library.impl(_gates, "_thnn_fused_lstm_cell")
def _apply_lstm_gates(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _add_bias(from_input, input_bias) + _add_bias(from_hidden, hidden_bias)
    write, keep, new, read = gates.chunk(4, -1)
    cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
    return read.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


# What a traced call may reach is built in, as in torch. The tracer would observe a Python function.
vars(torch._C).update(
    _cuda_init=_start,
    _cuda_getDeviceCount=_n_devices.__int__,
    _cuda_getDevice=(0).__int__,
    _cuda_setDevice=lambda index: None,
    _cuda_synchronize=lambda: library.synchronize(),
    _cuda_emptyCache=lambda: None,
    _cuda_getCurrentRawStream=lambda index: 0,
    _cuda_getArchFlags=lambda: "sm_80",
)
vars(torch.cuda).update(
    _cudart=types.ModuleType("cudart"),
    _is_in_bad_fork=_forks.__len__,
    _exchange_device=lambda index: min(index, 0),
    _maybe_exchange_device=lambda index: min(index, 0),
    _get_device_properties=[_properties].__getitem__,
    is_current_stream_capturing=False.__bool__,
    mem_get_info=_get_memory,
    memory_allocated=lambda device=None: library.get_allocated(),
    memory_reserved=lambda device=None: library.get_allocated(),
    max_memory_allocated=lambda device=None: library.get_peak(),
    reset_peak_memory_stats=lambda device=None: library.reset_peak(),
    Stream=_Stream,
    Event=_Event,
    current_stream=_Stream,
    default_stream=_Stream,
    set_stream=lambda stream: None,
    CUDAGraph=_refuse_graphs,
)
torch.backends.cudnn.enabled = False
torch.UntypedStorage.__new__ = _make_storage
