import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler

from dytag_dist.config.data import CacheConfig, DataConfig
from dytag_dist.data import inputs
from dytag_dist.data.cache import MachineCache
from dytag_dist.data.loading import load_graph, open_data
from dytag_dist.data.manifest import Layout, TimeFormat
from dytag_dist.data.vectors import DEFAULT_ENCODER
from dytag_dist.data.writer import DatasetWriter
from dytag_dist.errors import ConfigError, DataError
from dytag_dist.text.dataset_encoder import feature_shapes
from tests.support.encoders import save_tiny_encoder, scaled, write_text_dataset
from tests.support.runs import tiny_config
from tests.support.streams import random_events, write_stream

TEXTS, READY = 12, 7
makeup = st.fixed_dictionaries({name: st.booleans() for name in ("text", "vector", "features")})


def write(folder, has, rng, time="int64"):
    """A dataset whose nodes and events have the inputs that `has` marks. Returns its tables."""
    widths = {
        f"{kind[:-1]}_{name}_width": width * has[kind][column]
        for kind in has
        for column, name, width in [("vector", "vector", 5), ("features", "feature", 3)]
    }
    src, dst = rng.integers(9, size=(2, 23))
    times = np.sort(1_700_000_000 + 9 * rng.random(23)).astype(time)
    tables = {
        "events": {"src": src, "dst": dst, "time": times, "label": rng.integers(-1, 2, 23)},
        "nodes": {"id": list("abcdefghi")},
    }
    for kind, count in [("nodes", 9), ("events", 23)]:
        if has[kind]["text"]:
            tables[kind]["text"] = np.append(rng.integers(TEXTS + 1, size=count - 2), [0, 3])
            tables["texts"] = {"text": [f"text {number}" for number in range(TEXTS)]}
        if has[kind]["vector"]:
            tables[kind]["vector"] = rng.integers(READY + 1, size=count)
            tables[f"{kind[:-1]}_vectors"] = {"vector": rng.normal(0, 300, (READY, 5)).astype(np.float16)}
        if has[kind]["features"]:
            tables[kind]["features"] = (rng.normal(size=(count, 3)) * [1e30, 1, 0]).astype(np.float32)
    with DatasetWriter(folder, Layout(time=TimeFormat(dtype=time), **widths), shard_rows=5) as writer:
        for table, columns in tables.items():
            writer.add(table, columns)
        writer.commit(["no", "yes"], {})
    return tables


def store_vectors(config, vectors):
    encoding = open_data(config)[2]
    if encoding:
        encoding.begin("a revision", vectors.shape[1])
        for shard in encoding.missing_shards():
            numbers = encoding.dataset.read_shard("texts", shard)["number"].to_numpy()
            encoding.write_shard(shard, numbers, vectors[numbers - 1])
        encoding.finish()


