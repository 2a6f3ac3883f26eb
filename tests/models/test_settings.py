"""What a model declares about its settings is true."""

import pytest
import torch
from torch import nn

from dytag_dist.config.training import TaskConfig
from dytag_dist.graph.timescale import TimeScale
from dytag_dist.models.base import ModelSettings, ModelShape, NodeModel
from dytag_dist.models.node_classifier import NodeClassifier
from dytag_dist.models.registry import MODELS, model_class
from tests.support.runs import open_workspace, tiny_config

SHAPE = ModelShape(6, 5, TimeScale(1.0, 100.0), 1, nodes=30)
SWITCHED_OFF = [
    ("moment_pair", {"evidence": "pairwise"}),
    ("moment_pair", {"evidence": "pairwise", "modalities": False}),
    ("moment", {"temporal": False}),
    ("moment", {"temporal": False, "textual": False}),
    ("moment", {"textual": False, "align_instances": False}),
    ("moment", {"alpha": 0}),
    ("mpfa", {"evolving": False, "dynamic_update": False}),
    ("mpfa", {"raw": False}),
]
OTHER_VALUES = {
    "dropout": 0.5,
    "time_window": 20,
    "aggregation": "mean",
    "remembered": 0.1,
    "teacher": "other",
}
OTHER_VALUES |= {"peers": 1, "heads": 1, "layers": 3, "walk_length": 2, "horizon": 2, "feature_neighbors": 2}


def other_value(name, value):
    if name == "evidence":
        return "spread" if value == "pairwise" else "pairwise"
    return OTHER_VALUES.get(name, not value if isinstance(value, bool) else 2 * (value or 1))


def behaviour(workspace, settings):
    """The teacher and window that the model asks for, and its outputs over a few batches of training."""
    torch.manual_seed(0)
    workspace.model = model = type(workspace.model)(settings, workspace.shape)
    for weight in model.parameters():  # off the initial zeros, which would hide what they multiply
        weight.data += 0.02 * torch.randn(weight.shape)
    memory, task = workspace.new_memory(), workspace.task
    loader = workspace.loader(lambda ids: task.training_candidates(ids, 0))
    found = [model.teacher, model.state and model.state.window]
    for inputs in loader.over(workspace.schedule(range(0 if memory else 40, 60), 30), memory):
        with torch.no_grad():
            output = inputs.run(model, memory)
        penalties = model.penalties({name: values.mean(0) for name, values in output.statistics.items()})
        found += [output.logits.tolist(), float(sum(penalties.values()))]
    return found


@pytest.mark.parametrize(("model", "changes"), [*((name, {}) for name in MODELS), *SWITCHED_OFF], ids=str)
def test_a_setting_makes_a_difference_unless_it_is_named_unread(model, changes, small_dataset, tmp_path):
    workspace = open_workspace(tiny_config(small_dataset, tmp_path, model, {"model": changes}))
    settings = workspace.model.settings
    expected = behaviour(workspace, settings)
    idle = [
        f"model.{name}"
        for name, value in settings
        if behaviour(workspace, settings.model_copy(update={name: other_value(name, value)})) == expected
    ]
    assert sorted(idle) == sorted(settings.unread())


@pytest.mark.parametrize("model", MODELS)
def test_the_default_search_varies_only_what_is_read(model):
    kind = model_class(model)
    forms = [{}, {"evidence": "pairwise"}] if model == "moment_pair" else [{}]
    assert not set(kind.search_space).intersection(*(kind.Settings(**form).unread() for form in forms))


@pytest.mark.parametrize("model", MODELS)
def test_only_keyed_dropout_is_worker_invariant(model):
    kind = model_class(model)
    assert kind(kind.Settings(dropout=0), SHAPE).worker_invariant
    assert kind(kind.Settings(), SHAPE).worker_invariant == (
        model in ("moment_pair", "moment", "edgebank", "ctdne")
    )


@pytest.mark.parametrize(
    ("layer", "invariant"),
    [
        (nn.Dropout(0), True),
        (nn.Dropout1d(0.1), False),
        (nn.TransformerEncoderLayer(4, 1, 4), False),
        (nn.GRU(4, 4, 2, dropout=0.1), False),
        (nn.BatchNorm1d(4), False),
    ],
)
def test_an_own_model_is_judged_by_its_layers(layer, invariant):
    model = NodeModel(ModelSettings(), SHAPE)
    model.layer = layer
    assert model.worker_invariant == invariant


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_a_node_classifier_is_judged_by_its_head(dropout):
    encoder = model_class("tgat")(model_class("tgat").Settings(), SHAPE)
    assert NodeClassifier(encoder, TaskConfig(dropout=dropout), SHAPE).worker_invariant == (dropout == 0)
