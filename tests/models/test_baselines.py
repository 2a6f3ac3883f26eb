"""Each baseline's fast path against a plain form with the same weights, one pair at a time."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dytag_dist.graph.batches import Schedule
from dytag_dist.graph.queries import Queries
from dytag_dist.models import hop_model
from dytag_dist.models.layers import basic
from dytag_dist.models.registry import build_model
from dytag_dist.models.tpnet import random_vectors
from dytag_dist.store.view import GraphView
from tests.support.runs import open_workspace, tiny_config
from tests.support.scoring import inputs_for
from tests.support.streams import random_events, write_stream

VARIANTS = [
    ("tgat", {}),
    ("gat_t", {}),
    ("graphsage_t", {"layers": 3, "neighbors": 2}),
    ("graphmixer", {"feature_neighbors": 9}),
    ("tcl", {"neighbors": 9}),
    ("tcl", {"layers": 1}),
    ("dygformer", {"neighbors": 9}),
    ("dygformer", {"neighbors": 7, "patch": 3}),
    ("cawn", {"heads": 3, "neighbors": 10}),
    ("cawn", {"heads": 2, "walk_length": 3}),
    ("tpnet", {"decay": 3.0, "window": 30}),
]
EVENTS, OUTPUTS = 104, 2


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder, events = tmp_path_factory.mktemp("baselines"), random_events(nodes=60)
    return {
        widths: write_stream(folder / str(widths), *events, node_width=widths[0], event_width=widths[1])
        for widths in ((0, 0), (6, 5))
    }


def prepared(dataset, folder, name, settings):
    workspace = open_workspace(tiny_config(dataset, folder, name, {"model": settings}))
    torch.manual_seed(0)
    workspace.model = build_model(workspace.config.model, replace(workspace.shape, outputs=OUTPUTS))
    with torch.no_grad():  # so that no norm or bias is left at a neutral value
        for value in workspace.model.parameters():
            value += 0.1 * torch.randn_like(value)
    return workspace


def batches(workspace):
    """Each batch's events, candidates and output. The candidates repeat, and include the source itself."""
    stream = workspace.stream

    def candidates(events):
        return torch.stack([stream.dst[events], events % 50, stream.dst[events], stream.src[events]], dim=1)

    memory = workspace.new_memory()
    for inputs in workspace.loader(candidates).over(Schedule(range(EVENTS), 13, workspace.windows), memory):
        yield inputs.batch, candidates(inputs.events), inputs.run(workspace.model, memory)


def torch_attention(attention, query, context):
    """[queries, width] over [tokens, width], with every key and value formed."""
    if not len(context):
        return attention.output.bias.expand(len(query), -1)
    heads = (
        part.unflatten(1, (attention.heads, -1)).transpose(0, 1)
        for part in (attention.query(query), attention.key(context), attention.value(context))
    )
    return attention.output(F.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1))


def post_norm(layer, tokens, context):
    tokens = layer.first_norm(tokens + torch_attention(layer.attention, tokens, context))
    return layer.second_norm(tokens + layer.feed_forward(tokens))


def mixed(mixer, tokens):
    for along_slots, feed_forward in zip(mixer.along_slots, [*mixer.between, mixer.last], strict=True):
        tokens = feed_forward(tokens + along_slots(tokens.T).T)
    return tokens.mean(0)


def padded(rows, length, filler=0):
    return torch.cat([rows, rows.new_zeros(length - len(rows), rows.shape[1]) + filler])


