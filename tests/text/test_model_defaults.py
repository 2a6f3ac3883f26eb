"""A model's own pooling and prompt, against sentence-transformers."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from dytag_dist.api.encoding import encode
from dytag_dist.config import Config, with_changes
from dytag_dist.data.loading import open_data
from dytag_dist.data.model_defaults import ModelDefaults, read_defaults
from dytag_dist.data.vectors import DEFAULT_ENCODER, PLAIN_ENCODERS
from dytag_dist.errors import ConfigError
from tests.support.encoders import WIDTH, assert_near, save_tiny_encoder, scaled, write_text_dataset

TEXTS = ["a", "the quick brown fox", "the quick brown dog", "line\nbreak", "long " * 9]
E5 = "intfloat/e5-small-v2"


@pytest.fixture
def config(tmp_path):
    write_text_dataset(tmp_path / "data", TEXTS)
    data = {"path": str(tmp_path / "data"), "encoder": save_tiny_encoder(tmp_path / "model")}
    return Config.parse({"data": data, "cache": {"dir": str(tmp_path / "cache")}})


def declare(config, *modules, **prompts):
    model = SentenceTransformer(modules=[Transformer(config.data.encoder), *modules], device="cpu", **prompts)
    model.save(config.data.encoder, create_model_card=False)
    return model


def make_decoder(config):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.set_seed(0)
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=80, initializer_range=0.3, **sizes))
    model.save_pretrained(config.data.encoder)


def vectors(config):
    encode(config)
    _, dataset, encoding = open_data(config.data)
    return scaled(np.concatenate([encoding.read_shard(shard) for shard in dataset.manifest.shards["texts"]]))


@pytest.mark.parametrize(
    ("pooling", "prompts", "default", "used"),
    [
        ("mean", {"query": "q: ", "topic": "topic: "}, "topic", "topic"),
        ("cls", {"query": "q: ", "passage": "p: "}, None, "passage"),
        ("lasttoken", {"query": "find it: ", "document": ""}, None, None),
    ],
)
def test_vectors_are_those_of_sentence_transformers(config, pooling, prompts, default, used):
    if pooling == "lasttoken":
        make_decoder(config)
    model = declare(
        config, Pooling(WIDTH, pooling), Normalize(), prompts=prompts, default_prompt_name=default
    )
    assert_near(vectors(config), scaled(model.encode(TEXTS, prompt_name=used)))
    assert_near(vectors(with_changes(config, {"data.prefix": ""})), scaled(model.encode(TEXTS, prompt="")))


def test_pooling_files_of_the_older_form(config):
    declare(config, Pooling(WIDTH))
    for flag, pooling in {"cls_token": "cls", "lasttoken": "last"}.items():
        flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{flag}": True}
        Path(config.data.encoder, "1_Pooling/config.json").write_text(json.dumps(flags))
        assert open_data(config.data).config.pooling == pooling


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        ([Pooling(WIDTH), Dense(WIDTH, 4)], "a Dense module"),
        ([Pooling(WIDTH, "max")], "max pooling"),
        ([Pooling(WIDTH, ("cls", "mean"))], "cls and mean pooling"),
        ([Pooling(WIDTH, include_prompt=False)], "leaves out the prompt"),
    ],
)
def test_what_cannot_be_applied_is_skipped_only_on_request(config, modules, cause):
    declare(config, *modules, prompts={"document": "d: "})
    with pytest.raises(ConfigError, match=cause):
        encode(config)
    assert encode(with_changes(config, {"data.pooling": "mean"})) == len(TEXTS)


def test_the_first_token_of_a_decoder_is_refused(config):
    make_decoder(config)
    with pytest.raises(ConfigError, match="sees none of the text"):
        encode(with_changes(config, {"data.pooling": "cls"}))
    assert not Path(config.data.path, "encodings").exists()


def test_e5_gets_its_prefix_and_is_then_found_without_the_hub(config):
    config = with_changes(config, {"data.encoder": E5})
    assert_near(vectors(config), scaled(SentenceTransformer(E5).encode(TEXTS, prompt="query: ")))
    script = f"""
import sys
from dytag_dist.api.encoding import Config, encode
assert encode(Config.parse({config.model_dump(mode="json", include={"data"})})) == 0
print(*{{"huggingface_hub", "transformers"}} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).split() == []


@pytest.mark.parametrize("name", PLAIN_ENCODERS)
def test_the_encoders_taken_as_plain_are(name):
    assert read_defaults(name) == ModelDefaults(pooling="mean", prefix="")


def test_vectors_without_a_prefix_are_where_the_first_release_put_them(config):
    digest = hashlib.sha256(f"{DEFAULT_ENCODER}\nmean\n256".encode()).hexdigest()[:12]
    encoding = open_data(with_changes(config, {"data.encoder": None}).data)[2]
    assert encoding.location.name == f"all-MiniLM-L6-v2-{digest}"


def test_an_unreachable_hub_is_not_taken_for_a_model_that_declares_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ConfigError, match=r"set data\.pooling and data\.prefix"):
        read_defaults(E5)
