"""State outside the weights survives a resume, or is refused by name."""

from pathlib import Path

import pytest
from experiments import fit, idea, weight

import robowb

METER = """
class Meter:
    mean = 0.0
    def add(self, value):
        self.mean = 0.9 * self.mean + 0.1 * value
"""
COUNTER = """
def counter(calls=0):
    def count():
        nonlocal calls
        return (calls := calls + 1)
    return count
"""
VALIDATED = "def validation_data(self):\n    return self.train_data()\n"


def kept(start, change, decay, before=""):
    body = f"def prepare(self):\n    {start}\ndef after_step(self, model, step):\n    {change}"
    return {"body": body, "decay": decay, "before": before}


STATES = {
    "a counter": kept("self.seen = 0", "self.seen += 1", "self.seen / 10"),
    "an average": kept(
        "self.m = torch.zeros(())", "self.m.data.lerp_(model.bias[0], 0.5)", "self.m.abs()"
    ),
    "a generator": kept("self.noise = np.random.default_rng(0)", "pass", "self.noise.random()"),
    "an object": kept(
        "self.m = Meter(); self.m.mean = 0", "self.m.add(step.values['loss'])", "self.m.mean", METER
    ),
    "a network": kept(
        "self.ema = torch.nn.Linear(1, 1).requires_grad_(False)",
        "self.ema.weight.lerp_(model.weight, 0.5)",
        "self.ema.weight.abs().sum()",
    ),
    "a list from the first step": kept(
        "pass",
        "self.past = [*getattr(self, 'past', []), step.number]",
        "len(getattr(self, 'past', [])) / 10",
    ),
    "an attribute of the model": kept(
        "pass", "model.seen = getattr(model, 'seen', 0) + 1", "getattr(model, 'seen', 0) / 10"
    ),
    "a global": kept("pass", "SEEN['steps'] += 1", "SEEN['steps'] / 10", "SEEN = {'steps': 0}"),
    "a large buffer": kept(
        "self.rows = np.zeros((10**6, 10), 'f')",
        "self.rows[step.number + 1, 1] = 0.1",
        "self.rows[:20].sum()",
    ),
    "a frozen parameter": kept(
        "pass", "step.number == 2 and model.weight.requires_grad_(False)", "0"
    ),
    "a module in eval mode": kept(
        "pass", "step.number == 2 and model.eval()", "float(model.training)"
    ),
    "a counter that validation also moves": {
        "body": f"{VALIDATED}def prepare(self):\n    self.calls = 0",
        "loss": "self.calls += 1",
        "decay": "self.calls / 10",
    },
    "a note that evaluate leaves for training": {
        "body": "def prepare(self):\n    self.looks = []",
        "decay": "len(self.looks)",
        "score": "self.looks.append(evaluation.step) or 0",
    },
}


@pytest.mark.parametrize("name", STATES)
def test_state_is_saved_and_restored(name):
    options = {"deterministic": True, "threads": 1, "eval_every": 3}
    unbroken = fit(idea(**STATES[name]), out="unbroken", steps=12, **options)
    assert weight(unbroken) != weight(fit(idea(), out="plain", steps=12, **options))
    for steps in (4, 6):
        fit(idea(**STATES[name]), out="run", steps=steps, **options)
    assert weight(robowb.Run("run").resume(steps=12)) == weight(unbroken)


def test_a_checkpoint_is_evaluated_with_its_state():
    parts = STATES["a counter"] | {"score": "self.seen"}
    assert fit(idea(**parts)).evaluate_all()["score"].tolist() == [0, 6]


@pytest.mark.parametrize(
    "parts, words",
    [
        (
            kept("self.rates = iter(range(99))", "pass", "next(self.rates)"),
            "self.rates is an iterator",
        ),
        (
            kept(
                "self.m = None",
                "self.m = self.m or Meter(); self.m.add(1)",
                "self.m.mean if self.m else 0",
                METER,
            ),
            "self.m changes during training, and robowb cannot save this Meter",
        ),
        (kept("self.count = counter()", "pass", "self.count()", COUNTER), "self.count changes"),
    ],
)
def test_state_that_cannot_be_saved_is_refused_by_name_at_once(parts, words):
    with pytest.raises(robowb.BadInput, match=words):
        fit(idea(**parts), out="run", steps=1000)
    assert robowb.Run("run").status["step"] <= 2


def test_a_file_that_a_hook_opens_is_no_state():
    parts = kept(
        "self.log = None", "self.log = self.log or open('log', 'a', 1); self.log.write('.\\n')", "0"
    )
    assert fit(idea(**parts)).resume(steps=8) and Path("log").read_text() == 8 * ".\n"


def test_state_that_the_ranks_disagree_on_is_refused():
    parts = {
        "body": "def prepare(self):\n    self.mean = 0.0",
        "loss": "self.mean += x.mean().item()",
    }
    with pytest.raises(robowb.BadInput, match=r"self\.mean changes .* differently on each rank"):
        fit(idea("self.mean ** 2", **parts), nproc=2)


def test_the_notebooks_logs_are_kept_and_the_same_instance_finds_its_run():
    book = "class Book:\n    def note(self, value):\n        self.lines.append(value)"
    body = """def __init__(self):
    self.noise, self.mean, self.book = np.random.default_rng(0), torch.zeros(()), Book()
    self.book.lines, self.losses = [], []
def after_step(self, model, step):
    self.mean += self.noise.random()
    self.book.note(step.number)
    self.losses.append(step.values['loss'])"""
    run = fit(method := idea("self.mean", before=book, body=body))
    assert method.book.lines == [*range(6)] and len(method.losses) == 6 and method.mean == 0
    assert fit(method).path == run.path and len(run.manifest["launches"]) == 1