class Plain:
    """Histories come from a scan of the events. A step is (neighbour, event, time)."""

    def __init__(self, workspace):
        self.workspace, self.graph, self.model = workspace, workspace.graph, workspace.model
        self.settings, self.unit = workspace.model.settings, workspace.shape.time.unit
        self.events = list(
            zip(*(a.tolist() for a in (self.graph.src, self.graph.dst, self.graph.time)), strict=True)
        )

    def latest(self, node, time, count=None):
        steps = [
            (dst if src == node else src, event, then)
            for event, (src, dst, then) in enumerate(self.events)
            if then < time and node in (src, dst)
        ]
        return steps[::-1][: count or self.settings.neighbors]

    def parts(self, steps, time, squash=float):
        """The node features, event features and time encodings of some steps."""
        nodes, events = (
            torch.tensor(table.vectors[[table.rows[step[at]] * (step[at] >= 0) for step in steps]]).float()
            for at, table in enumerate((self.graph.node_features, self.graph.event_features))
        )
        return (
            nodes,
            events,
            self.model.time(torch.tensor([squash((time - step[2]) / self.unit) for step in steps])),
        )

    def features(self, node):
        return self.parts([(node, -1, 0)], 0)[0][0]

    def decode(self, src, dst, extra=0):
        decoder = self.model.decoder
        return decoder.output((decoder.source(src) + decoder.destination(dst) + extra).relu())

    def hops(self, layer_form, node, time, depth):
        model = self.model
        if not depth:
            return model.blank + (model.node_input(self.features(node)) if model.node_input else 0)
        steps = self.latest(node, time)
        below = [self.hops(layer_form, at, then, depth - 1) for at, _, then in [(node, -1, time), *steps]]
        context = list(self.parts(steps, time)[1:])
        if depth > 1 or model.node_input:
            context.insert(0, torch.stack(below)[1:])
        return layer_form(model.layers[depth - 1], below[0], torch.cat(context, dim=1))

    def by_hops(self, layer_form, src, dst, time):
        return self.decode(*(self.hops(layer_form, node, time, self.settings.layers) for node in (src, dst)))

    def tgat(self, *pair):
        def form(layer, own, context):
            attended = torch_attention(layer.attention, own[None], context)[0]
            return layer.merge(torch.cat([layer.norm(own + attended), own]))

        return self.by_hops(form, *pair)

    def gat_t(self, *pair):
        def form(layer, own, context):
            messages = torch.cat([layer.own(own)[None], layer.message(context)]).unflatten(
                1, layer.sender.shape
            )
            scores = F.leaky_relu((messages[0] * layer.receiver + messages * layer.sender).sum(2), 0.2)
            return F.elu((scores.softmax(0)[..., None] * messages).sum(0)).flatten()

        return self.by_hops(form, *pair)

    def graphsage_t(self, *pair):
        def form(layer, own, context):
            vector = layer.linear(torch.cat([own, context.mean(0).nan_to_num()])).relu()
            return F.rms_norm(vector, vector.shape, eps=1e-20)

        return self.by_hops(form, *pair)

    def graphmixer(self, src, dst, time):
        def embed(node):
            links = torch.cat(self.parts(self.latest(node, time), time)[1:], dim=1)
            encoded = mixed(self.model.mixer, self.model.input.linear(padded(links, self.settings.neighbors)))
            around = self.parts(self.latest(node, time, self.settings.feature_neighbors), time)[0]
            return self.model.output(torch.cat([encoded, self.features(node) + around.mean(0).nan_to_num()]))

        return self.decode(embed(src), embed(dst))

    def tcl(self, src, dst, time):
        model, streams = self.model, []
        for node in (src, dst):
            steps = [(node, -1, time), *self.latest(node, time)]
            *features, times = self.parts(steps, time)
            joined = torch.cat([*(part / math.sqrt(part.shape[1]) for part in features), times], dim=1)
            streams.append(model.input.linear(joined) + model.depth[: len(steps)])
        for layer in model.layers:
            first, second = (post_norm(layer, stream, stream) for stream in streams)
            streams = [post_norm(layer, first, second), post_norm(layer, second, first)]
        return self.decode(*(model.output(stream[0]) for stream in streams))

    def dygformer(self, src, dst, time):
        model, patch = self.model, self.settings.patch
        slots = math.ceil((1 + self.settings.neighbors) / patch) * patch
        ends = [[(node, -1, time), *self.latest(node, time, slots - 1)] for node in (src, dst)]
        counters, sequences = [Counter(step[0] for step in steps) for steps in ends], []
        for steps in ends:
            length = math.ceil(len(steps) / patch) * patch
            counts = torch.tensor([[float(counter[step[0]]) for counter in counters] for step in steps])
            parts = [padded(part, length) for part in self.parts(steps, time) if part.shape[1]]
            parts.append(model.co_occurrence.network(padded(counts, length)[..., None]).sum(1))
            channels = zip(model.channels, parts, strict=True)
            sequences.append(
                torch.cat([linear(part.view(length // patch, -1)) for linear, part in channels], 1)
            )
        tokens, encoder = torch.cat(sequences), model.encoder
        for norm, attention, finish in zip(
            encoder.norms, encoder.attentions, [*encoder.between, encoder.last], strict=True
        ):
            tokens = finish(tokens + torch_attention(attention, norm(tokens), norm(tokens)))
        return self.decode(*(model.output(part.mean(0)) for part in tokens.tensor_split([len(sequences[0])])))

    def walks(self, node, time):
        """As the model draws them, checked to lead back in time through real events."""
        workspace = self.workspace
        view = GraphView(workspace.stream, workspace.tables, (0, -1))
        steps = self.model.walk(
            view, Queries.of(torch.tensor([node]), torch.tensor([[node]]), torch.tensor([time]))
        )
        for number in range(self.settings.neighbors):
            walk = [(node, -1, time)]
            for step in steps:
                if options := self.latest(walk[-1][0], walk[-1][2], 1000):
                    walk.append(next(option for option in options if option[1] == step.events[0, number]))
            yield walk

    def cawn(self, src, dst, time):
        model, length = self.model, 1 + self.settings.walk_length
        ends = [list(self.walks(node, time)) for node in (src, dst)]
        visits = [Counter((step[0], at) for walk in walks for at, step in enumerate(walk)) for walks in ends]
        lstm = nn.LSTM(model.gates.linear.in_features, model.recurrent.in_features)
        weights = (
            model.gates.linear.weight,
            model.recurrent.weight,
            model.gates.linear.bias,
            0 * lstm.bias_hh_l0,
        )
        lstm.load_state_dict(dict(zip(lstm.state_dict(), weights, strict=True)))

        def encode(walk):
            parts = [
                torch.cat(self.parts([step], before[2]), 1)
                for before, step in zip([walk[0], *walk], walk, strict=False)
            ]
            counts = torch.tensor(
                [[[end[step[0], at] for at in range(length)] for end in visits] for step in walk]
            )
            positions = model.position.network(counts / self.settings.neighbors).sum(1)
            return lstm(torch.cat([torch.cat(parts), positions], dim=1))[0][-1]

        encoded = [torch.stack([encode(walk) for walk in walks]) for walks in ends]
        return self.decode(*(model.output(post_norm(model.attention, end, end).mean(0)) for end in encoded))

    def walk_matrices(self, time, window):
        """[levels, nodes, nodes] by the definition: a walk's steps lie in ever earlier closed windows."""
        nodes, rate = self.graph.nodes, self.settings.decay / self.workspace.shape.time.span / self.unit
        matrices = [np.eye(nodes), *np.zeros((self.settings.walk_length, nodes, nodes))]
        for start, stop in pairwise(self.workspace.windows[self.workspace.windows <= window]):
            step = np.zeros((nodes, nodes))
            for src, dst, then in self.events[start:stop]:
                np.add.at(step, ([src, dst], [dst, src]), math.exp(-rate * (time - then)))
            matrices[1:] = [longer + step @ shorter for shorter, longer in pairwise(matrices)]
        return torch.tensor(np.stack(matrices)).float()

    def tpnet(self, src, dst, time, window):
        model, vectors = (
            self.model,
            random_vectors(torch.arange(self.graph.nodes), self.settings.projection_dim),
        )
        projections = self.walk_matrices(time, window) @ vectors
        projections[:, [end for end in (src, dst) if not self.latest(end, time)]] = 0

        def relation(node, end):
            joined = torch.cat([projections[:, node], projections[:, end]])
            return model.relation((joined @ joined.T).flatten().clamp(min=0).log1p())

        def embed(node):
            tokens = model.blank.repeat(self.settings.neighbors, 1)
            for slot, step in enumerate(self.latest(node, time)):
                parts = [part[0] for part in self.parts([step], time, math.log1p)]
                tokens[slot] = model.token(
                    model.input.linear(torch.cat([*parts, relation(step[0], src), relation(step[0], dst)]))
                )
            return mixed(model.mixer, tokens)

        return self.decode(embed(src), embed(dst), model.between(relation(src, dst)))


@pytest.mark.parametrize("widths", [(0, 0), (6, 5)])
@pytest.mark.parametrize(("name", "settings"), VARIANTS)
def test_scores_equal_the_plain_form_and_every_parameter_learns(
    name, settings, widths, datasets, tmp_path, monkeypatch
):
    monkeypatch.setattr(hop_model, "_RUN_ROWS", 16)
    monkeypatch.setattr(basic, "_PIECE_FLOATS", 2000)
    workspace = prepared(datasets[widths], tmp_path, name, settings)
    first, *_, last = batches(workspace)
    plain = Plain(workspace)
    for batch, candidates, output in (first, last):
        assert output.logits.shape == (*candidates.shape, OUTPUTS)
        form = partial(plain.tpnet, window=batch.window) if name == "tpnet" else getattr(plain, name)
        for row in (0, len(candidates) // 2, -1):
            src, _, time = plain.events[batch.events[row]]
            with torch.no_grad():
                expected = torch.stack([form(src, dst, time) for dst in candidates[row].tolist()])
            torch.testing.assert_close(output.logits[row], expected, atol=5e-5, rtol=1e-4)
    last[2].logits.square().sum().backward()
    for key, value in workspace.model.named_parameters():
        assert value.grad.isfinite().all() and value.grad.any(), key


@pytest.mark.parametrize(("name", "settings"), dict(VARIANTS).items())
def test_a_batch_without_history_reaches_every_parameter_in_bf16(name, settings, datasets, tmp_path):
    """Distributed training waits for a gradient of each."""
    workspace = prepared(datasets[6, 5], tmp_path, name, settings | {"dropout": 0.2})
    loader = workspace.loader(lambda ids: workspace.stream.dst[ids, None])
    with torch.autocast("cpu", torch.bfloat16):
        inputs = inputs_for(loader, Schedule(range(1), 1)[0], workspace.new_memory())
        output = inputs.score(workspace.model)
    output.logits.sum().backward()
    for key, value in workspace.model.named_parameters():
        assert value.grad is not None and value.grad.isfinite().all(), key


def test_random_vectors_are_nearly_orthonormal():
    vectors = random_vectors(torch.arange(200), 500)
    errors = vectors @ vectors.T - torch.eye(200)
    assert errors.diagonal().abs().max() < 1e-4
    assert errors.std() == pytest.approx(500**-0.5, rel=0.05)


@pytest.mark.parametrize("name", dict(VARIANTS))
def test_ages_beyond_the_training_period_look_like_the_oldest_in_it(name, datasets, tmp_path):
    workspace = prepared(datasets[0, 0], tmp_path, name, {})
    ages = workspace.shape.time.span * torch.tensor([0.5, 1, 3, 1000])
    half, whole, *beyond = workspace.model.time(ages.log1p() if name == "tpnet" else ages)
    assert not torch.allclose(half, whole)
    torch.testing.assert_close(beyond, [whole, whole])
