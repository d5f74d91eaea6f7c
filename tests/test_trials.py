"""Blind trials with mock arms, their sequential test, and tables of trials."""

import csv
import io
import json
import os
import pty
import re
import select
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sequential_trials
from commands import ROBOWB, ROOT, cli
from jupyter_client.manager import KernelManager
from lerobots import sent, with_room
from mock_arm import MockArm, steady

import robowb

NAMES = ["falcon", "tortoise"]


def answering(monkeypatch, answer):
    """An operator who answers each question with `answer(question)`."""
    monkeypatch.setattr("builtins.input", lambda question: print(question) or answer(question))


def agreeing(question):
    return "=1+1" if "note" in question else "0,5" if "credit" in question else ""


def test_equal_policies_rarely_get_a_winner_and_a_clear_lead_takes_few_pairs():
    for rates in ([0.5, 0.5], [0.5, 0.5, 0.5]):
        names = [name for name, _ in sequential_trials.simulate(rates, 50, 300)]
        assert names.count("") >= 0.95 * 300
    names, pairs = zip(*sequential_trials.simulate([0.9, 0.5], 50, 300), strict=True)
    assert "1" not in names and names.count("0") > 0.9 * 300
    assert sequential_trials.fixed_power(0.9, 0.5, round(np.mean(pairs))) < 0.85


def test_an_arm_gets_only_the_policies_actions_from_matched_starts(monkeypatch, capfd):
    answering(monkeypatch, agreeing)
    arm = MockArm()
    played = robowb.trials({"falcon": steady(1), "tortoise": steady(-1)}, "study", env=arm)
    before, _, after = capfd.readouterr().out.partition("The test has decided")
    assert not re.search("falcon|tortoise|steady", before) and "falcon is the best" in after
    assert "steady at -1" in Path("study/.policies.log").read_text()

    assert len(arm.episodes) == 16 and not arm.is_closed
    for (seed, first), (again, second) in zip(arm.episodes[::2], arm.episodes[1::2], strict=True):
        assert seed == again and sorted([first, second]) == [[-1, -1, -1], [1]]
    assert len({seed for seed, _ in arm.episodes}) == 8

    # Eight wins of eight have the evidence 2^8 / 9, where McNemar's test would claim 2 / 2^8.
    assert played.compare("tortoise").p == pytest.approx(9 / 256)
    assert played.metrics["tortoise_mean_max_reward"] == 0.5
    with open("study/trials.csv", encoding="utf-8-sig") as file:
        assert {row["note"] for row in csv.DictReader(file)} == {"'=1+1"}
    for again in (robowb.Rollouts.read("study"), robowb.Rollouts.from_table("study/trials.csv")):
        assert again.metrics == played.metrics and {*again.rows["note"]} == {"=1+1"}
    cli("report", "study", "--export", "paper")
    assert "<td>=1+1</td>" in Path("study/report.html").read_text()

    with pytest.raises(robowb.BadInput, match="its policies are falcon, tortoise"):
        robowb.trials({"falcon": steady(1), "hare": steady(1)}, "study", env=arm)


def test_a_verdict_is_corrected_a_trial_repeated_and_an_error_kept_until_the_end(
    monkeypatch, capsys
):
    def broken(batch):
        raise ValueError("the tortoise has no weights")

    answers = ["", "r", "", "maybe", "y", "", "u", "n", "7", "25%", "slipped", "", "n", "", ""]
    answering(monkeypatch, lambda question: answers.pop(0) if answers else "end")
    played = robowb.trials({"falcon": broken, "tortoise": broken}, "study", env=MockArm)
    printed = capsys.readouterr()
    assert "falcon fails on a made-up observation" in printed.err
    before, _, after = printed.out.partition("no clear winner")
    assert "tortoise" not in before and "had 1 trial repeated" in after and "no weights" in after
    rows = played.rows.sort_values("max_reward")
    assert rows["max_reward"].tolist() == [0, 0.25] and rows["note"].tolist()[1] == "slipped"
    assert not rows["success"].any()


