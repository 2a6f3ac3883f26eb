import numpy as np
import pytest
import torch
from torch import nn

from dytag_dist.errors import ConfigError
from dytag_dist.graph.batches import Schedule
from dytag_dist.models.layers.basic import take
from tests.support.runs import MEMORY_MODELS, open_workspace, tiny_config, train
from tests.support.streams import random_events, write_stream

MPFA_VARIANTS = [
    {},
    {"raw": False},
    {"evolving": False},
    {"dynamic_update": False},
    {"raw": False, "dynamic_update": False},
]


def step_in_mid_stream(workspace):
    """The inputs and the output of a batch that finds memory filled."""
    loader = workspace.loader(lambda e: workspace.task.training_candidates(e, 0))
    memory = workspace.new_memory()
    for inputs in loader.over(Schedule(range(120), 16, workspace.windows), memory):
        output = inputs.run(workspace.model, memory)
    return inputs, output


@pytest.mark.parametrize("width", [0, 3])
@pytest.mark.parametrize(
    ("model", "settings"),
    [("tgn", {}), ("jodie", {}), ("dyrep", {}), *(("mpfa", each) for each in MPFA_VARIANTS)],
)
def test_every_parameter_gets_a_gradient(model, settings, width, tmp_path):
    dataset = write_stream(tmp_path / "data", *random_events(), node_width=width, event_width=width)
    workspace = open_workspace(tiny_config(dataset, tmp_path, model, {"model": settings}))
    step_in_mid_stream(workspace)[1].logits.square().sum().backward()
    # With no update and no features every node's vector is zero, and so are the gradients of its maps.
    blank = not settings.get("dynamic_update", True) and not width
    for name, value in workspace.model.named_parameters():
        assert value.grad is not None, name
        assert blank or value.grad.any(), name


def test_mpfa_needs_a_perspective(small_dataset, tmp_path):
    with pytest.raises(ConfigError, match=r"model\.evolving or model\.raw"):
        tiny_config(small_dataset, tmp_path, "mpfa", {"model": {"raw": False, "evolving": False}})


def torch_gru(update, input_weight, input_bias):
    """torch's own cell with the same weights; the input ends with the memory if the update reads it."""
    dim = update.recurrent.in_features
    if update.candidate is not None:
        own = torch.cat([torch.zeros(2 * dim, dim), update.candidate.weight])
        input_weight = torch.cat([input_weight, own], dim=1)
    cell = nn.GRUCell(input_weight.shape[1], dim)
    weights = (input_weight, update.recurrent.weight, input_bias, update.recurrent.bias)
    cell.load_state_dict(dict(zip(cell.state_dict(), weights, strict=True)))
    return cell


def test_tgn_updates_as_a_gru_cell_on_the_whole_message(small_dataset, tmp_path):
    workspace = open_workspace(tiny_config(small_dataset, tmp_path, "tgn"))
    model, rows = workspace.model, step_in_mid_stream(workspace)[0].plan.state.rows
    weight = torch.cat([model.gates.dense.weight, model.gates.features.weight], dim=1)
    message = torch.cat([rows.message, rows.event.values[rows.event.index], rows.memory], dim=1)
    expected = torch_gru(model.gru, weight, model.gates.dense.bias)(message, rows.memory)
    torch.testing.assert_close(model.update(rows), expected)


def plain_mpfa_embedding(model, plan, vectors, query):
    """Equations 2 to 12 for one node, with a map applied to every neighbour."""
    slots, dim, raw, attention = plan.history.mask[query], model.settings.dim, model.raw, model.attention
    own, others = vectors[plan.state.own[query]], vectors[plan.state.neighbors[query][slots]]
    events = plan.event_features.values[plan.event_features.index[query][slots]]
    times = model.time(plan.history.gaps[query][slots])
    context = torch.cat([others, events, times], dim=1)
    heads = [
        (key @ head / len(head) ** 0.5).softmax(0) @ value
        for head, key, value in zip(
            attention.query(own).chunk(2),
            attention.key(context).chunk(2, 1),
            attention.value(context).chunk(2, 1),
            strict=True,
        )
    ]
    growth = (raw.own_growth(own) + raw.neighbor_growth(others) + raw.time_growth(times)).relu()
    coefficients = (1 / (1 + raw.feedback(growth).exp()))[:, 0].softmax(0)
    source, destination = plan.records.values[plan.records.index[query][slots]].chunk(2, dim=1)
    outgoing = plan.history.outgoing[query][slots][:, None]
    mine, theirs = torch.where(outgoing, source, destination), torch.where(outgoing, destination, source)
    records = raw.raw(torch.cat([theirs[:, :dim], events, mine[:, :dim], model.time(mine[:, dim])], dim=1))
    views = [
        model.node_change(torch.cat([own, model.time(plan.state.age[query])])),
        model.evolving_view(torch.cat([own, attention.output(torch.cat(heads))])),
        model.raw_view(torch.cat([own, coefficients @ raw.transform(torch.cat([records, times], dim=1))])),
    ]
    return model.coupling(torch.cat(views))


def test_mpfa_equals_its_equations(small_dataset, tmp_path):
    workspace = open_workspace(tiny_config(small_dataset, tmp_path, "mpfa"))
    model, (inputs, output) = workspace.model, step_in_mid_stream(workspace)
    plan, rows = inputs.plan, inputs.plan.state.rows
    event = model.evolution.dense(rows.message) + model.evolution.features(
        take(rows.event.values, rows.event.index)
    )
    updated = torch_gru(model.gru, model.gates.weight, model.gates.bias)(event, rows.memory)  # Eq. 1
    memory = torch.cat([updated, torch.zeros(1, 8)])[rows.slots]
    vectors = memory + model.node_input(plan.node_features.values[plan.node_features.index])
    with_history = plan.history.mask.any(1).nonzero()[:, 0]
    assert len(with_history) > 5
    assert plan.records.values.any()
    for query in with_history:
        torch.testing.assert_close(
            output.embeddings[query], plain_mpfa_embedding(model, plan, vectors, query)
        )


@pytest.fixture(scope="module")
def repeats_within_timestamps(tmp_path_factory):
    """Each timestamp has 25 random pairs, eight times over. The past tells nothing: the ceiling is 0.5."""
    random, timestamps = np.random.default_rng(0), 60
    src, dst = np.tile(random.integers(200, size=(2, timestamps, 25)), 8).reshape(2, -1)
    path = tmp_path_factory.mktemp("repeats") / "data"
    return write_stream(path, src, dst + 200, np.arange(timestamps).repeat(200), node_width=0, event_width=0)


REPEATS = {"train": {"batch_size": 50, "epochs": 1, "lr": 0.01}, "model.window": 50, "eval.batch_size": 50}


@pytest.mark.parametrize("model", MEMORY_MODELS)
def test_no_model_sees_its_own_timestamp(model, repeats_within_timestamps, tmp_path):
    metrics = train(tiny_config(repeats_within_timestamps, tmp_path, model, REPEATS))
    assert metrics["test"]["transductive"]["auc"] < 0.56


def test_the_published_protocol_does_see_it(repeats_within_timestamps, tmp_path):
    changes = {**REPEATS, "protocol": "published"}
    metrics = train(tiny_config(repeats_within_timestamps, tmp_path, "jodie", changes))
    assert metrics["test"]["transductive"]["auc"] > 0.7
    assert metrics["waived_guarantees"] == ["causal"]
