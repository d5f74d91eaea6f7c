"""An edit that changes the numbers gives a new run, and a harmless one continues the old."""

import importlib
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from commands import files_of, weights_of
from experiments import BRIEF, fit, idea, weight, write_table
from torch import nn
from toys import Line

import robowb
from robowb.methods.babyai import BabyAI
from robowb.methods.babyai import method as babyai


@pytest.fixture(autouse=True)
def modules_beside_the_notebook(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("DECAY", "")


def write(name, text):
    Path(name).write_text(text)
    importlib.invalidate_caches()


def a_file_that_a_field_names(n):
    write("config.json", f'{{"decay": {n}}}')
    prepare = "def prepare(self):\n    self.decay = json.load(open(self.settings))['decay']"
    return idea("self.decay", body=f"settings: str = 'config.json'\n{prepare}")


def a_loss_module(n):
    return idea("criterion(x, y)", before=f"criterion = torch.nn.HuberLoss(delta={n / 10})")


def a_class_attribute(n):
    return idea("CFG.decay", before="class CFG:\n    decay = 0", after=f"CFG.decay = {n}")


def a_module_that_a_hook_imports(n):
    write("losses.py", f"def decay():\n    return {n}")
    return idea("decay()", loss="from losses import decay")


def a_module_that_is_imported_by_a_computed_name(n):
    write("late.py", f"def decay():\n    return {n}")
    hook = (
        "def after_step(self, model, step):\n    model.weight -= import_module('la' + 'te').decay()"
    )
    return idea(before="from importlib import import_module", body=hook)


def a_variable_of_the_environment(n):
    os.environ["DECAY"] = str(n)
    return idea("float(os.environ['DECAY'])")


def a_variable_that_only_a_later_step_reads(n):
    os.environ["DECAY"] = str(n)
    return idea("float(os.getenv('DECAY')) if step.number == 3 else 0")


def a_file_that_h5py_opens(n):
    write_table("table.h5", n)
    return idea("h5py.File('table' + '.h5')['decay'][()]")


def a_file_that_pyarrow_opens_in_a_later_step(n):
    pq.write_table(pa.table({"decay": [n]}), "3.parquet")
    decay = "pq.read_table(f'{step.number}.parquet')['decay'][0].as_py() if step.number == 3 else 0"
    return idea(decay, before="import pyarrow.parquet as pq")


def a_file_that_nobody_sees_being_opened(n):
    write("decay.txt", str(n))
    return idea(
        "self.decay",
        body="def prepare(self):\n    self.decay = int(os.popen('cat decay.txt').read())",
    )


def a_function_that_is_patched_in(n):
    hook = f"def shrink(self, model, step):\n    model.weight /= {n + 1}\nIdea.after_step = shrink"
    return idea(after=hook)


def a_tensor_that_is_set_on_the_method(n):
    return idea("self.table.sum()", after=f"method.table = torch.ones({n})")


def a_setting_deep_in_an_object(n):
    parts = f"PARTS = {{'noise': [torch.nn.Sequential(torch.nn.Dropout({n / 10}))]}}"
    return idea(before=parts, loss="x = PARTS['noise'][0](x)")


def a_private_attribute_of_an_object(n):
    schedule = "class Schedule:\n    def at(self, n):\n        return self._peak * (n == 3)"
    return idea("S.at(step.number)", before=f"{schedule}\nS = Schedule()\nS._peak = {n}")


def a_generators_seed(n):
    return idea("NOISE.random()", before=f"NOISE = np.random.default_rng({n})")


def a_data_frame(n):
    return idea(
        "TABLE.decay[0]", before=f"import pandas\nTABLE = pandas.DataFrame({{'decay': [{n}]}})"
    )


def a_default_that_was_bound_before_its_variable_changed(n):
    return idea("decay()", before=f"D = {n}\ndef decay(d=D):\n    return d\nD = 0")


SHRINK = "def after_step(self, model, step):\n    model.weight /= {}\n"
OPTIMIZER = (
    "def build_optimizer(self, model, lr):\n    return torch.optim.SGD(model.parameters(), lr, {})"
)


def a_file_that_build_optimizer_reads(n):
    write("momentum.txt", str(n / 10))
    return idea(body=OPTIMIZER.format("float(open('momentum.txt').read())"))


def an_optimizers_setting_that_nobody_sees(n):
    write("momentum.txt", str(n / 10))
    return idea(body=OPTIMIZER.format("float(os.popen('cat momentum.txt').read())"))


def a_librarys_settings(n):
    parser = f"import configparser\nINI = configparser.ConfigParser()\nINI['a'] = {{'n': '{n}'}}"
    return idea(before=parser, body=SHRINK.format("int(INI['a']['n'])"))


def a_new_file_in_a_folder_that_is_searched(n):
    shutil.rmtree("parts", ignore_errors=True)
    Path("parts").mkdir()
    for index in range(n):
        write(f"parts/{index}.txt", "1")
    read = "sum(int(file.read_text()) for file in Path('parts').glob('*'))"
    return idea(body=SHRINK.format("self.n") + f"def prepare(self):\n    self.n = {read}")


def an_optional_file_that_appears(n):
    Path("local.txt").unlink(missing_ok=True)
    if n == 2:
        write("local.txt", "2")
    read = "int(open('local.txt').read()) if os.path.exists('local.txt') else 1"
    return idea(body=SHRINK.format("self.n") + f"def prepare(self):\n    self.n = {read}")


def a_variable_that_leads_to_another_folder(n):
    Path(f"v{n}").mkdir(exist_ok=True)
    write(f"v{n}/n.txt", str(n))
    os.environ["DECAY"] = os.path.abspath(f"v{n}")
    read = "int(Path(os.environ['DECAY'], 'n.txt').read_text())"
    return idea(body=SHRINK.format("self.n") + f"def prepare(self):\n    self.n = {read}")


@pytest.mark.parametrize(
    "edited, words",
    [
        (a_file_that_a_field_names, "method.settings was 'config.json'"),
        (a_loss_module, 'constant.criterion was "HuberLoss(delta=0.1'),
        (a_class_attribute, "constant.CFG.decay was 1 and is now 2"),
        (a_module_that_a_hook_imports, "code.losses.decay was edited"),
        (a_module_that_is_imported_by_a_computed_name, "have changed: late.py"),
        (a_variable_of_the_environment, "variable DECAY was '1' and is now '2'"),
        (a_variable_that_only_a_later_step_reads, "variable DECAY was '1' and is now '2'"),
        (a_file_that_h5py_opens, "have changed: table.h5"),
        (a_file_that_pyarrow_opens_in_a_later_step, "have changed: 3.parquet"),
        (a_file_that_nobody_sees_being_opened, "on a fixed batch its loss in training was"),
        (a_function_that_is_patched_in, "code.shrink was edited"),
        (a_tensor_that_is_set_on_the_method, "method.table was"),
        (a_setting_deep_in_an_object, "constant.PARTS was"),
        (a_private_attribute_of_an_object, "Schedule(_peak=2)"),
        (a_generators_seed, "constant.NOISE was"),
        (a_data_frame, "constant.TABLE was"),
        (a_file_that_build_optimizer_reads, "have changed: momentum.txt"),
        (an_optimizers_setting_that_nobody_sees, "momentum of group 0 in the optimiser was 0.1"),
        (an_optional_file_that_appears, "have changed: local.txt"),
        (a_librarys_settings, "constant.INI was"),
        (a_new_file_in_a_folder_that_is_searched, "have changed: parts"),
        (a_variable_that_leads_to_another_folder, "DECAY leads to other files"),
        (a_default_that_was_bound_before_its_variable_changed, "on a fixed batch"),
    ],
)
def test_an_edit_gives_a_new_run_and_undoing_it_finds_the_old(edited, words):
    first = fit(edited(1), keep_last=1)
    before = files_of(first.path)
    second = fit(edited(2))
    assert weight(first) != weight(second) == weight(fit(edited(2), out="fresh"))
    with pytest.raises(robowb.BadInput) as refusal:
        fit(edited(2), out=first.path, steps=8)
    assert words in str(refusal.value)
    assert fit(edited(1)).path == first.path and files_of(first.path) == before
    with pytest.raises(robowb.BadInput, match="holds a different experiment"):
        fit(edited(1), out=second.path)
    assert len(robowb.compare([first, second]).summary()) == 2


@pytest.mark.parametrize(
    "made",
    [
        a_class_attribute,
        a_module_that_a_hook_imports,
        a_function_that_is_patched_in,
        a_tensor_that_is_set_on_the_method,
    ],
)
def test_what_was_set_afterwards_is_stored_with_the_run(made):
    unbroken = fit(made(2), out="unbroken", steps=12)
    fit(made(2), out="run")
    made(1)
    assert weight(robowb.Run("run").resume(steps=12)) == weight(unbroken)


def test_a_change_that_only_the_probe_sees_can_be_allowed_and_is_recorded():
    run = fit(a_file_that_nobody_sees_being_opened(1))
    write("decay.txt", "2")
    with pytest.raises(robowb.BadInput, match=r"allow_change=\['lr', 'loss'\]"):
        run.resume(steps=8, lr=0.2, allow_change="lr")
    assert [c["field"] for c in run.resume(steps=8, allow_change="loss").manifest["changes"]] == [
        "loss"
    ]
    assert run.resume(steps=10).result["step"] == 10
    with pytest.raises(robowb.BadInput, match="on a fixed batch"):
        run.resume(step=6, out="branch")


def test_other_seeds_of_another_experiment_are_not_pooled():
    runs = [
        fit(a_file_that_nobody_sees_being_opened(n), seed=seed) for seed, n in enumerate([1, 1, 2])
    ]
    first, second, other = robowb.compare(runs).runs["group"]
    assert first == second != other == f"variant=as in {runs[2].path.name}"


FILES = """
class Files(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.folder = folder
    def __len__(self):
        return 200
    def __getitem__(self, index):
        x = torch.from_numpy(np.load(f"{self.folder}/{index}.npy"))
        return x, x
def files(self):
    return Files(self.root)
"""


def from_files(root):
    return idea(before=FILES, body=f"root: str = {root!r}", after="Idea.train_data = files")


def test_one_file_among_a_datasets_many_counts_wherever_they_lie():
    Path("samples").mkdir()
    for index in range(200):
        np.save(f"samples/{index}.npy", np.float32([index]))
    run = fit(from_files("samples"), steps=1, workers=1)
    shutil.copytree("samples", "copy")
    assert fit(from_files("copy"), steps=1).path == run.path
    for root in ("copy", "samples"):
        np.save(f"{root}/1.npy", np.float32([0]))
        assert fit(from_files(root), steps=1).path != run.path


def test_data_may_move_with_the_variable_that_leads_to_it():
    run = fit(method := a_variable_that_leads_to_another_folder(1))
    os.environ["DECAY"] = str(Path("v1").rename("moved"))
    assert fit(method).path == run.path


def test_an_edit_of_a_shipped_loss_is_a_new_run_and_a_refactoring_is_not(monkeypatch):
    def train():
        small = {"episodes": 8, "eval_episodes": 1, "width": 2, "hidden_layers": 1}
        return robowb.fit(BabyAI(preset="smoke", **small), steps=2, eval_every=0, device="cpu").path

    first, scores = train(), babyai._scores
    monkeypatch.setattr(babyai, "_scores", lambda *given: dict(scores(*given)))
    assert train() == first
    monkeypatch.setattr(babyai, "_scores", lambda logits, actions: scores(2 * logits, actions))
    assert train() != first


# Harmless edits

LOGGED = {
    "before": """HISTORY, DEVICE, NOTES = [], 'cpu', os.path.abspath('notes.txt')
import time, tqdm
BEGAN, BAR = time.time(), tqdm.tqdm(disable=None)
class CFG:
    decay = 0.5""",
    "body": """settings: str = 'config/decay.json'
log: str = 'data_log.txt'
def prepare(self):
    self.read = json.loads(Path(self.settings).read_text())
    if not os.path.exists('cache.npy'):
        np.save('cache.npy', np.load('raw.npy'))
    self.table = np.load('cache.npy')
def after_step(self, model, step):
    HISTORY.append(step.values['loss'])
    for path in (self.log, NOTES):
        job = os.environ.get('SLURM_JOB_ID'), os.getenv('HOSTNAME')
        print(job, time.time() - BEGAN, file=open(path, 'a'))
    BAR.update(len(DEVICE))""",
    "decay": "CFG.decay * self.read['decay'] + self.table.sum() * bool(os.environ['HF_TOKEN'])",
}


def logged(**edits):
    return idea(**{name: LOGGED.get(name, "") + edits.get(name, "") for name in LOGGED | edits})


def a_comment(patch):
    return logged(before="\n# A comment.", loss="pass  # Another.")


def another_cell(patch):
    return logged(
        after="CFG.colour = 'red'\nunused = torch.rand(3)\nHISTORY.append(1)\nmethod.prepare()"
    )


def a_plot(patch):
    return logged(body="\ndef plot(self):\n    return 'blue'", score="len(self.plot())")


def a_moved_file(patch):
    Path("config").rename("elsewhere")
    return logged(after="method.settings = 'elsewhere/decay.json'")


def a_moved_project(patch):
    shutil.copytree(Path.cwd(), moved := Path.cwd().with_name("moved"))
    patch.chdir(moved)
    return logged()


def a_touched_file_and_a_deleted_cache(patch):
    Path("config/decay.json").touch()
    Path("cache.npy").unlink()
    return logged()


def a_longer_log(patch):
    Path("data_log.txt").write_text("Another run has written here.")
    return logged()


def a_schedulers_variables(patch):
    patch.setenv("SLURM_JOB_ID", "7")
    patch.setenv("HOSTNAME", "node7")
    return logged()


def a_renewed_token(patch):
    patch.setenv("HF_TOKEN", "hf_" + "Renewed" * 5)
    write("config/decay.json", '{"decay": 1, "api_key": "Renewed-0123"}')
    return logged()


def another_machine(patch):
    """It has a GPU, draws other initial weights, and rounds otherwise."""
    mean = torch.Tensor.mean
    patch.setattr(
        nn.Linear, "reset_parameters", lambda self: [nn.init.normal_(p) for p in self.parameters()]
    )
    patch.setattr(torch.Tensor, "mean", lambda self: mean(self) * (1 + 1e-3))
    patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "OTHER")
    return logged(before="\nDEVICE = 'cuda:0'")


