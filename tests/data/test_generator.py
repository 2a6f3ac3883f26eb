from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from dytag_dist import generate
from dytag_dist.cli import main
from dytag_dist.data.dataset import as_matrix
from dytag_dist.data.generator.phrases import SUBJECTS
from dytag_dist.data.generator.profiles import PROFILES, scaled_profile
from dytag_dist.data.generator.stream import SyntheticStream


def columns(dataset, table, *names):
    rows = dataset.read(table)
    return [rows[name].to_numpy() for name in names]


def check_shape(profile, seed):
    chunks = list(SyntheticStream(profile, np.random.default_rng(seed)))
    src, dst, time, label = (
        np.concatenate([getattr(chunk, name) for chunk in chunks]) for name in ("src", "dst", "time", "label")
    )
    degrees = np.bincount(np.concatenate([src, dst]))
    assert (len(src), len(degrees), np.count_nonzero(degrees)) == (
        profile.events,
        profile.nodes,
        profile.nodes,
    )
    assert np.all(np.diff(time) >= 0) and len(np.unique(time)) == profile.timestamps
    assert label.min() >= 0 and label.max() < profile.classes
    assert np.all(src != dst)
    if len(profile.sides) == 2:
        assert src.max() < profile.sides[0] <= dst.min()
    return degrees, label


def test_at_scale_one_the_counts_are_the_published_ones():
    profile = scaled_profile("icews1819", 1)
    degrees, label = check_shape(profile, 0)
    assert (len(degrees), len(label), len(set(label)), profile.timestamps) == (31_796, 1_100_071, 266, 730)
    assert np.sort(degrees)[-len(degrees) // 10 :].sum() > 0.5 * degrees.sum()


@pytest.mark.parametrize("like", PROFILES)
@given(scale=st.floats(0.00015, 0.003), seed=st.integers(0, 2**64))
def test_any_scale_has_its_sizes_and_an_event_for_every_node(like, scale, seed):
    profile = scaled_profile(like, scale)
    assert abs(profile.events - PROFILES[like].events * scale) <= 0.5
    check_shape(profile, seed)


def test_the_seed_decides_the_events_with_or_without_vectors(tmp_path):
    first, again, other, wide = (
        generate(tmp_path / str(number), "yelp", 0.003, vectors, seed)
        for number, (vectors, seed) in enumerate([(None, 1), (None, 1), (None, 2), (12, 1)])
    )
    assert first.manifest.fingerprint == again.manifest.fingerprint != other.manifest.fingerprint
    names = ["src", "dst", "time", "label"]
    assert first.read("events", names) == wide.read("events", names)
    events, nodes = first.manifest.events, first.manifest.nodes
    assert len(set(first.read("texts")["text"].to_pylist())) == first.manifest.texts == events + nodes
    assert np.unique(as_matrix(wide.read("event_vectors")["vector"]), axis=0).shape == (events, 12)
    assert wide.manifest.texts == 0


def late_pairs(dataset):
    """The last events' true and false pairs, and the pairs before them."""
    src, dst = columns(dataset, "events", "src", "dst")
    cut = int(0.9 * len(src))
    false = np.random.default_rng(0).choice(np.unique(dst), len(src) - cut)
    pairs = [*zip(src[cut:], dst[cut:], strict=True), *zip(src[cut:], false, strict=True)]
    return pairs, np.arange(len(pairs)) < len(false), list(zip(src[:cut], dst[:cut], strict=True))


def test_text_and_history_each_predict_links_and_text_predicts_labels(tmp_path):
    dataset = generate(tmp_path, "enron", 0.02)
    texts = np.array([None, *dataset.read("texts")["text"].to_pylist()])
    node_texts = texts[columns(dataset, "nodes", "text")[0]]
    assert len(texts) < 2000  # so that a demo is encoded in seconds

    pairs, is_true, past = late_pairs(dataset)
    topic = [
        next(i for i, line in enumerate(SUBJECTS) if text.split()[2] in line.split()) for text in node_texts
    ]
    met, visits = set(past), Counter(dst for _, dst in past)
    assert roc_auc_score(is_true, [topic[src] == topic[dst] for src, dst in pairs]) > 0.8
    assert roc_auc_score(is_true, [pair in met for pair in pairs]) > 0.65
    assert roc_auc_score(is_true, [visits[dst] for _, dst in pairs]) > 0.65

    dst, label = columns(dataset, "events", "dst", "label")
    words = CountVectorizer(token_pattern="[a-z]+").fit_transform(node_texts)[dst]
    accuracy = LogisticRegression().fit(words[:4000], label[:4000]).score(words[-2000:], label[-2000:])
    assert accuracy > 0.7 > 0.5 > np.bincount(label).max() / len(label)


def test_ready_vectors_predict_links(tmp_path):
    dataset = generate(tmp_path, "amazon_movies", 0.003, vectors=128)
    vectors = as_matrix(dataset.read("node_vectors")["vector"]).astype(np.float32)
    vectors = vectors[columns(dataset, "nodes", "vector")[0] - 1]
    pairs, is_true, _ = late_pairs(dataset)
    assert roc_auc_score(is_true, [vectors[src] @ vectors[dst] for src, dst in pairs]) > 0.8


@pytest.mark.parametrize("option", ["--scale=0", "--scale=nan", "--scale=1e-9", "--vectors=0", "--seed=-1"])
def test_a_bad_option_is_named_and_writes_nothing(tmp_path, capsys, option):
    assert main(["generate", str(tmp_path / "data"), "--like", "yelp", option]) == 1
    assert option[2:].partition("=")[0] in capsys.readouterr().err
    assert not (tmp_path / "data").exists()


def test_the_command_never_overwrites(tmp_path, capsys):
    command = ["generate", str(tmp_path), "--like", "enron", "--scale", "0.001"]
    assert [main(command), main(command)] == [0, 1]
    printed = capsys.readouterr()
    assert "798 events, 43 nodes" in printed.out and "already holds a dataset" in printed.err
