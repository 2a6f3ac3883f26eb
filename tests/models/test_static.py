import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dytag_dist.data.manifest import Layout
from dytag_dist.data.writer import DatasetWriter
from dytag_dist.graph.batches import EventBatch
from dytag_dist.models.gat import GATLayer, GATSettings
from dytag_dist.models.graphsage import MeanLayer
from dytag_dist.runs.checkpoints import Checkpoints
from dytag_dist.runs.run_folder import RunFolder
from tests.support.runs import STATIC_MODELS, open_workspace, step_values, tiny_config, train
from tests.support.scoring import inputs_for
from tests.support.streams import random_events, write_stream

every_model = pytest.mark.parametrize("model", STATIC_MODELS)


def inputs_of(workspace, events):
    loader = workspace.loader(lambda ids: workspace.stream.dst[ids, None])
    return inputs_for(loader, EventBatch(events, int(events[0])))


@every_model
def test_later_periods_change_neither_training_nor_embeddings(model, tmp_path):
    src, dst, time = random_events()
    late, losses, embeddings = time > time[int(0.7 * 239)], [], []
    for name, other in (("a", dst), ("b", np.where(late, (dst + 1) % 30, dst))):
        dataset = write_stream(tmp_path / name, src, other, time, nodes=30)
        config = tiny_config(
            dataset, tmp_path / f"run-{name}", model, {"eval.enabled": False, "train.epochs": 1}
        )
        train(config)
        workspace = open_workspace(config)
        workspace.model.load_state_dict(Checkpoints(RunFolder(config.run.dir).checkpoints).newest().weights())
        inputs = inputs_of(workspace, torch.arange(200, 240))
        embeddings.append(
            inputs.run(workspace.model.eval(), None).embeddings[inputs.queries.src.queries[:, 0]]
        )
        losses.append(step_values(config))
    np.testing.assert_array_equal(*losses)
    torch.testing.assert_close(*embeddings)
    first = [list(src[200:]).index(node) for node in src[200:]]
    torch.testing.assert_close(embeddings[0], embeddings[0][first])


@every_model
def test_communities_are_classified(model, tmp_path):
    random = np.random.default_rng(0)
    src = random.integers(16, size=400)
    dst = 16 + 2 * random.integers(4, size=400) + src % 2
    with DatasetWriter(tmp_path / "data", Layout(node_feature_width=1)) as writer:
        writer.add("events", {"src": src, "dst": dst, "time": np.arange(400), "label": src % 2})
        marks = np.float32([0] * 16 + [-1, 1] * 4)[:, None]  # a user's class shows only in its neighbours
        writer.add("nodes", {"id": list(map(str, range(24))), "features": marks})
        writer.commit(("even", "odd"), {})
    changes = {
        "task": {"name": "node_classification", "encoder_lr": 0.1},
        "train.lr": 0.02,
        "train.batch_size": 20,
    }
    metrics = train(tiny_config(tmp_path / "data", tmp_path / "run", model, changes))
    assert metrics["test"]["transductive"]["auc"] > 0.95


def test_ctdne_walks_follow_training_events_back_in_time(small_dataset, tmp_path):
    workspace = open_workspace(tiny_config(small_dataset, tmp_path, "ctdne"))
    graph, train_end = workspace.graph, workspace.splits.periods["train"].stop
    ends = np.sort([graph.src[:train_end], graph.dst[:train_end]], axis=0).T
    walks = inputs_of(workspace, torch.arange(200, 240)).plan.nodes.numpy()
    assert (walks >= 0).sum(1).mean() > 3
    for walk in walks:
        now, walk = np.inf, walk[walk >= 0]
        for step in np.sort([walk[:-1], walk[1:]], axis=0).T:
            times = graph.time[:train_end][(ends == step).all(1)]
            now = times[times < now].max()  # fails if no earlier event joins the two


def test_layers_equal_their_papers_on_one_node_at_a_time():
    torch.manual_seed(0)
    own, messages, mask = (
        torch.randn(3, 4),
        torch.randn(3, 5, 4),
        torch.arange(5) < torch.tensor([[5], [2], [0]]),
    )
    gat, sage = GATLayer(GATSettings(dim=4, heads=2)), MeanLayer(GATSettings(dim=4))
    for node in range(3):
        near = messages[node, mask[node]]
        heads = []
        for head, mapped in enumerate(gat.map(torch.cat([own[node, None], near])).chunk(2, dim=1)):
            pairs = torch.cat([mapped[:1].expand_as(mapped), mapped], dim=1)
            heads.append(F.leaky_relu(pairs @ gat.probes[:, head].flatten(), 0.2).softmax(0) @ mapped)
        torch.testing.assert_close(gat(own, messages, mask)[node], F.elu(torch.cat(heads)))
        joined = sage.map(torch.cat([own[node], near.mean(0).nan_to_num()])).relu()
        torch.testing.assert_close(
            sage(own, messages, mask)[node], 2 * F.normalize(joined, dim=0), atol=1e-3, rtol=0
        )