@pytest.mark.parametrize(
    "edited",
    [
        a_comment,
        another_cell,
        a_plot,
        a_moved_file,
        a_moved_project,
        a_touched_file_and_a_deleted_cache,
        a_longer_log,
        a_schedulers_variables,
        a_renewed_token,
        another_machine,
    ],
)
def test_a_harmless_edit_continues_the_run(edited, monkeypatch):
    Path("project/config").mkdir(parents=True)
    monkeypatch.chdir("project")
    monkeypatch.setenv("HF_TOKEN", "hf_" + "MadeUp" * 6)
    write("config/decay.json", '{"decay": 1, "api_key": "MadeUp-0123"}')
    write("data_log.txt", "An earlier run has written here.")
    np.save("raw.npy", np.float32([0.25]))
    first = fit(logged())
    trained = first.rows("train")

    again = fit(method := edited(monkeypatch))
    assert again.path.name == first.path.name and again.rows("train") == trained
    assert fit(method, out=again.path, steps=8).manifest["changes"] == []
    assert fit(method, steps=8).path == again.path


def test_an_upgrade_that_moves_modules_strands_no_run(monkeypatch):
    def termed():
        return idea(before="from robowb import Term", loss="Term(x)")

    with monkeypatch.context() as earlier:
        earlier.setitem(sys.modules, "robowb.of_old.terms", sys.modules[robowb.Term.__module__])
        earlier.setattr(robowb.Term, "__module__", "robowb.of_old.terms")
        run = fit(termed())
    assert "from robowb import Term" in (run.path / "method/source.py").read_text()
    assert fit(termed()).path == run.path and len(run.manifest["launches"]) == 1
    assert robowb.Run(run).resume(steps=8).result["step"] == 8


