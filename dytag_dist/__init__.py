"""Distributed training on dynamic text-attributed graphs.

The names below are the Python API. Each is imported on first use, so that `dytag --help` needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dytag_dist.api.datasets import dataset_info, import_dataset
    from dytag_dist.api.generating import generate
    from dytag_dist.api.inference import Run, load_run
    from dytag_dist.api.planning import plan
    from dytag_dist.api.reporting import report
    from dytag_dist.api.settings import compare, make_config, train, tune
    from dytag_dist.config import Config
    from dytag_dist.data.importing.options import Spelling
    from dytag_dist.errors import DytagError
    from dytag_dist.experiments.tuning.folder import StudyFolder
    from dytag_dist.text.dataset_encoder import node_text_encoder

__all__ = [
    "Config",
    "DytagError",
    "Run",
    "Spelling",
    "StudyFolder",
    "compare",
    "dataset_info",
    "generate",
    "import_dataset",
    "load_run",
    "make_config",
    "node_text_encoder",
    "plan",
    "report",
    "train",
    "tune",
]
_MODULES = {
    "Config": "config",
    "DytagError": "errors",
    "Spelling": "data.importing.options",
    "generate": "api.generating",
    "StudyFolder": "experiments.tuning.folder",
    "plan": "api.planning",
    "node_text_encoder": "text.dataset_encoder",
    "report": "api.reporting",
    **dict.fromkeys(("dataset_info", "import_dataset"), "api.datasets"),
    **dict.fromkeys(("Run", "load_run"), "api.inference"),
    **dict.fromkeys(("compare", "make_config", "train", "tune"), "api.settings"),
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
