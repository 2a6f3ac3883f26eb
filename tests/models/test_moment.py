import numpy as np
import pytest
import torch

from benchmarks.plain_moment import PlainMoMent
from dytag_dist.errors import ConfigError
from dytag_dist.graph.batches import EventBatch
from tests.support.runs import open_workspace, tiny_config, train
from tests.support.scoring import inputs_for, loss_of
from tests.support.streams import random_events, write_stream

VARIANTS = {
    "full": {},
    "without temporal": {"temporal": False},
    "without textual": {"textual": False},
    "structural only": {"temporal": False, "textual": False},
    "without distribution alignment": {"align_distributions": False},
    "without instance alignment": {"align_instances": False},
    "without alignment": {"align_distributions": False, "align_instances": False},
    "time window": {"time_window": 30},
    "four heads": {"dim": 512, "heads": 4, "neighbors": 9},
    "longer histories": {"dim": 128, "neighbors": 10},
}


def assert_matches_plain_form(config, events):
    workspace = open_workspace(config)
    model, stream, task = workspace.model, workspace.stream, workspace.task
    with torch.no_grad():  # off the initial zeros and ones, which would hide a misplaced bias or gain
        for value in model.parameters():
            value += 0.02 * torch.randn(value.shape, generator=torch.Generator().manual_seed(0))
    candidates = task.training_candidates(events, 0).candidates
    inputs = inputs_for(workspace.loader(lambda _: candidates), EventBatch(events, 0))
    output = inputs.run(model, None)
    loss = loss_of(workspace, inputs, output)
    plain = PlainMoMent(model, stream, workspace.tables.nodes, workspace.tables.events)
    plain_logits, plain_loss = plain(stream.src[events], *candidates.T, stream.time[events])
    torch.testing.assert_close(output.logits[..., 0], plain_logits)
    torch.testing.assert_close(loss, plain_loss)
    parameters = dict(model.named_parameters())
    found, expected = (torch.autograd.grad(each, parameters.values()) for each in (loss, plain_loss))
    torch.testing.assert_close(
        dict(zip(parameters, found, strict=True)), dict(zip(parameters, expected, strict=True))
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_outputs_and_gradients_equal_the_plain_form(variant, small_dataset, tmp_path):
    config = tiny_config(small_dataset, tmp_path, changes={"model": VARIANTS[variant]})
    assert_matches_plain_form(config, torch.arange(20, 150))


def test_a_batch_with_no_history_at_all(small_dataset, tmp_path):
    assert_matches_plain_form(tiny_config(small_dataset, tmp_path), torch.arange(1))


def test_a_dataset_with_no_features(tmp_path):
    dataset = write_stream(tmp_path / "data", *random_events(), node_width=0, event_width=0)
    assert_matches_plain_form(tiny_config(dataset, tmp_path), torch.arange(100, 160))


@pytest.mark.parametrize("changes", [{}, {"protocol": "published", "cluster.workers": 2}])
def test_batch_attention_needs_the_published_protocol_and_one_worker(changes, small_dataset, tmp_path):
    with pytest.raises(ConfigError, match="leaks the label"):
        tiny_config(small_dataset, tmp_path, changes={"model.batch_attention": True, **changes})


def marked_items(path, events, share):
    """400 users drawn uniformly, and 400 items, a `share` of them drawn from the half that a feature marks.

    No honest model exceeds an AUC of (share + 0.5) / 2.
    """
    random = np.random.default_rng(0)
    items = 400 + random.integers(200, size=events) + 200 * (random.random(events) >= share)
    features = random.normal(size=(800, 4)) * 0.1
    features[400:600, 0] += 2
    users = random.integers(400, size=events)
    return write_stream(path, users, items, np.arange(events) // 4, node_features=features)


def test_the_causal_form_finds_the_signal_and_no_more(tmp_path):
    changes = {"train": {"batch_size": 400, "epochs": 4, "patience": 4, "lr": 0.01}, "model.token_dim": 8}
    metrics = train(tiny_config(marked_items(tmp_path / "data", 16_000, 0.6), tmp_path, changes=changes))
    assert 0.52 < metrics["test"]["transductive"]["auc"] < 0.58


def test_attention_across_the_batch_leaks_and_is_marked(tmp_path):
    changes = {
        "protocol": "published",
        "model": {"batch_attention": True, "token_dim": 8},
        "train": {"batch_size": 50, "epochs": 3, "lr": 0.01},
        "split.withheld_nodes": 0,
    }
    metrics = train(tiny_config(marked_items(tmp_path / "data", 4000, 0.9), tmp_path, changes=changes))
    assert metrics["test"]["transductive"]["auc"] > 0.85  # the honest ceiling is 0.7
    assert "batch-independent" in metrics["waived_guarantees"]