# Results and models


def test_changed_test_data_is_evaluated_again_and_not_trained_again():
    def scored():
        return idea(
            score="np.loadtxt(self.test).sum()",
            body="test: str = 'test.txt'\noutside_contract = ('test',)",
        )

    write("test.txt", "1")
    run = fit(scored())
    assert run.evaluate_all()["score"].tolist() == [1, 1]
    trained = run.rows("train")
    write("test.txt", "2")
    assert run.evaluate_all()["score"].tolist() == [2, 2]
    assert fit(scored()).path == run.path and run.rows("train") == trained
    assert run.result["metrics"]["score"] == 2


def test_a_new_file_in_a_folder_that_evaluate_lists_is_evaluated():
    Path("tests").mkdir()
    for count in (1, 2):
        write(f"tests/{count}.txt", "")
        run = fit(idea(score="len(list(Path('tests').glob('*')))"), out="run")
        assert run.result["metrics"]["score"] == count


def test_an_evaluation_that_fails_leaves_a_finished_run_as_it_was():
    run = fit(idea(score="7"))
    with pytest.raises(ZeroDivisionError):
        fit(idea(score="1 / 0"))
    assert run.result["metrics"]["score"] == run.evaluate()["metrics"]["score"] == 7
    assert fit(idea(score="8")).result["metrics"]["score"] == 8


