"""The CUDA paths. `pytest -m gpu` runs them."""

import sys

import pytest
import torch
import torch.distributed as dist
from commands import call, weights_of
from demonstrations import TINY, saved_bert, three_tasks, z_when_acting
from large import Large
from policies import Chunks, demonstrations
from robots import observation, saved_vlm, two_robots
from toys import Encoder, Everything, Line

import robowb
from nbs.examples import example
from robowb.engine.dataloader import Batches, Samples, prefetched
from robowb.engine.fsdp import OLDEST_TORCH
from robowb.methods.babyai import BabyAI
from robowb.methods.cte import CTE, Codes
from robowb.methods.prise import Adapt, Pretrain, learn_vocabulary
from robowb.methods.vla import VLA
from robowb.methods.world_model import WorldModel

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


def placed(ranks):
    """The options for one of `RANKS`, on the last GPUs, where a wrong default would show."""
    count = torch.cuda.device_count()
    if ranks == "two ranks on one GPU over gloo":
        return {"devices": [0, 0], "nproc": 2}
    nproc = {"one": 1, "two": 2, "four": 4}[ranks.split()[0]]
    if count < nproc:
        pytest.skip(f"needs {nproc} GPUs")
    return {"devices": list(range(count - nproc, count)), "nproc": nproc, "launcher": "torchrun"}


RANKS = ["one rank over NCCL", "two ranks on one GPU over gloo"]
RANKS += ["two GPUs over NCCL", "four GPUs over NCCL"]


class Placed(Large):
    def evaluate(self, model, evaluation):
        ones = torch.ones((), device=evaluation.device)
        if dist.is_initialized():
            dist.all_reduce(ones)
        started = sum(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))
        return super().evaluate(model, evaluation) | {"ranks": ones, "started": started}


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("how", ["the default sum", "fsdp"])
def test_ranks_follow_one_process(how, ranks):
    if how == "fsdp" and (ranks == RANKS[0] or torch.__version__ < OLDEST_TORCH):
        pytest.skip(f"needs two ranks, and torch {OLDEST_TORCH}")
    options = {"steps": 6, "batch_size": 32, "shards": 4, "lr": 1e-4, "clip": 0.5, "ema": 0.9}
    options |= {"log_every": 1, "eval_every": 0, "save_every": 0}
    where = placed(ranks)
    # Its gradients fill several buckets.
    method = Placed(width=1101)
    several = robowb.fit(method, out="several", fsdp=how == "fsdp", **where, **options)
    one = robowb.fit(method, out="one", nproc=1, **options)

    for name in ("loss", "grad_norm"):
        found, expected = ([row[name] for row in run.rows("train")] for run in (several, one))
        assert found == pytest.approx(expected, rel=1e-3)
    metrics = several.result["metrics"]
    assert metrics["success"] == pytest.approx(one.result["metrics"]["success"], rel=1e-3)
    assert (metrics["ranks"], metrics["started"]) == (where["nproc"], 1)


@pytest.mark.parametrize("ranks", RANKS)
def test_the_deterministic_sum_ends_on_the_bits_of_one_process(ranks):
    options = {"steps": 7, "batch_size": 11, "shards": 4, "deterministic": True, "device": "cuda"}
    several = robowb.fit(Everything(), out="several", **placed(ranks), **options)
    one = robowb.fit(Everything(), out="one", launcher="kernel", **options)
    assert weights_of(one) == weights_of(several)


@pytest.mark.parametrize("workers", [0, 2])
def test_pinned_batches_arrive_whole_on_their_own_stream_while_the_gpu_is_busy(workers):
    rows = torch.arange(64.0)[:, None].repeat(1, 2**18)
    batches = Batches(Samples(rows), lambda number: [number], 1, range(1), key=(0,))
    assert batches[0].pin_memory().shards[0].is_pinned()
    busy = torch.rand(4096, 4096, device="cuda")
    extremes = []
    for batch in prefetched(batches.load(range(64), workers, pin=True), torch.device("cuda", 0)):
        torch.mm(busy, busy)
        extremes.append(torch.stack([*batch.shards[0].aminmax()]))
    assert torch.stack(extremes).tolist() == [[number, number] for number in range(64)]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_that_is_resumed_with_another_launcher_ends_on_the_same_bits(monkeypatch, precision):
    options = {"steps": 7, "batch_size": 11, "shards": 4, "deterministic": True, "device": "cuda"}
    options |= {"precision": precision, "schedule": "cosine", "nproc": 1, "workers": 1}
    unbroken = robowb.fit(Everything(), out="unbroken", **options)
    assert torch.cuda.is_initialized()

    monkeypatch.setenv("ROBOWB_MISHAP", "SIGTERM after 2")
    with pytest.raises(robowb.Stopped):
        robowb.fit(Everything(), out="broken", launcher="torchrun", **options)
    assert weights_of(robowb.Run("broken").resume(launcher="kernel")) == weights_of(unbroken)


