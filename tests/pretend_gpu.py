"""A pretend `cuda:0` for a machine without one. It is no test on a GPU.

Values are real and computed on the CPU; a tag on each storage says where it is supposed to be. It
refuses what CUDA refuses: mixed devices, NumPy, another device's generator, use after a fork, and a
wait during a graph's capture. It has no real kernels, streams or pinned memory.
"""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
GPU, HOST, UNSETTLED = "gpu", "host", "unsettled"
"""An operator may make a tensor from nothing; the function that called it then says where."""
_READS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NOT_ABOUT_VALUES = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "device"}
_CpuGenerator = torch.Generator


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if tensor.layout == torch.strided else SimpleNamespace()


def _place(tensor):
    return getattr(_storage(tensor), "place", HOST)


def _placed(tensor, place):
    _storage(tensor).place = place
    return tensor


def _tensors_in(*values):
    found = []
    for item in values:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += _tensors_in(*item)
    return found


def _named_place(device):
    return GPU if isinstance(device, int) or torch.device(device).type == "cuda" else HOST


class _AnyGenerator(type(_CpuGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, _CpuGenerator)


class _Generator(_CpuGenerator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        return _CpuGenerator.__new__(cls)

    def __init__(self, device="cpu"):
        self.place = _named_place(device)

    @property
    def device(self):
        return CUDA if self.place == GPU else CPU

    def clone_state(self):
        return self.get_state()

    def graphsafe_set_state(self, state):
        self.set_state(state)


class _Stream:
    def __init__(self, device):
        self.device = device


class _Graph:
    """Repeats the captured operations on the same memory, with none of the Python around them."""

    def __init__(self):
        self.operations, self.done_by_capture = [], True

    def replay(self):
        if self.done_by_capture:
            self.done_by_capture = False
            return
        with torch.no_grad(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for operator, args, kwargs, results in self.operations:
                again = _tensors_in(operator(*args, **kwargs))
                for old, new in zip(results, again, strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


class PretendGpu:
    """`waits` counts the times that the host has waited for it."""

    def __init__(self):
        self.waits, self.graph, self.forbids_waits, self.process = 0, None, False, os.getpid()
        self.generator = _Generator(CUDA)

    def wait(self, why):
        if self.graph is not None:
            raise RuntimeError(f"{why} waits for the device during a capture")
        if self.forbids_waits:
            raise RuntimeError(f"{why} waits for the device")
        self.waits += 1

    @contextmanager
    def capturing(self, graph, **_):
        self.graph = graph
        try:
            yield
        finally:
            self.graph = None

    @contextmanager
    def installed(self):
        stand_ins = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "_lazy_init": lambda: None,
            "get_device_name": lambda *_: "a pretend GPU",
            "get_device_properties": lambda *_: SimpleNamespace(total_memory=8e9, major=9, minor=0),
            "default_generators": (self.generator,),
            "manual_seed_all": self.generator.manual_seed,
            "get_rng_state": lambda *_: self.generator.get_state(),
            "set_rng_state": lambda state, *_: self.generator.set_state(state),
            "synchronize": lambda *_: self.wait("synchronize"),
            "set_sync_debug_mode": lambda mode: setattr(self, "forbids_waits", mode == "error"),
            "device": nullcontext,
            "stream": nullcontext,
            "Stream": _Stream,
            "CUDAGraph": _Graph,
            "graph": self.capturing,
            "is_current_stream_capturing": lambda: self.graph is not None,
        }

        def autocast_on_cpu(autocast, device_type, *args, real=torch.autocast.__init__, **kwargs):
            real(autocast, "cpu", *args, **kwargs)

        with ExitStack() as patches:
            patches.enter_context(mock.patch.multiple(torch.cuda, **stand_ins))
            patches.enter_context(mock.patch.object(torch, "Generator", _Generator))
            patches.enter_context(mock.patch.object(torch.autocast, "__init__", autocast_on_cpu))
            patches.enter_context(_Operators(self))
            patches.enter_context(_Functions(self))
            yield self


class _Operators(TorchDispatchMode):
    """Sees every kernel, those of a backward pass too."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing here is compiled, and the guard against it slows every operation

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.__name__.partition(".")[0]
        if operator.is_view and self.gpu.graph is None:
            return operator(*args, **kwargs)
        given = _tensors_in(*args, *kwargs.values())
        storages = [_storage(tensor) for tensor in given]
        places = [getattr(storage, "place", HOST) for storage in storages]
        if GPU in places:
            self._check(name, args, given, places)
        result = operator(*args, **kwargs)
        results = _tensors_in(result)
        for storage in map(_storage, results):
            is_new = id(storage) not in map(id, storages)
            if GPU in places and (is_new or getattr(storage, "place", HOST) == UNSETTLED):
                storage.place = GPU
            elif is_new and HOST not in places:
                storage.place = getattr(storage, "place", UNSETTLED)  # deepcopy adopts old ones
        if self.gpu.graph is not None and operator.namespace != "profiler":
            # A real graph could draw, but our draws would no longer be keyed by the step.
            assert torch.Tag.nondeterministic_seeded not in operator.tags, operator
            self.gpu.graph.operations.append((operator, args, kwargs, results))
        return result

    def _check(self, name, args, given, places):
        if os.getpid() != self.gpu.process:
            raise RuntimeError(f"{name}: CUDA cannot be used in a forked process")
        if name in _READS or (name == "copy_" and HOST in places and not any(args[2:])):
            self.gpu.wait(name)
        for tensor, place in zip(given, places, strict=True):
            if place != HOST or name == "copy_":
                continue
            is_written = name.endswith("_") and tensor is args[0]
            if name in _INDEXING and tensor.ndim and any(tensor is index for index in args[1]):
                self.gpu.wait("an index on the host")
            elif tensor.ndim or is_written:
                raise RuntimeError(f"{name}: expected all tensors to be on the same device")


class _Functions(TorchFunctionMode):
    """Sees where Python code asks for a tensor to be."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            field = getattr(function.__self__, "__name__", "")
            return (
                answers[field] if field in answers and _place(args[0]) == GPU else function(*args)
            )
        if name in _NOT_ABOUT_VALUES:
            return function(*args, **kwargs)
        if name == "pin_memory":
            return args[0]
        if name in ("to", "cpu", "cuda"):
            return self._moved(name, *args, **kwargs)
        if name in ("numpy", "__array__", "tolist") and _place(args[0]) == GPU:
            if name != "tolist" and not kwargs.get("force"):
                raise TypeError("can't convert a tensor on cuda:0 to NumPy")
            self.gpu.wait(name)
        return self._called(function, name, args, kwargs)

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking = name, None, False
        if name == "to":
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if args and isinstance(args[0], Tensor) and _place(args[0]) == GPU:
                device = CUDA
        if str(device) == "meta":
            return tensor.to(device)
        if device is None or (_named_place(device) == GPU) == (_place(tensor) == GPU):
            return tensor.to(dtype or tensor.dtype, copy=copy)
        if not non_blocking:
            self.gpu.wait("a copy between devices")
        return _placed(tensor.to(dtype or tensor.dtype, copy=True), _named_place(device))

    def _called(self, function, name, args, kwargs):
        given, asked = _tensors_in(*args, *kwargs.values()), kwargs.get("device")
        place = GPU if any(_place(tensor) == GPU for tensor in given) else HOST
        if asked is not None and (place := _named_place(asked)) == GPU:
            kwargs["device"] = CPU
        if (generator := kwargs.get("generator")) and _named_place(generator.device) != place:
            raise RuntimeError(f"{name}: the generator is on another device than the tensor")
        with self._own_generator() if name == "dropout" and place == GPU else nullcontext():
            result = function(*args, **kwargs)
        if name in ("tensor", "as_tensor", "new_tensor") and place == GPU:
            if not isinstance(args[name == "new_tensor"], Tensor):
                self.gpu.wait("a copy between devices")
            asked = asked or CUDA
        if asked is not None and isinstance(result, Tensor):
            shared = any(_storage(result) is _storage(tensor) for tensor in given)
            return _placed(result.clone() if shared and _place(result) != place else result, place)
        for tensor in _tensors_in(result):
            if _place(tensor) == UNSETTLED or name == "__deepcopy__":
                _placed(tensor, place)
        return result

    @contextmanager
    def _own_generator(self):
        hosts_state = torch.default_generator.get_state()
        torch.default_generator.set_state(self.gpu.generator.get_state())
        yield
        self.gpu.generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(hosts_state)