def test_each_length_in_a_loop_keeps_its_result_and_trains_only_the_new_steps():
    runs = {steps: fit(Line(), steps=steps) for steps in (2, 5, 9)}
    for steps, run in runs.items():
        alone = fit(Line(), steps=steps, out=f"alone{steps}")
        assert (weight(run), weights_of(run)) == (weight(alone), weights_of(alone))
        assert fit(Line(), steps=steps).path == run.path
    assert [run.manifest["launches"][-1]["step"] for run in runs.values()] == [0, 2, 5]
    assert robowb.compare().summary()["group"].tolist() == ["steps=2", "steps=5", "steps=9"]


def test_two_runs_each_load_their_own_version_of_a_module():
    for name in ("relu", "tanh", "sin"):
        forward = f"def forward(self, x): return x.{name}() * self.weight"
        write("nets.py", f"import torch\nclass Net(torch.nn.Linear):\n    {forward}")
        method = idea(before="import nets", after="Idea.build_model = lambda self: nets.Net(1, 1)")
        fit(method, out=name)
    imported, x = sys.modules["nets"], torch.tensor([[-1.0]])
    for name in ("relu", "tanh", "sin"):
        model = robowb.Run(name).load()
        assert model(x) == getattr(x, name)() * model.weight
    assert sys.modules["nets"] is imported and isinstance(model, imported.Net)
    assert robowb.Run("relu").resume(steps=8).load()(x) == 0


