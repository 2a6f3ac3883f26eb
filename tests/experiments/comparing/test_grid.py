from pathlib import Path

import pytest

from dytag_dist.config import load_config, to_yaml
from dytag_dist.errors import ConfigError
from dytag_dist.experiments.comparing.grid import Grid
from dytag_dist.models.registry import model_settings

CONFIGS = Path(__file__).parents[3] / "configs"
# Rows × datasets × seeds, as in the papers.
EXPERIMENTS = {
    "moment_link_prediction": 9 * 7 * 5,
    "moment_edge_classification": 9 * 3 * 5,
    "moment_ablations": 7 * 3 * 5,
    "moment_alpha": 5 * 2 * 5,
    "moment_batch_attention": 2 * 3 * 5,
    "mpfa_link_prediction": 12 * 6 * 10,
    "mpfa_dropout": 11 * 5 * 6,
    "mpfa_node_classification": 12 * 2 * 10,
    "mpfa_ablations": 5 * 2 * 10,
    "mpfa_neighbors": 6 * 5 * 2 * 10,
    "mpfa_sweeps": 16 * 2 * 10,
}


def grid(*words):
    return Grid(load_config(None, ["data.path=d", *words]))


@pytest.mark.parametrize("path", sorted((CONFIGS / "experiments").glob("*.yaml")), ids=lambda path: path.stem)
def test_an_experiment_expands_to_distinct_runs_around_its_papers_settings(path):
    expanded = Grid(load_config(str(path)))
    entries = expanded.entries()
    assert len({entry.folder for entry in entries}) == len(
        {entry.config.model_dump_json() for entry in entries}
    )
    if path.stem in ("narrow_link_models", "moment_pair_ablations"):  # our own
        return
    assert len(entries) == EXPERIMENTS[path.stem]
    paper = path.stem.partition("_")[0]
    usual = Grid(load_config(str(CONFIGS / f"{paper}_paper.yaml"), ["data.path=d"])).entries()[0].config
    assert any(
        (each.model, each.train, each.data.encoder, each.data.pooling, each.data.max_tokens)
        == (usual.model, usual.train, usual.data.encoder, usual.data.pooling, usual.data.max_tokens)
        for each in (entry.config for entry in entries if entry.row.variant == expanded.reference)
    )


def test_every_experiment_has_its_config():
    assert EXPERIMENTS.keys() <= {path.stem for path in (CONFIGS / "experiments").iterdir()}


def test_a_shared_key_reaches_the_models_that_have_it_and_a_variants_own_wins():
    entries = grid(
        *("model.alpha=0.4", "model.dim=16", "compare.models=[moment,tgn]", "compare.seeds=[7]"),
        "compare.variants=[{name: 0.10, model: {dim: 32}}]",
    ).entries()
    found = [(e.row.label, e.config.model.dim, getattr(e.config.model, "alpha", None)) for e in entries]
    assert found == [("moment", 16, 0.4), ("tgn", 16, None), ("0.10", 32, 0.4)]
    assert {entry.config.train.seed for entry in entries} == {7}


def test_sweeps_vary_one_key_at_a_time_and_share_the_run_where_they_meet():
    sweeps = ("compare.sweep.model.dim=[64,128]", "compare.sweep.train.batch_size=[200,400]")
    entries = grid(*sweeps, "compare.seeds=1").entries()
    points = [(entry.config.model.dim, entry.config.train.batch_size) for entry in entries]
    assert points == [(64, 200), (128, 200), (128, 200), (128, 400)]
    assert len({entry.folder for entry in entries}) == 3


def test_the_default_model_s_form_is_left_to_the_task_and_to_a_stored_run():
    (entry,) = grid("compare.seeds=1").entries()
    assert "evidence" not in entry.config.model.model_extra
    assert model_settings(entry.config.model).evidence == "spread"
    entries = grid(
        "compare.seeds=1", "compare.sweep.model.alpha=[0.2,0.3]", "compare.sweep.model.dim=[128]"
    ).entries()
    assert {model_settings(entry.config.model).evidence for entry in entries} == {"pairwise"}
    assert len({entry.folder for entry in entries}) == 2


def test_the_default_seeds_let_the_tests_reach_significance():
    assert len(grid().seeds) == 5
    assert len(grid("compare.models=[moment,tgn]").seeds) == 6  # 2 / 2⁶ < 0.05 < 2 / 2⁵
    assert len(grid("compare.models=[moment,tgn,jodie,dyrep]").seeds) == 7
    assert len(grid("compare.models=[moment,tgn]", "data.path=", "compare.datasets=[a,b]").seeds) == 5


def test_any_names_get_distinct_folders_inside_the_comparison_and_survive_its_yaml(tmp_path):
    names = ["a", "A", "..", "../a", "a/b", "a-b", "a b", "α", "β", "x" * 200, "no", "007"]
    variants = ",".join(f"{{name: '{name}'}}" for name in names)
    config = load_config(None, ["data.path=d", f"compare.variants=[{variants}]", "compare.seeds=1"])
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    entries = Grid(load_config(str(tmp_path / "config.yaml"))).entries()
    assert [entry.row.label for entry in entries] == names
    assert len({entry.folder.lower() for entry in entries}) == len(names)
    assert all(
        (tmp_path / entry.folder).resolve().parents[2] == tmp_path.resolve() / "runs" for entry in entries
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["compare.models=[tgn,tgm]"], "unknown model 'tgm'"),
        (["compare.models=[tgn,tgn]"], "two rows are named 'tgn'"),
        (["compare.models=tgn", "model.alpha=1"], "none of the compared models has the key model.alpha"),
        (["compare.variants=[{name: x, model.alpah: 1}]"], "x: unknown key model.alpah"),
        (["compare.variants=[{name: x, train.seed: 1}]"], "cannot set train.seed"),
        (["compare.variants=[{name: x, model.batch_attention: true}]"], "x: .*protocol=published"),
        (["compare.sweep.protocol=[strict,published]"], "cannot set protocol"),
        (["compare.sweep.model.dim=8"], "takes a list"),
        (["compare.seeds=[1,1]"], "holds a value twice"),
        (["compare.seeds=1000000000000"], "at most 5,000"),
        (["compare.reference=x"], "'x' is none of moment"),
        (["compare.metrics=[f1]"], "'f1' is unknown"),
        (["compare.datasets=[a]"], "both set"),
        (["data.path="], "name the datasets"),
        (["data.path=", "compare.datasets=[a/d,b/d]"], "two datasets are named 'd'"),
        (["eval.test=false"], "compare.period=validation"),
    ],
)
def test_a_slip_is_named(words, message):
    with pytest.raises(ConfigError, match=message):
        grid(*words).entries()
