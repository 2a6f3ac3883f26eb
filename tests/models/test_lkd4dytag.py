import numpy as np
import pytest
import torch

from dytag_dist.api.encoding import encode
from dytag_dist.config import with_changes
from dytag_dist.data.dataset import Dataset
from dytag_dist.data.manifest import Layout
from dytag_dist.data.writer import DatasetWriter
from dytag_dist.distributed.control import Control
from dytag_dist.distributed.coordinator import Coordinator
from dytag_dist.errors import DataError
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.training.distillation import teacher
from dytag_dist.training.distillation.prompts import Prompts
from tests.support.encoders import plain_vectors, save_tiny_encoder, scaled
from tests.support.runs import assert_same_steps, figures, open_workspace, step_values, tiny_config, train
from tests.support.scoring import true_pair_scores

LANGUAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["ale", "tea", "bitter", "sweet"]


@pytest.fixture(scope="module")
def reviews(tmp_path_factory):
    """Users u0..u3 review two named drinks, two events at each time."""
    folder, events = tmp_path_factory.mktemp("reviews"), np.arange(40)
    with DatasetWriter(folder / "data", Layout()) as writer:
        writer.add("texts", {"text": TEXTS})
        dst = 4 + events // 3 % 2
        writer.add("events", {"src": events % 4, "dst": dst, "time": events // 2, "text": dst - 1})
        writer.add("nodes", {"id": ["u0", "u1", "u2", "u3", "d0", "d1"], "text": [0, 0, 0, 0, 1, 2]})
        writer.commit((), {})
    return str(folder / "data"), save_tiny_encoder(folder / "encoder")


@pytest.fixture
def taught(reviews, tmp_path):
    def make(name="run", changes=None):
        dataset, encoder = reviews
        model = {"model.teacher": LANGUAGE_MODEL, "model.teacher_neighbors": 1, "model.distillation": 1.0}
        settings = {"data.encoder": encoder, "train.batch_size": 7, **model, **(changes or {})}
        config = tiny_config(dataset, tmp_path / name, "lkd4dytag", settings)
        encode(config)
        return config

    return make


def read(workspace):
    return teacher.teacher_vectors(workspace, workspace.epochs(), Coordinator(Control(), workspace.group))


def test_a_prompt_holds_the_event_and_strictly_earlier_ones(taught, reviews):
    prompts = Prompts(Dataset.open(reviews[0]), open_workspace(taught()).stream, 2)
    assert prompts.of(torch.tensor([1, 5])) == [
        "u1 interacts with ale: bitter",
        "u1 interacts with tea: sweet\nEarlier, the first interacted with\n- ale: bitter"
        "\nEarlier, the second interacted with\n- u3: sweet",
    ]


def test_the_teachers_vectors_keep_the_angles_between_the_language_models_own_states(taught, reviews):
    workspace = open_workspace(taught(changes={"model.teacher_dim": 2048}))
    events = workspace.splits.train_events
    prompts = Prompts(Dataset.open(reviews[0]), workspace.stream, 1).of(events)
    states = scaled(plain_vectors(LANGUAGE_MODEL, prompts))
    expected, found = scaled(states - states.mean(0)), read(workspace)(events).numpy()
    np.testing.assert_allclose(found @ found.T / 2048, expected @ expected.T / states.shape[1], atol=0.1)


def test_the_student_nears_its_teacher_who_reads_only_once(taught, monkeypatch):
    config = taught(changes={"train.epochs": 15, "train.lr": 0.02, "eval.enabled": False})
    read(open_workspace(config))
    monkeypatch.setattr("dytag_dist.text.encoder.TextEncoder", None)
    train(config)
    losses = [step["distillation"] for step in RunFolder(config.run.dir).steps()]
    assert np.mean(losses[:2]) > 0.9
    assert np.mean(losses[-4:]) < 0.7


def test_no_score_needs_the_teacher(taught):
    config = taught()
    absent = with_changes(config, {"model.teacher": "no-such-model"})
    assert torch.equal(true_pair_scores(open_workspace(absent)), true_pair_scores(open_workspace(config)))


def test_three_workers_agree_with_one_on_cached_vectors(taught, gloo):
    alone, shared = (taught(name, {"train.batch_size": 2, "train.epochs": 1}) for name in "ab")
    expected = figures(train(alone))
    assert figures(gloo.run(3, train, shared)[0]) == pytest.approx(expected, abs=0.03)
    assert_same_steps(step_values(shared), step_values(alone))


def test_only_the_parts_that_training_reaches_are_read(taught, reviews, monkeypatch):
    monkeypatch.setattr(teacher, "PART_EVENTS", 10)
    workspace = open_workspace(taught(changes={"model.teacher": reviews[1], "train.max_steps": 2}))
    of = read(workspace)
    assert [part.tolist() for part in of.__self__.parts] == [list(range(10)), list(range(10, 19))]
    assert torch.equal(of(torch.tensor([9, 10])), torch.cat([of(torch.tensor([e])) for e in (9, 10)]))


def test_a_dataset_without_text_is_refused(small_dataset, tmp_path):
    with pytest.raises(DataError, match="no text for the teacher"):
        train(tiny_config(small_dataset, tmp_path, "lkd4dytag", {"model.distillation": 1.0}))
