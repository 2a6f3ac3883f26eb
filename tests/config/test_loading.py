import pytest
from hypothesis import given
from hypothesis import strategies as st

from dytag_dist.config import load_config, to_yaml, with_changes
from dytag_dist.errors import ConfigError, DytagError


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(str(path), overrides)

    return load


@pytest.mark.parametrize(
    "text", ["007", "1e-4", "1.10", "no", "true", "2024-01-05", "12:30", "0x1F", "1_000"]
)
def test_a_path_that_looks_like_another_type_stays_as_typed(load, text):
    assert load(f"run:\n  dir: {text}").run.dir == text
    assert load(f"run.dir: {text}").run.dir == text
    assert load("", f"run.dir={text}").run.dir == text


@pytest.mark.parametrize(
    "text", ["a: b #c", "[x]", "{a}", "*", "&a", "!a", "it's", "a=b", "~", "%d", "@é 日本", "- a"]
)
def test_odd_characters_in_a_path_survive_the_command_line_and_the_saved_config(load, text):
    config = load("", f"data.path={text}")
    assert config.data.path == text
    assert load(to_yaml(config)).data.path == text


@given(st.text(st.characters(codec="utf-8"), min_size=1))
def test_any_text_survives_the_saved_config(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("config") / "config.yaml"
    path.write_bytes(to_yaml(with_changes(load_config(), {"run.dir": text})).encode())
    assert load_config(str(path)).run.dir == text


def test_numbers_and_switches_are_read_as_people_mean_them(load):
    config = load(
        "train: {lr: 1e-4, seed: 010, max_steps: 1e3, batch_size: 1_000}\neval: {enabled: no}",
        "model.alpha=2e-1",
        "model.sizes=[1, 2]",
    )
    train = config.train
    assert (train.lr, train.seed, train.max_steps, train.batch_size) == (1e-4, 10, 1000, 1000)
    assert config.eval.enabled is False
    assert config.model.model_extra == {"alpha": 0.2, "sizes": [1, 2]}


def test_a_key_that_an_earlier_release_had_loads_and_has_no_effect(load):
    assert load("memory: {index: auto, host: 1GiB}", "memory.index=host") == load("memory.host: 1GiB")


def test_an_override_can_clear_a_setting(load):
    config = load("run.dir: a\ntrain.max_steps: 5", "run.dir=null", "train.max_steps=")
    assert (config.run.dir, config.train.max_steps) == (None, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(load, encoding):
    text = "---\r\n# note\r\nrun:\r\n  dir: é  # here\r\neval:\r\n  # enabled: false\r\n---\r\n"
    assert load(text.encode(encoding)).run.dir == "é"


def test_anchors_and_merges(load):
    config = load("split: &a {seed: 3}\ntrain: {<<: *a, epochs: 2}")
    assert (config.train.seed, config.train.epochs) == (3, 2)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 20)
)
REFUSED = {
    "line 3: train.lr is given twice": "train:\n  lr: 1\n  lr: 2",
    "train is given twice": "train: {lr: 1}\ntrain: {epochs: 2}",
    "train.lr is given twice": "train.lr: 1\ntrain: {lr: 2}",
    "aliases expanded": LAUGHS,
    "nested past the limit": "a: " + "[" * 100_000,
    "line 1: nested past": "a: &a [*a]",
    "is nested past": "a." * 400 + "a: 1",
    "limit of 256 KiB": "#" * 300_000,
    "not supported": "run.dir: !!python/name:os.getcwd ''",
    "second document": "a: 1\n---\nb: 2",
    "line 2: not valid YAML": "train:\n\tlr: 1",
    "not UTF-8": "run.dir: é".encode("cp1252"),
    "key: value": "- a",
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(load, message):
    with pytest.raises(ConfigError, match=message):
        load(REFUSED[message])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DytagError, match=r"absent\.yaml"):
        load_config(str(tmp_path / "absent.yaml"))


def test_a_dataset_in_place_of_a_config_is_named(small_dataset):
    with pytest.raises(ConfigError, match=r"name a dataset as data\.path="):
        load_config(small_dataset)


def test_an_empty_prefix_is_none_and_not_the_default(load):
    prefixes = [load("", f"data.prefix={word}").data.prefix for word in ("", "''", "null", "query: ")]
    assert prefixes == ["", "", None, "query: "]
    assert [load(to_yaml(load("", f"data.prefix={word}"))).data.prefix for word in ("", "a: ")] == ["", "a: "]


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("train.epoch", "did you mean train.epochs?"),
        ("train.rl", "did you mean train.lr?"),
        ("trian.lr", "did you mean train.lr?"),
        ("data.epochs", "did you mean train.epochs?"),
        ("train.label_smoothing", "train has "),
        ("train.accumulate_steps", "train has "),
        ("optimizer.momentum", "the top level has data, model, "),
    ],
)
def test_only_a_key_that_is_near_is_suggested(key, advice):
    with pytest.raises(ConfigError) as refusal:
        load_config(None, [f"{key}=1"])
    assert str(refusal.value).startswith(f"unknown key {key}; {advice}")