def test_by_hand_the_operator_is_given_a_link(monkeypatch, capsys):
    for name in NAMES:
        Path(name).mkdir()

    def judging(question):
        return "yn"[NAMES.index(Path("study/.next_policy").resolve().name)] * (
            "succeed" in question
        )

    answering(monkeypatch, judging)
    assert "none called tortose" in cli("trials", "falcon", "tortose", "--out", "no", code=2).stderr
    Path("starts.txt").write_bytes("left\r\n\r\nright é\r\n".encode("utf-8-sig"))
    said = cli("trials", *NAMES, "--out", "study", "--starts", "starts.txt").stdout
    assert not re.search("falcon|tortoise", said.partition("That was the last start")[0])
    rows = robowb.Rollouts.read("study").rows
    assert rows["success"].tolist() == [True, True, False, False]
    assert rows["task"].tolist() == ["left", "right é"] * 2 and not [*Path("study").glob(".next*")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs whose policies take a camera and a state."""
    folder = tmp_path_factory.mktemp("runs")
    options = {"env": "two_room", "env_options": {"size": 64, "max_steps": 5}, "eval_episodes": 0}
    from robowb.methods.imitation import Imitation

    method = Imitation(preset="smoke", **options)
    return [
        robowb.fit(method, seed=n, out=folder / name, steps=2).path for n, name in enumerate(NAMES)
    ]


def test_a_lerobot_robot_is_sent_what_the_policy_gives(runs, monkeypatch):
    with_room(monkeypatch)
    monkeypatch.syspath_prepend(ROOT / "tests/plugins")
    monkeypatch.setenv("HF_LEROBOT_HOME", os.path.abspath("lerobot"))
    answering(monkeypatch, lambda question: "y" * ("succeed" in question))
    words = ["trials", *runs, "--out", "study", "--robot", "room", "--starts", 1, "--seconds", 0.3]
    assert "--camera" in cli(*words, code=2).stderr and not Path("sent.jsonl").exists()
    assert "port" in cli(*words, "-p", "port", "x", code=2).stderr
    words += ["--camera", "pixels=top", "-p", "id", "007"]
    first = re.search(r"(\w+) plays", cli(*words, "--unblinded").stdout.partition("Trial 1")[2])[1]

    policy = robowb.load_policy(runs[NAMES.index(first)])
    policy.reset(seed=20_000_000)
    room = robowb.make_env("two_room", size=64)
    seen, _ = room.reset(seed=7)
    assert len(sent(7)) == 6
    for action in sent(7)[:3]:
        np.testing.assert_array_equal(action, policy.select_action(seen | {"state": seen["goal"]}))
        seen, *_ = room.step(action)


def verdicts():
    lines = map(json.loads, Path("study/verdicts.log").read_text().splitlines())
    return [(line["trial"], line["success"]) for line in lines if "success" in line]


class Operator:
    """Says yes to every other trial. At `killed_at` they leave a verdict's note unanswered."""

    def __init__(self):
        self.screen = ""

    def answer(self, question, killed_at):
        trial = re.search(r"Did trial (\d+)", question)
        if "note" in question and len(verdicts()) == killed_at:
            return None
        return "ny"[int(trial[1]) % 2] if trial else ""

    def check(self):
        before, _, after = self.screen.partition("That was the last start")
        assert not re.search("falcon|tortoise", before.partition("Trial 1")[2])
        assert "3 trials done so far" in before and "falcon" in after and "tortoise" in after
        assert verdicts() == [(n, n % 2 == 0) for n in range(6)]


def test_a_study_in_a_terminal_is_killed_half_way_and_continued(runs):
    operator = Operator()
    words = [ROBOWB, "trials", *runs, "--out", "study", "--env", "two_room", "--starts", "3"]
    for killed_at in (3, None):
        screen, terminal = pty.openpty()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
        with subprocess.Popen([*words, "-p", "max_steps", "4"], **streams) as command:
            while select.select([screen], [], [], 0.2)[0] or command.poll() is None:
                if select.select([screen], [], [], 0)[0]:
                    operator.screen += os.read(screen, 9999).decode()
                    if operator.screen.endswith(" > "):
                        answer = operator.answer(operator.screen.splitlines()[-1], killed_at)
                        command.kill() if answer is None else os.write(
                            screen, f"{answer}\n".encode()
                        )
        assert command.returncode == (-9 if killed_at else 0), operator.screen
        for descriptor in (screen, terminal):
            os.close(descriptor)
    operator.check()


def test_a_study_in_a_cell_is_killed_half_way_and_continued():
    operator = Operator()
    cell = "import robowb; from mock_arm import MockArm, steady\n"
    cell += "policies = {'falcon': steady(1), 'tortoise': steady(-1)}\n"
    cell += "robowb.trials(policies, 'study', env=MockArm(), starts=3)"

    def show(message):
        content = message["content"]
        operator.screen += content.get("text") or str(
            content.get("data") or content.get("traceback", "")
        )

    for killed_at in (3, None):
        manager = KernelManager(transport="ipc", ip=os.path.abspath("k"))
        manager.start_kernel(stderr=subprocess.DEVNULL)
        client = manager.blocking_client()
        client.start_channels()

        def reply(message, client=client, killed_at=killed_at):
            operator.screen += (question := message["content"]["prompt"])
            if (answer := operator.answer(question, killed_at)) is None:
                raise InterruptedError
            client.input(answer)

        try:
            client.wait_for_ready(120)
            client.execute_interactive(
                cell, allow_stdin=True, output_hook=show, stdin_hook=reply, timeout=120
            )
        except InterruptedError:
            assert killed_at
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
    operator.check()


CLEAN = "policy,episode,success,note\n"
CLEAN += "".join(f"new,{n},1,\nold,{n},{int(n < 3)},\n" for n in range(1, 10))
CLEAN += 'new,10,0,"slipped, twice"\nold,10,0,=1+1\n'


def saved_as(separator=",", ending="\n", change=lambda rows: rows):
    text = io.StringIO()
    rows = change(list(csv.reader(io.StringIO(CLEAN))))
    csv.writer(text, delimiter=separator, lineterminator=ending).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        saved_as(";", "\r\n"),
        CLEAN.replace("note", "Notes"),
        saved_as("\t", "\r"),
        "\ufeffsep=;\n" + saved_as(";"),
        "Trials of March,,,\n\n"
        + saved_as(change=lambda rows: [*rows[:5], [""] * 4, [], *rows[5:]]),
        saved_as(change=lambda rows: [[cell.upper() for cell in rows[0]], *rows[1:]]),
        saved_as(change=lambda rows: [[*row[::-1], ""] for row in rows]),
        CLEAN.replace(",1,\n", ", TRUE ,\n").replace(",0,", ",No,").replace("new,2,", "new ,2.0,"),
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_ones_result(text):
    Path("trials.csv").write_bytes(text.encode())
    found = robowb.Rollouts.from_table("trials.csv")
    assert found.records == robowb.Rollouts.from_table(pd.read_csv(io.StringIO(CLEAN))).records
    assert (found.metrics["success_count"], found.metrics["old_success_count"]) == (9, 2)
    assert found.compare("old").p == pytest.approx(2 / 2**7)


def test_a_workbook_is_read_and_other_episodes_get_an_unpaired_test():
    frame = pd.read_csv(io.StringIO(CLEAN)).drop(columns="note").astype({"success": bool})
    frame[:-1].to_excel("trials.xlsx", startrow=2, index=False)
    found = robowb.Rollouts.from_table("trials.xlsx")
    # Fisher's test of 9 in 10 against 2 in 9, by the hypergeometric law.
    assert found.compare("old").p == pytest.approx((11 + 55 * 8 + 55) / 92378)
    assert "Fisher" in repr(found)
    found.save("played")
    assert robowb.compare("played").summary()["mean"].tolist() == [0.9, 2 / 9]
    with pytest.raises(robowb.BadInput, match="same episodes"):
        robowb.Rollouts.from_table("trials.xlsx", sequential=True)


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (CLEAN.replace("twice", "très").encode("cp1252"), "not UTF-8"),
        (CLEAN.replace('"', "").encode(), "Row 20 .* more cells than the header"),
        ((CLEAN + "Total,,11,\n").encode(), "Row 22 .* has no episode"),
        (CLEAN.replace("success", "result").encode(), "no column 'success'"),
        (b"", "no column 'policy'"),
        (b"policy;episode;success\n", "no trials"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(content, advice):
    Path("trials.csv").write_bytes(content)
    with pytest.raises(robowb.BadInput, match=advice):
        robowb.Rollouts.from_table("trials.csv")
