"""PRISE's published design, made tiny, on data in LIBERO's two forms."""

import json

import numpy as np
import pytest
import torch
from commands import curves_of, weights_of
from demonstrations import (
    CAMERAS,
    TASKS,
    TINY,
    made_up,
    saved_bert,
    three_tasks,
    write_converted,
    z_when_acting,
)

import robowb
from robowb.methods.prise import Adapt, Pretrain, learn_vocabulary
from robowb.methods.prise.data import embedder, open_tasks

pytestmark = pytest.mark.xdist_group("prise pictures")
OPTIONS = {"batch_size": 4, "shards": 2, "lr": 1e-2, "device": "cpu", "threads": 1, "eval_every": 0}
NEW = "hall_scene2_lift_the_cup"


def adapt(pretrained, **fields):
    usual = {"preset": "reference", "min_frequency": 2, "demos": 2, "eval_episodes": 0}
    return Adapt(pretrained=pretrained, **usual | {"target_tasks": [NEW]} | fields)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prise")
    data, bert = three_tasks(folder / "data"), saved_bert(folder / "bert")
    method = Pretrain(**TINY, data=data, tasks=TASKS[:2], language=bert, stack=2)
    run = robowb.fit(method, out=folder / "run", steps=3, seed=1, **OPTIONS)
    learn_vocabulary(run, min_frequency=2, clips=1)
    return run


def test_both_forms_give_the_same_steps_except_the_last_action():
    original = robowb.open_dataset(three_tasks("hdf5", demos=11))
    converted = robowb.open_dataset(three_tasks("npz", write_converted, demos=11))
    assert (converted.ids, converted.tasks) == (original.ids, original.tasks)
    assert converted.format == "prise-npz" and not converted.check().findings
    for ours, theirs in zip(converted, original, strict=True):
        assert np.array_equal(ours.state, theirs.state)
        assert np.array_equal(ours.action[:-1], theirs.action[:-1].astype(np.float32))
        assert np.isnan(ours.action[-1]).all()
        assert all(np.array_equal(ours.frames(name), theirs.frames(name)) for name in CAMERAS)

    chosen = [[(t.name, t.train) for t in open_tasks(form, None, 5, 1)] for form in ("hdf5", "npz")]
    assert chosen[0] == chosen[1] and len(chosen[0]) == 3
    assert len(robowb.open_dataset(f"npz/{NEW}_framestack1")) == 11


def test_a_converted_episode_that_is_damaged_or_pickled_is_named(tmp_path):
    write_converted(tmp_path, TASKS[0], [made_up(number, 5) for number in range(4)])
    _, cut, pickled, uneven = sorted(tmp_path.glob("*/*.npz"))
    cut.write_bytes(cut.read_bytes()[:200])
    np.savez(pickled, state=np.array([{}] * 5), action=np.zeros((5, 7)))
    np.savez(uneven, state=np.zeros((4, 9)), action=np.zeros((5, 7)))
    with pytest.raises(robowb.BadInput, match="different lengths"):
        robowb.open_dataset(tmp_path)
    assert robowb.open_dataset(tmp_path, skip_bad=True).ids == [0]


def test_an_instruction_is_embedded_as_berts_first_vector(pretrained):
    from transformers import AutoModel, AutoTokenizer

    bert = pretrained.manifest["method"]["config"]["language"]
    words = AutoTokenizer.from_pretrained(bert)("lift the cup", return_tensors="pt")
    theirs = AutoModel.from_pretrained(bert)(**words).last_hidden_state[0, 0]
    door, cup = embedder(bert)(["open the door", "lift the cup"])
    assert torch.allclose(cup, theirs, atol=1e-5) and not torch.allclose(door, cup, atol=1e-2)

    with pytest.raises(robowb.BadInput, match="other weights than the language model"):
        adapt(pretrained, language=saved_bert("other", seed=1)).prepare()


