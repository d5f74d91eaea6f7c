"""PRISE's tokeniser, against a plain implementation of its rules."""

import collections
import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from robowb.methods.prise.bpe import GAP, Vocabulary, end_to_end, spelt, trained_tokenizer

CODES = 4
# Runs of one code are what a robot gives, and where overlaps matter. The last code is never seen.
runs = st.lists(st.tuples(st.integers(0, CODES - 2), st.integers(1, 7)), max_size=10)
corpora = st.lists(
    runs.map(lambda own: [code for code, count in own for _ in range(count)]),
    min_size=1,
    max_size=6,
)
limits = st.tuples(st.integers(CODES, 25), st.integers(1, 4), st.integers(1, 9))
any_codes = st.lists(st.integers(0, CODES - 1), max_size=30)
often = settings(max_examples=200, deadline=None, derandomize=True, database=None)


def merged(word, pair, token):
    found, step = [], 0
    while step < len(word):
        hit = tuple(word[step : step + 2]) == tuple(pair)
        found.append(token if hit else word[step])
        step += 1 + hit
    return found


def plain_merges(corpus, size, min_frequency, max_length):
    lengths, merges = [1] * CODES, []
    while len(lengths) < size:
        counts = collections.Counter(pair for word in corpus for pair in itertools.pairwise(word))
        allowed = [
            (-count, pair)
            for pair, count in counts.items()
            if count >= min_frequency and lengths[pair[0]] + lengths[pair[1]] <= max_length
        ]
        if not allowed:
            break
        _, pair = min(allowed)
        corpus = [merged(word, pair, len(lengths)) for word in corpus]
        merges.append(list(pair))
        lengths.append(lengths[pair[0]] + lengths[pair[1]])
    return merges


def plain_encoding(codes, merges):
    for token, pair in enumerate(merges, CODES):
        codes = merged(codes, pair, token)
    return codes


@often
@given(corpora, limits)
def test_the_merges_are_those_of_the_rules(corpus, limits):
    assert Vocabulary.learn(corpus, CODES, *limits).merges == plain_merges(corpus, *limits)


@often
@given(corpora, limits, any_codes)
def test_any_codes_are_encoded_in_the_learned_order_and_come_back(corpus, limits, other):
    vocabulary = Vocabulary.learn(corpus, CODES, *limits)
    theirs = trained_tokenizer(corpus, CODES, *limits)
    for codes in [other, *corpus]:
        tokens = vocabulary.encode(codes)
        assert tokens == plain_encoding(codes, vocabulary.merges) == theirs.encode(spelt(codes)).ids
        assert vocabulary.decode(tokens) == codes


@often
@given(corpora, limits, any_codes)
def test_a_target_is_the_first_token_of_its_own_episodes_rest(corpus, limits, other):
    vocabulary, episodes = Vocabulary.learn(corpus, CODES, *limits), [*corpus, other]
    expected = []
    for codes in episodes:
        firsts = [plain_encoding(codes[t:], vocabulary.merges)[0] for t in range(len(codes))]
        for t, token in enumerate(map(vocabulary.tokens.__getitem__, firsts)):
            assert list(token) == codes[t : t + len(token)]
        expected += [*firsts, GAP]
    assert vocabulary.targets(end_to_end(episodes)).tolist() == expected


@often
@given(corpora, any_codes)
def test_without_room_for_merges_the_targets_are_the_codes(corpus, codes):
    assert Vocabulary.learn(corpus, CODES, CODES, 1, 20).targets(codes).tolist() == codes


def test_nothing_is_merged_across_episodes_or_gaps():
    assert not Vocabulary.learn([[0], [0], [0, GAP, 0]], CODES, 20, 1, 20).merges
