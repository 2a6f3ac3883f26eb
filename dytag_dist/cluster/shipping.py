"""The code that travels to a cluster: this package, and the user's modules in the working directory."""

import os
import pickle
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from dytag_dist.errors import ClusterError

MAX_BYTES = 100 * 2**20


class ShippedJob:
    """A job that stays pickled until its process can import what the driver can."""

    def __init__(self, job: Callable[[Any], Any]) -> None:
        from ray import cloudpickle

        self._pickled, self._folder = cloudpickle.dumps(job), Path.cwd()
        self._import_paths = [*filter(None, sys.path), str(self._folder)]

    def unpack(self) -> Callable[[Any], Any]:
        """Adopts the driver's working directory and import path, as far as this machine has them."""
        if self._folder.is_dir():
            os.chdir(self._folder)
        sys.path += [path for path in self._import_paths if path not in sys.path]
        return pickle.loads(self._pickled)


def stage_code(target: Path, extra: Iterable[Path] = ()) -> None:
    """Fill `target` with Python files, and with `extra` paths of the working directory in full.

    Data, `.env` files and the like never travel unless they are named.
    """
    here, package = Path.cwd(), Path(__file__).parents[1]
    sources = {file.relative_to(here): file for file in _own_modules(here)}
    for path in extra:
        sources |= {file.relative_to(here): file for file in _named_files(path, here)}
    sources |= {file.relative_to(package.parent): file for file in _package_files(package)}
    if sum(file.stat().st_size for file in sources.values()) > MAX_BYTES:
        raise ClusterError(f"over {MAX_BYTES >> 20} MiB of files to ship; keep data on shared storage")
    for name, file in sources.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copy(file, target / name)
        except OSError as error:
            raise ClusterError(f"cannot ship {file}: {error.strerror}") from None


def expose_interpreter() -> None:
    """Runs in the process that starts a job's shell, where `python` may not be the one that runs Ray."""
    os.environ["DYTAG_PYTHON"] = sys.executable


def _own_modules(folder: Path) -> Iterator[Path]:
    packages = [marker.parent for marker in folder.glob("*/__init__.py")]
    for files in (folder.glob("*.py"), *(package.rglob("*.py") for package in packages)):
        yield from (file for file in files if file.is_file())


def _package_files(package: Path) -> Iterator[Path]:
    return (file for file in package.rglob("*") if file.is_file() and file.suffix != ".pyc")


def _named_files(path: Path, here: Path) -> Iterator[Path]:
    if path.is_absolute() or ".." in path.parts or not path.exists():
        raise ClusterError(f"cannot ship {path}: name a file or folder inside the working directory")
    return _package_files(here / path) if path.is_dir() else iter([here / path])
