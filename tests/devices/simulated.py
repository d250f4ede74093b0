"""Devices that exist only as tags on the CPU's storages, with the rules and the limited memory of real ones."""

import sys
import weakref
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
Tensor = torch.Tensor
_MOVES = (Tensor.to, Tensor.cpu)
_CROSSES_DEVICES = (Tensor.copy_, Tensor.data.__set__, torch._has_compatible_shallow_copy_type)
_INDEXES = (Tensor.__getitem__, Tensor.__setitem__)
_NEEDS_THE_CPU = (Tensor.numpy, Tensor.__array__)


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _device_of(tensor):
    with torch._C.DisableTorchFunction():
        if tensor.is_mkldnn:  # it shows no storage
            return CPU
        return getattr(tensor.untyped_storage(), "simulated_device", tensor.device)


def _asked_by_checkpoint():
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_globals["__name__"] == "torch.utils.checkpoint"


def _named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device(device.type, device.index or 0) if device.type in ("cuda", "mps") else device


class SimulatedDevices(TorchFunctionMode):
    """`capacities` gives the bytes of each device by name, such as `cuda:0`.

    It counts the tensors that Python code is handed, and not those that live and die inside one operation.
    """

    def __init__(self, capacities):
        super().__init__()
        self.capacities = {torch.device(name): size for name, size in capacities.items()}
        self.used, self.peak, self.products = Counter(), Counter(), Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func == Tensor.device.__get__ and _asked_by_checkpoint():
            return CPU  # it compares what it saw from inside an operation, where no tag shows
        return self._run(func, args, dict(kwargs or {}))

    def _put(self, tensor, device):
        if device not in self.capacities:
            return tensor
        with torch._C.DisableTorchFunction():
            storage, dtype = tensor.untyped_storage(), tensor.dtype
        if device.type == "mps" and dtype == torch.float64:
            raise TypeError("MPS has no float64")
        if not hasattr(storage, "simulated_device"):
            storage.simulated_device = device
            self.used[device] += storage.nbytes()
            weakref.finalize(storage, self.used.subtract, {device: storage.nbytes()})
            self.peak[device] = max(self.peak[device], self.used[device])
            if self.used[device] > self.capacities[device]:
                raise torch.OutOfMemoryError(f"{device} is out of memory")
        return tensor

    def _move(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            device, dtype = _device_of(args[0]), args[0].dtype
        else:
            given = [*args, kwargs.get("device"), kwargs.get("dtype")]
            dtype = next((value for value in given if isinstance(value, torch.dtype)), tensor.dtype)
            device = next((value for value in given if type(value) in (str, int, torch.device)), _device_of(tensor))
        device = _named(device)
        real = CPU if device in self.capacities else device
        return self._put(tensor.to(real, dtype, copy=copy or device != _device_of(tensor)), device)

    def _common_device(self, func, args, kwargs):
        operands = _tensors((args, kwargs))
        if func in _INDEXES and _device_of(args[0]) != CPU:  # indices may come from the CPU
            indices = [index for index in _tensors(args[1]) if _device_of(index) != CPU]
            operands = [args[0], *indices, *_tensors(args[2:])]
        found = {_device_of(tensor) for tensor in operands if tensor.ndim or _device_of(tensor) != CPU}
        if len(found) > 1 and found & self.capacities.keys():
            raise RuntimeError(f"{func.__name__} got tensors on {', '.join(sorted(map(str, found)))}")
        return next(iter(found), CPU)

    def _run(self, func, args, kwargs):
        if func == Tensor.device.__get__:
            return _device_of(args[0])
        if func == Tensor.is_cpu.__get__:
            return _device_of(args[0]) == CPU
        if func in _MOVES:
            return self._move(*args, **kwargs) if func is Tensor.to else self._move(args[0], CPU)
        if func is Tensor.register_hook:
            device = _device_of(args[0])
            return func(args[0], lambda gradient: args[1](self._put(gradient.clone(), device)))
        if func is Tensor.backward:
            gradient = kwargs.get("gradient")
            self._common_device(func, (args[0], gradient), {})
            with self:  # hooks and recomputed layers run inside it
                return torch.autograd.graph._engine_run_backward(
                    args[:1],
                    (torch.ones_like(args[0]) if gradient is None else gradient,),
                    False,
                    False,
                    (),
                    allow_unreachable=True,
                    accumulate_grad=True,
                )
        if func in _CROSSES_DEVICES:
            return func(*args, **kwargs)

        device = self._common_device(func, args, kwargs)
        if func in _NEEDS_THE_CPU and device != CPU:
            raise TypeError(f"can't convert a tensor on {device} to numpy")
        if kwargs.get("device") is not None:
            device = _named(kwargs["device"])
            kwargs["device"] = CPU if device in self.capacities else device
        if func is torch.nn.functional.linear:
            self.products[device] += 1
        result = func(*args, **kwargs)
        for tensor in _tensors(result):
            self._put(tensor, device)
        return result
