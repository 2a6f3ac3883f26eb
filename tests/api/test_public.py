import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd

import dytag_dist as dytag

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_public_names_resolve_and_help_imports_nothing_heavy():
    assert all(getattr(dytag, name).__name__ == name for name in dytag.__all__)
    code = """
import contextlib, sys
from dytag_dist.cli import main
for words in ([], ["predict"], ["recommend"], ["embed"]):
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
assert not {"torch", "pandas", "duckdb", "ray"} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and "--exclude-linked" in result.stdout, result.stderr


def test_the_quickstart_runs(tmp_path, capsys):
    runpy.run_path(str(EXAMPLES / "quickstart.py"))["main"](tmp_path)
    assert "somebody new" in capsys.readouterr().out
    assert pd.read_parquet(tmp_path / "embeddings.parquet")["side"].value_counts().to_dict() == {
        "src": 40,
        "dst": 30,
    }
    assert dytag.load_run(tmp_path / "second").config.data.version == 2


def test_an_own_model_is_shipped_to_a_cluster_and_tuned(two_nodes, small_dataset, tmp_path, monkeypatch):
    shutil.copy(EXAMPLES / "own_model.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    settings = {
        "data.path": small_dataset,
        "run.dir": "study",
        "model.name": "own_model:MeanOfHistory",
        "train.epochs": 1,
        "cluster.address": two_nodes.address,
        "tune": {"trials": 2, "parallel": 1},
    }
    result = dytag.tune(settings)
    assert set(result["params"]) == {"model.hidden", "model.neighbors"}
    assert pd.read_csv("study/trials.csv")["value"].notna().sum() == 2
    run = dytag.load_run("study/best")
    assert run.config.model.hidden == result["params"]["model.hidden"]
    assert len(run.recommend(pd.DataFrame({"src": ["0"], "time": [1_700_001_000]}), top=3)) == 3