def test_only_stage_1_takes_the_next_rows_action_in_libero(pretrained):
    first = Pretrain(**pretrained.manifest["method"]["config"])
    third = adapt(pretrained, multitask=True, target_tasks=None, demos=None)
    for method, row in [(first, 3), (third, 2)]:
        method.prepare()
        steps = method.train_data()
        expected = torch.from_numpy(steps.parts[0][0].action[row]).float()
        assert torch.equal(steps.take([2])["action"][0, 0], expected)


def test_stages_2_and_3_give_the_codes_that_training_does(pretrained):
    (file,) = pretrained.path.glob("vocabularies/*/*.json")
    stored = json.loads(file.read_text())
    assert (file.parent / stored["clips"][0]["file"]).stat().st_size > 500

    # One of the two tasks, so that the cache does not answer.
    third = adapt(pretrained, target_tasks=TASKS[1:2], multitask=True, demos=None)
    third.prepare()
    corpus = [own["codes"] for own in stored["corpus"] if own["task"] == TASKS[1].lower()]
    assert [codes.tolist() for codes in third._codes] == corpus

    steps = third.train_data()
    trained_on = pretrained.load()(steps.take(np.arange(len(steps)))).codes[:, 0]
    assert trained_on.tolist() == np.concatenate(corpus).tolist() and len(trained_on.unique()) > 1


@pytest.mark.parametrize("finetune", [True, False])
def test_stage_3_changes_only_its_heads_and_acts_on_the_z_that_it_trained_on(pretrained, finetune):
    method = adapt(pretrained, finetune_decoder=finetune)
    run = robowb.fit(method, steps=2, **OPTIONS)
    model, before = run.load(), run.load(0).state_dict()
    changed = {name for name, value in model.state_dict().items() if not value.equal(before[name])}
    parts = {"heads.0.prise.policy", *["heads.0.prise.decoder"] * finetune}
    assert {".".join(name.split(".")[:4]) for name in changed} == parts
    torch.testing.assert_close(
        model.skills.state_dict(), pretrained.load().state_dict(), atol=0, rtol=0
    )

    method.prepare()
    steps = method.train_data()
    episode = steps.parts[0][0]
    in_training = model.skills.observer(steps.take(np.arange(len(episode))), 1)[:, 0]
    torch.testing.assert_close(z_when_acting(model, NEW, episode), in_training, atol=1e-4, rtol=0)


@pytest.mark.exhaustive
def test_stages_1_and_3_stopped_on_two_ranks_and_resumed_on_one_end_on_the_same_bits():
    def unbroken_and_broken(method, name):
        options = OPTIONS | {"steps": 6, "deterministic": True, "log_every": 1}
        whole = robowb.fit(method, out=f"{name}-whole", **options)
        with pytest.raises(robowb.Stopped):
            robowb.fit(method, out=name, nproc=2, max_minutes=1e-4, **options)
        assert 0 < robowb.Run(name).status["step"] < 6
        broken = robowb.Run(name).resume(nproc=1, max_minutes=None)
        assert weights_of(broken) == weights_of(whole) and curves_of(broken) == curves_of(whole)
        assert broken.result["metrics"] == whole.result["metrics"]
        return broken

    data = three_tasks("data", write_converted)
    fields = {"language": "none", "revive_every": 3, "revive_until": 6}
    first = unbroken_and_broken(Pretrain(**TINY, data=data, tasks=TASKS[:1], **fields), "first")
    assert [row for row in first.rows("event") if row["event"] == "revived"]

    learn_vocabulary(first, min_frequency=2, clips=0)
    third = unbroken_and_broken(adapt(first, target_tasks=TASKS[1:], arms="prise,bc"), "third")
    for own in third.manifest["facts"]["tokens"]:
        assert len(set(map(tuple, own["prise"]))) == len(own["prise"]) > 1
        assert [t for t in own["prise"] if len(t) == 1] == sorted(
            t for t in own["prise"] if len(t) == 1
        )
