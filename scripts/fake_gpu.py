"""Training steps on torch's fake CUDA tensors, which have a shape and a device, and no values.

An operation on tensors of two devices fails as it would on a GPU. One that needs values is a place
where the CPU would wait for the GPU: it is noted, and gets a made-up answer.
"""

import collections
import contextlib
import traceback
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import robowb
from robowb.base.stopping import StopRequest
from robowb.engine.learner import Learner
from robowb.engine.planning import options_for_machine
from robowb.engine.prepared import Prepared
from robowb.engine.ranks import Ranks

aten, GPU = torch.ops.aten, torch.device("cuda", 0)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool


def _all_true(mask: Tensor) -> list[Tensor]:
    return [mask.new_zeros(mask.numel(), dtype=torch.long) for _ in range(mask.ndim)]


class Waits(TorchDispatchMode):
    """Counts the waits, by the last line outside torch that led to each."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.places = collections.Counter[str]()

    def _note(self) -> None:
        frames = traceback.extract_stack()
        own = [f for f in frames if "/torch/" not in f.filename and f.filename != __file__][-1]
        self.places[f"{'/'.join(own.filename.split('/')[-2:])}:{own.lineno}"] += 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten._local_scalar_dense.default and args[0].is_cuda:
            self._note()
            return torch.finfo(args[0].dtype).eps if args[0].is_floating_point() else True
        if func is aten.index.Tensor and any(_is_mask(own) and own.is_cuda for own in args[1]):
            self._note()
            indices = [i for own in args[1] for i in (_all_true(own) if _is_mask(own) else [own])]
            return func(args[0], indices)
        result = func(*args, **kwargs)
        if func is aten._to_copy.default or func is aten.copy_.default:
            source = args[-1] if func is aten._to_copy.default else args[1]
            queued = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
            if source.device != result.device and not (queued and result.is_cuda):
                self._note()
        return result


def waits_in_a_step(method: robowb.Method, **given: Any) -> collections.Counter[str]:
    """Do two updates, and return where the second waits."""
    prepared = Prepared(method)
    options = options_for_machine(prepared.method.defaults(given) | given | {"device": "cpu"})
    learner = Learner(prepared, options, Ranks(torch.device("cpu")))
    with contextlib.closing(learner.training_batches(0)) as loaded:
        batches = [next(loaded), next(loaded)]
    learner.ranks = Ranks(GPU)
    with FakeTensorMode(allow_non_fake_inputs=True):
        learner.model.to(GPU)
        for number, batch in enumerate(batches):
            moved = batch.to(GPU)
            with Waits() as waits:
                learner.update(learner.step_at(number), moved, StopRequest())
    return waits.places