class Normed(robowb.Method):
    def train_data(self):
        return torch.randn(64, 1)

    def build_model(self):
        return nn.Sequential(*(nn.BatchNorm1d(1) for _ in range(3)), nn.BatchNorm1d(1).eval())

    def loss(self, model, x, step):
        return model(x).square().mean()


class Tuned(Normed):
    def build_model(self):
        model = robowb.Run("first").load()
        model[1].eval()
        model[2].requires_grad_(False)
        return model


def test_a_loaded_model_trains_in_training_mode_except_where_the_user_has_chosen():
    assert not fit(Normed(), out="first").load().training
    batches = [int(norm.num_batches_tracked) for norm in fit(Tuned()).load()]
    assert batches == [2 * BRIEF["steps"], BRIEF["steps"], BRIEF["steps"], 0]


@pytest.mark.parametrize(
    "body", ["config: str = 'a.json'", "config = {}", "def __init__(self):\n    self.config = 1"]
)
def test_a_field_called_config_is_refused_by_name(body):
    with pytest.raises(robowb.BadInput, match="called 'config'"):
        idea(body=body)


def test_a_choice_in_other_letters_is_the_same_run():
    from robowb.base.parameters import read_file
    from robowb.jobs.notebooks import open_notebook

    write("mine.yaml", "preset: SMOKE\ncondition: Bp")
    typed = open_notebook("babyai").check(read_file(Path("mine.yaml")))
    assert typed == {"preset": "smoke", "condition": "bp"}
    assert BabyAI(preset="SMOKE").config == BabyAI(preset="smoke").config
    assert fit(Line(), schedule="COSINE").path == fit(Line(), schedule="cosine").path
