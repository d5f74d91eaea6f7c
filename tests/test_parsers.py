"""Seeded property tests of what reads users' text: it gives the right value, or one refusal."""

import contextlib
import json
import math
import sys
from pathlib import Path
from typing import Any, Literal

import pytest
import yaml
from commands import call
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import robowb
from robowb.base.files import read_json, to_json
from robowb.base.parameters import read_cell
from robowb.base.settings import Settings
from robowb.base.settings import settings as read_settings
from robowb.base.values import convert, read_yaml
from robowb.cli import parse
from robowb.jobs.grid import make_grid, read_spec
from robowb.jobs.slurm import read_pairs
from robowb.runs.metrics import read_rows

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
or_refused = contextlib.suppress(robowb.BadInput)


def soup(*pieces):
    """Text that is mostly made of a language's own pieces, which gets further than noise."""
    piece = st.one_of(*[st.sampled_from(pieces)] * 4, st.text(max_size=2))
    return st.lists(piece, max_size=10).map("".join)


VALUES = soup(*"[]{}(),: -.'\"&*!#\\_019eaj", "nan", "inf", "1e999", "None", "true", "b'", "...")
NAMES = st.from_regex(r"[a-z]{1,6}_[a-z]{1,3}", fullmatch=True)
FINITE = st.floats(allow_nan=False, allow_infinity=False)
WHOLE = st.integers(-(10**20), 10**20)
TREES = st.recursive(
    st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=8,
)
KINDS = [int, float, bool, str, Any, int | None, list[int], list[str], tuple[int, float]]
KINDS += [dict[str, Any], list[dict[str, object]], Literal["a", "1"], int | str]


@seeded
@given(WHOLE | FINITE | st.booleans() | st.lists(WHOLE, min_size=1) | st.lists(FINITE, min_size=1))
def test_a_value_that_is_typed_as_python_prints_it_comes_back(value):
    kind = list[type(value[0])] if isinstance(value, list) else type(value)
    for declared in (kind, kind | None, Any):
        assert repr(convert("x", str(value), declared)) == repr(value)


@seeded
@given(VALUES)
def test_any_text_is_refused_or_gives_a_value_that_a_run_can_record(text):
    assert convert("x", text, str) == text
    for kind in KINDS:
        with or_refused:
            json.dumps(value := convert("x", text, kind), allow_nan=False)
            assert kind not in (int, float, bool) or type(value) is kind


@seeded
@given(st.dictionaries(NAMES, WHOLE | FINITE | st.text() | st.lists(WHOLE) | st.none()))
def test_a_parameters_cell_gives_its_defaults(values):
    cell = "\n".join(f"{name} = {value!r}  # about {name}" for name, value in values.items())
    found = {name: (p.default, p.help) for name, p in read_cell(cell).items()}
    assert found == {name: (value, f"about {name}") for name, value in values.items()}


ANNOTATIONS = st.recursive(
    st.sampled_from(["int", "str", "None", "list", "dict", "Optional", "Literal", "'a'", "1", "X"]),
    lambda inner: st.builds(
        str.format, st.sampled_from(["{}[{}]", "{} | {}", "({}, {})"]), inner, inner
    ),
    max_leaves=4,
)


@seeded
@given(ANNOTATIONS, st.sampled_from(["None", "1", "'a'", "[1]", "{[1]: 2}"]) | VALUES, VALUES)
def test_any_parameters_cell_is_read_or_refused(annotation, default, comment):
    with or_refused:
        for name, parameter in read_cell(f"x: {annotation} = {default}  # {comment}").items():
            assert name.isidentifier()
            convert(name, "1", parameter.kind)


@seeded
@given(st.dictionaries(NAMES, TREES), st.booleans(), st.booleans())
def test_yaml_comes_back_as_the_text_that_was_written(values, in_flow, windows):
    text = yaml.safe_dump(values, default_flow_style=in_flow)
    content = text.replace("\n", "\r\n").encode("utf-8-sig") if windows else text.encode()
    Path("p.yaml").write_bytes(content)
    assert read_yaml(Path("p.yaml"), "the file", "a: 1") == values


@seeded
@given(
    soup("a: ", "- ", "\n", "  ", *"[]{},?|>\t\"'", "&x ", "*x ", "!!set ", "\\UFFFFFFFF", "---")
)
def test_any_yaml_is_read_or_refused(text):
    Path("p.yaml").write_text(text)
    with or_refused:
        assert to_json(read_yaml(Path("p.yaml"), "the file", "a: 1")).startswith("{")


