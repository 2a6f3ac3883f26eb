"""Send a command, with its code and config, to a Ray cluster."""

import os
import re
import shlex
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from dytag_dist.cluster.shipping import stage_code
from dytag_dist.config.log import SUBMITTED
from dytag_dist.errors import ConfigError
from dytag_dist.storage import Location, refuse_credentials

if TYPE_CHECKING:
    from dytag_dist.cluster.submit import JobClient

PYTHON = '"${DYTAG_PYTHON:-python}"'
SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|PASS|APIKEY|KEY)(_ID)?$|SECRET|PASS(WORD|WD)$|CONNECTION_STRING$", re.I
)
SHORTEST_SECRET = 12


@dataclass(frozen=True)
class Submission:
    """`command` starts with `dytag`, `python` or another program of the cluster."""

    command: list[str]
    config_file: str | None = None
    reads: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)
    include: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    name: str | None = None


def cluster_jobs(address: str) -> "JobClient":
    from dytag_dist.cluster.submit import JobClient

    return JobClient(address)


def submit(address: str, job: Submission) -> str:
    """Start the job and return its id. Every node checks `reads` and `writes` before the command runs."""
    config = Location(job.config_file).read_bytes() if job.config_file else b""
    _refuse_secrets(job, config.decode(errors="replace"))
    _refuse_relative_paths(job)
    if job.name and not re.fullmatch(r"\w[\w.-]*", job.name, re.ASCII):
        raise ConfigError("a job's name may hold letters, digits, `_`, `.` and `-`")
    with tempfile.TemporaryDirectory(prefix="dytag-code-") as folder:
        code, command = Path(folder), job.command
        stage_code(code, map(Path, job.include))
        if job.config_file:
            shipped = f"dytag-config/{Location(job.config_file).name}"
            (Location(code) / shipped).write_bytes(config)
            command = [shipped if word == job.config_file else word for word in command]
        line = _shell_line(command, job.reads, job.writes)
        environment = job.environment | {SUBMITTED: "1"}
        return cluster_jobs(address).start(line, code, environment, shlex.join(job.command), job.name)


def _shell_line(command: list[str], reads: list[str], writes: list[str]) -> str:
    program = {"dytag": f"{PYTHON} -m dytag_dist", "python": PYTHON}.get(command[0], shlex.quote(command[0]))
    line = f"exec {program} {shlex.join(command[1:])}"
    checks = [*(f"--reads={path}" for path in reads), *(f"--writes={path}" for path in writes)]
    if not checks and command[0] != "dytag":
        return line
    # A second node on the head's machine unpacks the code again, into a new folder of the same name.
    return f'{PYTHON} -m dytag_dist.cluster.preflight {shlex.join(checks)} && cd "$PWD" && {line}'


def _refuse_secrets(job: Submission, config: str) -> None:
    """Ray records a job's command and environment, and shows them to all who can list jobs."""
    advice = "Ray records it with the job, so set it on the nodes instead"
    for name in filter(SECRET_NAME.search, job.environment):
        raise ConfigError(f"{name} looks like a secret; {advice}")
    texts = [*job.command, *job.environment.values(), *config.split()]
    for text in texts:
        refuse_credentials(text)
    for name, value in os.environ.items():
        if (
            SECRET_NAME.search(name)
            and len(value) >= SHORTEST_SECRET
            and any(value in text for text in texts)
        ):
            raise ConfigError(f"the job holds the value of {name}; {advice}")


def _refuse_relative_paths(job: Submission) -> None:
    for path in job.writes:
        if _is_relative(path):
            raise ConfigError(
                f"{path} would go to the job's scratch folder and be lost; give a URL or a full path"
            )
    for path in filter(_is_relative, job.reads):
        if not any(Path(path).is_relative_to(included) for included in job.include):
            raise ConfigError(
                f"the cluster cannot see {path}; give a URL or an absolute path, or ship it with --include"
            )


def _is_relative(path: str) -> bool:
    return Location(path).is_local and not path.startswith(("/", "~", "file://"))
