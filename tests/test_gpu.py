"""The CUDA paths. `pytest -m gpu` runs them."""

import pytest
import torch
from commands import weights_of
from toys import Everything, Line

import robowb
from robowb.methods.babyai import BabyAI

pytestmark = pytest.mark.gpu


def test_babyai_takes_the_gpu_by_default_and_agrees_with_the_cpu():
    gpu = robowb.fit(BabyAI(preset="smoke"), out="gpu", nproc=1)
    cpu = robowb.fit(BabyAI(preset="smoke"), out="cpu", device="cpu")
    provenance = gpu.result["provenance"]
    assert provenance["device"] == "cuda" and provenance["cuda_peak_allocated_bytes"] > 0
    torch.testing.assert_close([*gpu.load().W], [*cpu.load().W], atol=1e-2, rtol=0)


def test_bf16_learns():
    run = robowb.fit(Line(), steps=100, lr=0.1, precision="bf16", device="cuda")
    assert run.result["metrics"]["validation_loss"] < run.rows("validation")[0]["loss"] / 10


@pytest.mark.parametrize("nproc", [1, 2])
def test_nccl_ranks_end_on_the_kernels_bits(nproc):
    if torch.cuda.device_count() < nproc:
        pytest.skip(f"needs {nproc} GPUs")
    options = {"steps": 7, "batch_size": 11, "shards": 4, "deterministic": True, "device": "cuda"}
    kernel = robowb.fit(Everything(), out="kernel", launcher="kernel", **options)
    ranks = robowb.fit(Everything(), out="ranks", launcher="torchrun", nproc=nproc, **options)
    assert weights_of(kernel) == weights_of(ranks)