@seeded
@given(st.data())
def test_any_sweep_is_refused_or_has_distinct_typed_runs(data):
    names = st.sampled_from(["seed", "lr", "devices", "allow_change", "out", "x"])
    values = st.sampled_from(["1", "2", "1.0", "", "x"])
    some = st.dictionaries(names, values | st.lists(values, max_size=3) | TREES, max_size=2)
    parts = {"grid": some | TREES, "parameters": some, "include": st.lists(some) | TREES}
    spec = data.draw(st.fixed_dictionaries({}, optional=parts | {"metric": TREES}))
    Path("s.yaml").write_text(yaml.safe_dump({"notebook": "babyai", **spec}))
    with or_refused:
        points = make_grid(read_spec(Path("s.yaml")), {}).points
        assert len(set(map(to_json, points))) == len(points) > 0
        assert all(isinstance(point.get("seed") or 0, int) for point in points)


@seeded
@given(soup("\n", "runs_dir", "grace_seconds", "wandb_mode", *" =:#;%$~[]'\"-1\0", "nan"))
def test_any_settings_file_is_read_or_refused(text):
    Path("settings.ini").write_text(f"[robowb]\n{text}")
    with or_refused:
        found = read_settings()
        assert isinstance(found, Settings) and found.runs_dir.is_absolute()
        assert 0 <= found.grace_seconds < math.inf and "\0" not in str(found.runs_dir)


@seeded
@given(NAMES, st.text(min_size=1).filter(lambda text: "\0" not in text and text[0] != "-") | FINITE)
def test_the_command_hands_on_a_value_as_it_was_typed(name, value):
    assert parse(["run", "babyai", "-p", name, str(value)]).parameter == [[name, str(value)]]


@seeded
@given(st.lists(soup("time", "=", "--", "-", " ", "\n", "1"), max_size=3))
def test_any_option_of_sbatch_is_read_or_refused(words):
    with or_refused:
        assert len(read_pairs(words)) <= len(words)


ROWS = st.fixed_dictionaries(
    {},
    optional={
        "step": st.integers(0, 5) | WHOLE | st.floats() | TREES,
        "kind": st.sampled_from(["train", "eval"]) | TREES | st.none(),
        "loss": st.floats() | TREES | st.integers(10**400, 10**401),
    },
)


@seeded
@given(st.lists(ROWS.map(json.dumps) | VALUES, max_size=5))
def test_any_log_is_refused_or_has_whole_steps(lines):
    Path("log.jsonl").write_text("\n".join(lines) + "\n")
    with or_refused:
        assert all(isinstance(row["step"], int) for row in read_rows(Path("log.jsonl")))
    with or_refused:
        assert robowb.read_metrics("log.jsonl")["step"].dtype.kind == "i"


def test_json_that_is_nested_without_end_counts_as_damaged():
    Path("log.jsonl").write_text('{"kind": "train", "step": 1}\n' + "[" * 10**6 + "\n")
    assert len(read_rows(Path("log.jsonl"))) == len(robowb.read_metrics("log.jsonl")) == 1
    Path("deep.json").write_text("[" * 10**6)
    with pytest.raises(robowb.BadInput, match="damaged"):
        read_json(Path("deep.json"))


def test_oversized_files_are_refused_within_a_memory_cap():
    aliases = ["a0: &a0 [x]"] + [f"a{n}: &a{n} [{f'*a{n - 1}, ' * 10}]" for n in range(1, 12)]
    Path("aliases.yaml").write_text("\n".join(aliases))
    Path("deep.yaml").write_text("seed: " + "[" * 100_000)
    with open("huge.yaml", "wb") as file:
        file.truncate(2**36)
    Path("wide.yaml").write_text(
        "notebook: babyai\ngrid:\n"
        + "".join(f"  {name}: {list(range(1, 1000))}\n" for name in ("seed", "width", "steps"))
    )
    inline = "[" + ", ".join(line.partition(": ")[2] for line in aliases) + "]"
    cases = {
        "aliases that expand": ["run", "babyai", "-f", "aliases.yaml"],
        "devices has aliases": ["run", "babyai", "-p", "devices", inline],
        "20 levels": ["sweep", "deep.yaml"],
        "larger than 256 KiB": ["run", "babyai", "-f", "huge.yaml"],
        "1,000 is the most": ["sweep", "wide.yaml"],
    }
    script = f"""
import resource, sys
import robowb.jobs.sweep, robowb.cli, robowb.cli.commands, psutil
cap = psutil.Process().memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for sys.argv[1:] in {list(cases.values())!r}:
    assert robowb.cli.main() == 2
"""
    said = call(sys.executable, "-c", script).stderr.splitlines()
    assert [advice for advice, line in zip(cases, said, strict=True) if advice not in line] == []