def test_a_process_that_launches_ranks_never_starts_cuda():
    fit = "robowb.fit(toys.Line(), steps=4, launcher='torchrun', out='run')"
    call(
        sys.executable,
        "-c",
        f"import robowb, toys, torch; {fit}; assert not torch.cuda.is_initialized()",
    )
    assert robowb.Run("run").manifest["hardware"]["gpu"] == torch.cuda.get_device_name(0)


def test_a_checkpoint_moves_between_the_gpu_and_the_cpu(capsys):
    run = robowb.fit(Line(), steps=4, deterministic=True, device="cuda")
    assert run.resume(steps=8, device="cpu").resume(steps=12, device="cuda").result["step"] == 12
    assert capsys.readouterr().err.count("may not end on the bits") == 2


class Hungry(Line):
    """Each sample takes 1% of the GPU's memory."""

    def loss(self, model, batch, step):
        size = len(batch[0]) * torch.cuda.mem_get_info()[1] // 100
        torch.empty(size, dtype=torch.uint8, device=step.device)
        return super().loss(model, batch, step)


def test_the_memory_cap_holds_and_the_advice_on_shards_works():
    options = {"steps": 2, "batch_size": 16, "gpu_memory_fraction": 0.06, "nproc": 1, "out": "run"}
    with pytest.raises(robowb.RunFailed, match=r"The GPU ran out of memory.*shards from 2 to 4"):
        robowb.fit(Hungry(), shards=2, **options)
    assert robowb.fit(Hungry(), shards=4, **options).result
    assert torch.cuda.get_per_process_memory_fraction() == 1


def test_a_model_beyond_the_budget_is_refused_before_the_first_step():
    class Large(Line):
        def build_model(self):
            return torch.nn.Linear(10_000, 10_000, bias=False)

    share = 1e9 / torch.cuda.mem_get_info()[1]
    with pytest.raises(robowb.BadInput, match=r"need 1\.6 GB on GPU 0.*allows 1\.0 GB"):
        robowb.fit(Large(), out="run", gpu_memory_fraction=share)
    assert not robowb.Run("run").checkpoints


def test_a_non_finite_loss_is_named_on_the_gpu():
    class Spoilt(Line):
        def train_data(self):
            x, y = super().train_data()
            return x, y.index_fill(0, torch.tensor(37), torch.nan)

    with pytest.raises(robowb.RunFailed, match="because of sample 37 "):
        robowb.fit(Spoilt(), device="cuda", batch_size=8)


def test_features_are_cached_from_a_gpu_without_starting_cuda_here():
    script = """
import torch, robowb, toys
from nbs.examples import example

def features(**options):
    windows = robowb.Windows(robowb.open_dataset(path), encoder=encoder, **options)
    return windows.take(range(len(windows)))["features"]["pixels"]

with example([70, 40, 90]) as path:
    encoder = toys.Encoder()
    on_gpu, on_cpu = features(), features(cache=False)
    assert not torch.cuda.is_initialized() and torch.allclose(on_gpu, on_cpu, atol=1e-3)
    torch.cuda.init()
    assert torch.allclose(features(cache=False), on_cpu, atol=1e-3)
    assert torch.cuda.max_memory_allocated() > 0
"""
    assert "through Encoder" in call(sys.executable, "-c", script).stderr


@pytest.mark.parametrize("launcher", ["kernel", "torchrun"])
def test_windows_train_on_a_gpu(launcher):
    class Steps(robowb.Method):
        def train_data(self):
            return robowb.Windows(robowb.open_dataset(path), encoder=encoder, normalize="standard")

        def build_model(self):
            return torch.nn.Linear(2, 2)

        def loss(self, model, batch, step):
            assert batch["features"]["pixels"].is_cuda
            return (model(batch["state"]) - batch["action"]).square().mean()

    with example([30, 40]) as path:
        encoder = Encoder().requires_grad_(False)
        run = robowb.fit(Steps(), steps=100, lr=0.05, device="cuda", launcher=launcher)
    assert run.rows("train")[-1]["loss"] < 0.01


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"encoder": "keypoints", "optimizer": "muon"},
        {"encoder": "vit", "patch": 8, "encoder_heads": 2, "encoder_layers": 1},
    ],
    ids=["conv", "keypoints", "vit"],
)
def test_the_world_model_trains_in_bf16_and_plans_on_a_gpu_as_on_the_cpu(config):
    method = WorldModel(preset="smoke", **config)
    run = robowb.fit(method, device="cuda", precision="bf16", nproc=1)
    assert run.result["metrics"]["success_episodes"] == 8

    frames = torch.randint(0, 256, (2, 3, 32, 32, 3), dtype=torch.uint8)
    on_cpu = run.load().double().plan(*frames)
    on_gpu = run.load().double().cuda().plan(*frames)
    assert on_gpu.is_cuda
    torch.testing.assert_close(on_gpu.cpu(), on_cpu)