def expected_inputs(tables, kind, encoded, prefers_text):
    columns = tables[kind]
    parts = [np.zeros((len(next(iter(columns.values()))), 0))]
    if "text" in columns and (prefers_text or "vector" not in columns):
        parts.append(scaled(np.pad(encoded, ((1, 0), (0, 0))))[columns["text"]])
    elif "vector" in columns:
        ready = tables[f"{kind[:-1]}_vectors"]["vector"]
        parts.append(scaled(np.pad(ready, ((1, 0), (0, 0))))[columns["vector"]])
    if "features" in columns:
        features = columns["features"].astype(np.float64)
        scaler = StandardScaler().fit(features[: (len(features) + 1) // 2])
        parts.append(np.arcsinh(scaler.transform(features)))
    return np.hstack(parts)


@given(makeup, makeup, st.sampled_from([None, "some/encoder"]), st.sampled_from(["int64", "float64"]))
def test_any_mix_of_inputs_loads_as_written(tmp_path_factory, nodes, events, encoder, time):
    folder, rng = tmp_path_factory.mktemp("mix"), np.random.default_rng(0)
    tables = write(folder / "data", {"nodes": nodes, "events": events}, rng, time)
    config = DataConfig(path=str(folder / "data"), encoder=encoder, pooling="mean", prefix="")
    encoded = rng.normal(0, 0.01, (TEXTS, 4)).astype(np.float16)
    store_vectors(config, encoded)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inputs, "BLOCK_VALUES", 10)
        graph = load_graph(open_data(config), MachineCache(CacheConfig(dir=str(folder / "cache"))))

    for name in ("src", "dst", "time"):
        np.testing.assert_array_equal(getattr(graph, name), tables["events"][name], strict=True)
    np.testing.assert_array_equal(graph.label, tables["events"]["label"].astype(np.int32), strict=True)
    assert (graph.classes, graph.nodes) == (("no", "yes"), 9)
    for kind, features in [("nodes", graph.node_features), ("events", graph.event_features)]:
        expected = expected_inputs(tables, kind, encoded, prefers_text=encoder is not None)
        np.testing.assert_allclose(features.vectors[features.rows], expected, rtol=2e-3, atol=1e-4)
        assert (features.vectors.dtype, features.rows.dtype) == (np.float16, np.int64)
        assert not features.vectors[0].any()
        assert feature_shapes(open_data(config))[kind] == features.vectors.shape
        if features.vectors.shape[1] == 4:
            assert len(features.vectors) == len(set(tables[kind]["text"]))
    assert open_data(open_data(config).config).config == open_data(config).config


@pytest.mark.parametrize(
    ("text", "vector", "asked", "pinned"),
    [
        (True, False, None, DEFAULT_ENCODER),
        (True, True, None, "dataset"),
        (True, True, "some/encoder", "some/encoder"),
        (False, True, "some/encoder", "dataset"),
        (False, False, "some/encoder", None),
    ],
)
def test_the_encoder_follows_what_the_dataset_has(tmp_path, text, vector, asked, pinned):
    has = {"text": text, "vector": vector, "features": False}
    write(tmp_path, {"nodes": has, "events": has}, np.random.default_rng(0))
    assert (
        open_data(DataConfig(path=str(tmp_path), encoder=asked, pooling="mean", prefix="")).config.encoder
        == pinned
    )


def test_a_pinned_config_survives_an_append_and_another_working_directory(tmp_path, monkeypatch):
    write_text_dataset(tmp_path / "data", ["one", "two"])
    (tmp_path / "model").mkdir()
    monkeypatch.chdir(tmp_path)
    pinned = open_data(DataConfig(path="data", encoder="model")).config
    write_text_dataset(tmp_path / "data", ["three"], append=True)
    monkeypatch.chdir(os.sep)
    assert open_data(pinned).config == DataConfig(
        path=str(tmp_path / "data"), version=1, encoder=str(tmp_path / "model"), pooling="mean", prefix=""
    )


def test_shapes_are_known_before_encoding(tmp_path):
    write_text_dataset(tmp_path / "data", list("vwxyz"))
    config = DataConfig(path=str(tmp_path / "data"), encoder=save_tiny_encoder(tmp_path / "tiny"))
    assert feature_shapes(open_data(config)) == {"nodes": (3, 16), "events": (6, 16)}


def test_encoders_share_the_events(tmp_path):
    write_text_dataset(tmp_path / "data", ["one", "two"])
    cache = MachineCache(CacheConfig(dir=str(tmp_path / "cache")))
    for width in (2, 3):
        config = DataConfig(path=str(tmp_path / "data"), encoder=f"width/{width}", pooling="mean", prefix="")
        store_vectors(config, np.ones((2, width), np.float16))
        assert load_graph(open_data(config), cache).node_features.vectors.shape == (3, width)
    assert len(cache.entries()) == 1 + 2 * 2


def test_mistakes_are_named(tmp_path):
    dataset = write_text_dataset(tmp_path / "data", ["one", "two"])
    config, cache = (
        DataConfig(path=str(tmp_path / "data")),
        MachineCache(CacheConfig(dir=str(tmp_path / "c"))),
    )
    with pytest.raises(ConfigError, match=r"data\.path is not set"):
        open_data(DataConfig())
    with pytest.raises(ConfigError, match="no vectors came"):
        open_data(DataConfig(path=config.path, encoder="dataset"))
    store_vectors(config, np.ones((2, 2), np.float16))
    (dataset.location / dataset.manifest.shards["events"][0].path).write_bytes(b"cut")
    with pytest.raises(DataError, match="damaged"):
        load_graph(open_data(config), cache)
    assert cache.entries() == []


def test_features_are_never_scaled_by_events_after_the_training_period(small_dataset, tmp_path):
    tiny_config(small_dataset, tmp_path, "moment", {"split.train": 0.5})
    with pytest.raises(ConfigError, match="first 120 of 240 events"):
        tiny_config(small_dataset, tmp_path, "moment", {"split.train": 0.49})
    featureless = write_stream(tmp_path / "plain", *random_events(), event_width=0)
    assert tiny_config(featureless, tmp_path, "moment", {"split.train": 0.2}).split.train == 0.2
