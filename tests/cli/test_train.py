import json
import subprocess
import sys
from pathlib import Path

import pytest

from dytag_dist.cli import main
from dytag_dist.config import load_config
from dytag_dist.models.registry import model_settings
from dytag_dist.storage import Location
from tests.support.runs import assert_same_figures, figures
from tests.support.streams import write_stream

TINY = ["model.dim=8", "train.epochs=1", "train.batch_size=40"]
WITHOUT_HEAVY_IMPORTS = """
import sys
from dytag_dist.cli import main
assert main(sys.argv[1:]) == 0
heavy = {"ray", "deepspeed", "duckdb", "pandas", "transformers"} & sys.modules.keys()
assert not heavy, heavy
"""


def test_a_run_repeats_from_its_config_and_evaluates_in_a_new_process(small_dataset, tmp_path, capsys):
    assert (
        main(["train", f"data.path={small_dataset}", f"run.dir={tmp_path}/a", "model.name=mpfa", *TINY]) == 0
    )
    assert "test transductive" in capsys.readouterr().out
    metrics = json.loads((tmp_path / "a/metrics.json").read_text())

    def dytag(*words):
        command = [sys.executable, "-c", WITHOUT_HEAVY_IMPORTS, *words]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert figures(json.loads(dytag("evaluate", f"{tmp_path}/a", "--json"))) == figures(metrics)
    dytag("train", f"{tmp_path}/a/config.yaml", f"run.dir={tmp_path}/b")
    assert figures(json.loads((tmp_path / "b/metrics.json").read_text())) == figures(metrics)


def test_a_file_becomes_a_model_on_two_ray_workers_with_everything_on_s3(s3, tmp_path, capfd):
    rows = [f"u{n % 17},i{n * n % 23},{n // 3},{('good', 'poor', 'dull')[n % 3]} thing" for n in range(300)]
    (tmp_path / "events.csv").write_text("\n".join(["user,item,when,note", *rows]))
    columns = ["--src", "user", "--dst", "item", "--time", "when", "--text", "note"]
    assert main(["import", str(tmp_path / "events.csv"), f"{s3}/data", *columns]) == 0
    settings = [f"data.path={s3}/data", "model.dropout=0", "train.precision=fp32", *TINY]
    assert main(["train", *settings, f"run.dir={s3}/one"]) == 0
    subprocess.run(
        [sys.executable, "-m", "dytag_dist", "train", *settings, f"run.dir={s3}/two", "cluster.workers=2"],
        check=True,
    )
    assert "each of 2 workers gets about" in capfd.readouterr().err
    one, two = (Location(f"{s3}/{name}/metrics.json").read_json() for name in ("one", "two"))
    assert (one["workers"], two["workers"]) == (1, 2)
    assert_same_figures(figures(two), figures(one))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.neighbours=5", "did you mean model.neighbors?"),
        ("train.batchsize=5", "did you mean train.batch_size?"),
        ("model.name=momnet", "unknown model 'momnet'"),
        ("model.dim=7", "multiple of model.heads"),
        ("eval.metric=f2", "eval.metric"),
        ("train.lr=1e30", "not finite"),
    ],
)
def test_mistakes_get_a_short_error_and_leave_the_folder_usable(
    setting, message, small_dataset, tmp_path, capsys
):
    command = ["train", f"data.path={small_dataset}", f"run.dir={tmp_path}", *TINY]
    assert main([*command, setting]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "metrics.json").exists()
    assert main(command) == 0


def test_an_empty_split_writes_nothing(tmp_path, capsys):
    dataset = write_stream(tmp_path / "data", [0, 1, 2], [1, 2, 0], [5, 5, 5])
    assert main(["train", f"data.path={dataset}", f"run.dir={tmp_path}/run"]) == 1
    assert "validation split is empty" in capsys.readouterr().err
    assert not list(tmp_path.glob("run/*"))


def test_a_folder_with_the_users_own_config_is_not_overwritten(small_dataset, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("mine")
    assert main(["train", f"data.path={small_dataset}", f"run.dir={tmp_path}"]) == 1
    assert "is not a run" in capsys.readouterr().err
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.parametrize("name", ["moment", "mpfa"])
def test_the_papers_configs_are_valid(name):
    config = load_config(str(Path(__file__).parents[2] / f"configs/{name}_paper.yaml"))
    assert model_settings(config.model).dim == {"moment": 768, "mpfa": 172}[name]
