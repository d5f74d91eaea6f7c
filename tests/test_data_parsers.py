"""Seeded properties of the data layer's parsers: each gives the right value, or a refusal."""

import io
import json
import os
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from robowb.base.errors import BadInput
from robowb.data.columns import id_list
from robowb.data.images import read_size
from robowb.data.limits import DEEPEST, PastLimit, ids_text, parse_json
from robowb.data.readers.lerobot_meta import fill_template
from robowb.data.readers.reader import parse_array

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def pieced(*pieces):
    """Text from a language's own pieces, which gets further than random characters do."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=1), max_size=7).map("".join)


@seeded
@given(st.lists(st.tuples(st.integers(0, 10**7), st.integers(0, 20)), min_size=1, max_size=8))
def test_ids_are_those_of_their_spans_and_are_read_as_they_are_shown(spans):
    wanted = sorted({first + step for first, more in spans for step in range(more + 1)})
    text = ", ".join(f"{first}-{first + more}" if more else str(first) for first, more in spans)
    for ids in (text, f"[{text}]", wanted[::-1], ids_text(wanted).partition(" ")[2]):
        assert id_list("episodes", ids).tolist() == wanted


@seeded
@given(pieced("0", "12", "-", ",", " ", "[", "]", "٣", "²", "9" * 9))
def test_any_text_gives_rising_ids_or_a_refusal(text):
    try:
        ids = id_list("episodes", text)
    except BadInput as error:
        assert str(error).startswith("episodes ")
    else:
        written = list(map(int, re.findall(r"\d+", text)))
        assert (np.diff(ids) > 0).all() and (ids[0], ids[-1]) == (min(written), max(written))


@seeded
@given(
    st.integers(1, 9999), st.integers(1, 9999), st.sampled_from(["{}x{}", "({}, {})", "{} × {}"])
)
def test_a_size_is_read_in_each_spelling(height, width, form):
    assert read_size(form.format(height, width)) == read_size([height, width]) == (height, width)


@seeded
@given(pieced("0", "96", "x", ",", "-", ".", "(", ")", " ") | st.floats() | st.lists(st.integers()))
def test_anything_gives_a_size_or_a_refusal(size):
    try:
        sides = read_size(size)
    except BadInput as error:
        assert "120x160" in str(error)
    else:
        assert len(sides) == 2 and all(1 <= side <= 9999 for side in sides)


@seeded
@given(
    pieced(
        "..", "/", "a", "{", "}", "{key}", "{key.upper}", "{key[0]}", "{n:c}", "{n:9999}", "{n:{n}}"
    ),
    pieced("..", "/", "../", "top"),
    st.integers(0, 10**6),
)
def test_no_template_leaves_the_folder_or_grows(template, key, number):
    if (path := fill_template(template, {"key": key, "n": number})) is not None:
        assert os.path.normpath(os.path.join("/set", path)) == f"/set/{path}"
        assert len(path) < 200 and "method" not in path and "\0" not in path


@seeded
@given(st.text("abc._-").map("top".__add__), st.integers(0), st.integers(1, 12))
def test_a_usual_template_is_filled(key, number, width):
    path = fill_template(f"videos/{{key}}/{{n:0{width}d}}.mp4", {"key": key, "n": number})
    assert path == f"videos/{key}/{str(number).zfill(width)}.mp4"


@seeded
@given(st.integers(0, 2 * DEEPEST), st.randoms(use_true_random=False), pieced("[" * 40, "{", '"'))
def test_json_is_refused_exactly_when_it_is_too_deep(depth, random, value):
    for _ in range(depth):
        value = random.choice([[1, value], {"a": value, "b": None}])
    if depth <= DEEPEST:
        assert parse_json(json.dumps(value)) == parse_json(json.dumps(value).encode()) == value
    else:
        with pytest.raises(PastLimit):
            parse_json(json.dumps(value))


@seeded
@given(
    arrays.arrays(
        arrays.integer_dtypes() | arrays.floating_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    ),
    st.sampled_from("CF"),
)
def test_an_array_is_read_as_numpy_wrote_it_unless_it_is_cut(array, order):
    np.save(saved := io.BytesIO(), np.asarray(array, order=order))
    np.testing.assert_array_equal(parse_array(saved.getvalue(), "x"), array, strict=True)
    if array.size:
        with pytest.raises(BadInput, match="and stores"):
            parse_array(saved.getvalue()[:-1], "x")