def test_the_transition_encoder_trains_in_bf16_and_encodes_on_a_gpu_as_on_the_cpu():
    run = robowb.fit(CTE(preset="smoke"), device="cuda", precision="bf16", nproc=1)
    last = run.rows("train")[-1]
    assert last["peak_gpu_gb"] > 0 and last["loss_task"] > 0

    episode, model = robowb.open_dataset(run.manifest["datasets"][0]["path"])[0], run.load().cuda()
    stream, given = model.stream(), zip(episode.frames(), [None, *episode.action], strict=False)
    for codes in (model.encode(episode), Codes.join(stream.step(*one) for one in given)):
        torch.testing.assert_close(vars(codes), vars(run.load().encode(episode)), atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    "config",
    [
        {"backbone": "frozen"},
        {"backbone": "lora", "vlm_native": True, "head": "flow"},
        {"backbone": "whole", "activation_checkpointing": True, "use_demo_conditioning": True},
    ],
    ids=lambda config: config["backbone"],
)
def test_the_vla_trains_in_bf16_and_acts_on_a_gpu_as_on_the_cpu(config, tmp_path):
    config = config | {"datasets": two_robots(tmp_path), "lm_model_name": saved_vlm(tmp_path / "m")}
    method = VLA(preset="smoke", image_size=16, staleness_start_step=2, **config)
    run = robowb.fit(method, device="cuda", precision="bf16", nproc=1)
    assert run.result["metrics"]["arm_action_error"] > 0

    noise = torch.randn(4, 2)
    on_cpu, on_gpu = (run.load().to(own).actor("arm", background=True) for own in ("cpu", "cuda"))
    actions = [actor.select_action(observation(), noise) for actor in (on_cpu, on_gpu)]
    assert actions[1] == pytest.approx(actions[0], abs=2)


def test_prise_trains_in_bf16_codes_on_a_gpu_and_plays_there():
    options = {"device": "cuda", "precision": "bf16", "nproc": 1, "steps": 4, "batch_size": 16}
    fields = {"data": three_tasks("data"), "language": saved_bert("bert"), "pretrain_demos": 2}
    first = robowb.fit(Pretrain(**TINY, **fields, revive_every=2, revive_until=4), **options)
    learn_vocabulary(first, min_frequency=2)
    fields = {"arms": "prise,no_bpe,bc", "multitask": False, "demos": 2, "eval_episodes": 0}
    run = robowb.fit(
        Adapt(preset="reference", pretrained=first, min_frequency=2, **fields), **options
    )
    assert run.result["metrics"]["action_error"] > 0

    on_cpu, episode = run.load(), robowb.open_dataset("data")[0]
    z = [z_when_acting(model, on_cpu.tasks[0], episode) for model in (on_cpu, run.load().cuda())]
    torch.testing.assert_close(z[1].cpu(), z[0], atol=5e-2, rtol=0)


def test_between_log_steps_nothing_waits_for_the_gpu():
    class Strict(Everything):
        def loss(self, model, x, step):
            codes, valid = model.online(x), x[:, 0] > 0
            masked = robowb.Term((codes.abs().sum(1) * valid).sum(), valid.sum())
            return {"masked": masked, "codes": robowb.Gather(codes), "sum": robowb.Total(x.sum())}

        def after_step(self, model, step):
            torch.cuda.set_sync_debug_mode("error" if 2 < step.number < 8 else "default")

    options = {"steps": 10, "log_every": 10, "eval_every": 0, "save_every": 0, "shards": 2}
    try:
        run = robowb.fit(Strict(), device="cuda", nproc=1, clip=1, batch_size=8, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.rows("train")[-1]["seconds_compute"] > 0


def test_the_late_guard_spares_the_weights_a_bad_step_between_log_steps(monkeypatch):
    class Diverging(Line):
        divergence_is_result = True

    options = {"device": "cuda", "log_every": 10, "eval_every": 0, "save_every": 0}
    before = robowb.fit(Diverging(), out="before", steps=6, **options)
    monkeypatch.setenv("ROBOWB_MISHAP", "nan at 6")
    assert weights_of(robowb.fit(Diverging(), out="bad", steps=20, **options)) == weights_of(before)


def test_a_compiled_and_profiled_run_on_the_gpu_trains_the_same_model():
    options = {"steps": 12, "device": "cuda", "workers": 1}
    eager = robowb.fit(Line(), out="eager", **options)
    fast = robowb.fit(Line(), out="fast", compile=True, profile=True, **options)
    torch.testing.assert_close(fast.load().state_dict(), eager.load().state_dict())
    assert '"kernel"' in next(fast.path.glob("profile/*")).read_text()


def test_a_policy_with_augmentation_and_an_ema_trains_and_acts_on_a_gpu_as_on_the_cpu():
    demonstrations()
    run = robowb.fit(Chunks(), steps=4, ema=0.9, device="cuda", nproc=1, precision="bf16")
    seen = {"images": {"pixels": torch.full((16, 16, 3), 99, dtype=torch.uint8)}, "state": [5, 6]}
    on_gpu, on_cpu = (robowb.load_policy(run, device=device) for device in ("cuda", "cpu"))
    assert on_gpu.device.type == "cuda" and run.result["metrics"]["success_episodes"] == 4
    assert on_gpu.select_action(seen) == pytest.approx(on_cpu.select_action(seen), rel=1e-2)
