"""Training steps on torch's fake tensors, which have a shape and a device, and no values.

An operation on tensors of two devices fails as it would on a GPU. One that needs values is a place
where the CPU would wait for the GPU, and is noted. To answer it, whatever follows from the batch
alone is also computed on the CPU. The rest gets a made-up answer. Without a driver,
torch runs no autograd on CUDA, so the device is a backend of our own. What is done only for the
device type "cuda" is therefore not checked.
"""

import collections
import contextlib
import functools
import traceback
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils import backend_registration as backends
from torch.utils._python_dispatch import TorchDispatchMode

import robowb
from robowb.base.signals import StopRequest
from robowb.engine.distributed import Ranks
from robowb.engine.method_data import PreparedMethod
from robowb.engine.step import Learner
from robowb.experiment.preflight import options_for_machine

aten = torch.ops.aten


class _Backend(backends._DummyBackendModule):
    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16]


@functools.cache
def fake_device() -> torch.device:
    """It stays registered for as long as the process lives."""
    backends._setup_privateuseone_for_python_backend("fakegpu", _Backend())
    # Else `torch.tensor(..., device=...)` would go past the dispatcher.
    torch._C._set_only_lift_cpu_tensors(True)
    return torch.device("fakegpu", 0)


def _is_fake(value: Any) -> bool:
    device = value.device if isinstance(value, Tensor) else value
    return isinstance(device, torch.device) and device.type == fake_device().type


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool


def _twin(value: Any) -> Any:
    """The same on the CPU. A fake tensor may have none, and is then left as it is."""
    if not _is_fake(value):
        return value
    return getattr(value, "twin", value) if isinstance(value, Tensor) else torch.device("cpu")


def _read(tensor: Tensor) -> Tensor:
    known: Tensor = _twin(tensor)
    return torch.ones(tensor.shape, dtype=tensor.dtype) if _is_fake(known) else known


def _is_download(func: Any, args: Any, kwargs: Any) -> bool:
    return func is aten._to_copy.default and not _is_fake(kwargs.get("device") or args[0])


def _waits(func: Any, args: Any, kwargs: Any) -> bool:
    if func is aten._to_copy.default:
        uploads = not _is_fake(args[0]) and not kwargs.get("non_blocking")
        return uploads or _is_download(func, args, kwargs)
    if func is aten.copy_.default:
        return args[0].device != args[1].device and not any(args[2:])
    if func is aten.index.Tensor:
        return any(own is not None and (_is_mask(own) or not _is_fake(own)) for own in args[1])
    return func is aten._local_scalar_dense.default or torch.Tag.dynamic_output_shape in func.tags


class Waits(TorchDispatchMode):
    """Counts the waits, by the last line outside torch that led to each."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.places = collections.Counter[str]()
        self.computes = False
        self._fake = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    def _note(self) -> None:
        frames = traceback.extract_stack()
        own = [f for f in frames if "/torch/" not in f.filename and f.filename != __file__][-1]
        self.places[f"{'/'.join(own.filename.split('/')[-2:])}:{own.lineno}"] += 1

    def _uploaded(self, real: Tensor) -> Tensor:
        how = {"device": fake_device(), "non_blocking": True}
        fake: Tensor = self.__torch_dispatch__(aten._to_copy.default, (), (real,), how)
        return fake

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(map(_is_fake, pytree.tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        if _waits(func, args, kwargs):
            self._note()
        if func is aten._local_scalar_dense.default or _is_download(func, args, kwargs):
            return func(_read(args[0]), **kwargs)
        if func is aten._fused_sgd_.default:  # torch has no fake of it
            return None
        if func is aten.index.Tensor:
            places = (_read(i).nonzero().T if _is_mask(i) else [i] for i in args[1])
            args = (args[0], [own for some in places for own in some])
        elif torch.Tag.dynamic_output_shape in func.tags:
            found = func(*pytree.tree_map_only(Tensor, _read, args), **kwargs)
            return pytree.tree_map_only(Tensor, self._uploaded, found)
        twins = pytree.tree_map(_twin, (args, kwargs))
        if func is aten._to_copy.default and not _is_fake(args[0]):
            args = (self._fake.from_tensor(args[0].detach()),)
        with self._fake:
            result = func(*args, **kwargs)
        made = [own for own in pytree.tree_leaves(result) if isinstance(own, Tensor)]
        if self.computes and not any(map(_is_fake, pytree.tree_leaves(twins))):
            for fake, real in zip(
                made, pytree.tree_leaves(func(*twins[0], **twins[1])), strict=False
            ):
                vars(fake)["twin"] = real
        else:
            for fake in made:
                vars(fake).pop("twin", None)
        return result


def waits_in_a_step(method: robowb.Method, **given: Any) -> collections.Counter[str]:
    """Do two updates, and return where the second waits."""
    prepared = PreparedMethod(method)
    options = options_for_machine(prepared.method.defaults(given) | given | {"device": "cpu"})
    learner = Learner(prepared, options, Ranks(torch.device("cpu")))
    with contextlib.closing(learner.training_batches(0)) as loaded:
        batches = [next(loaded), next(loaded)]
    learner.ranks = Ranks(device := fake_device())
    waits = Waits()
    with waits, torch.autograd.set_multithreading_enabled(False):
        learner.model.to(device)
        waits.computes = True
        for number, batch in enumerate(batches, start=1):
            waits.places.clear()
            learner.update(learner.step_at(number), batch.to(device), StopRequest())
    return waits.places
