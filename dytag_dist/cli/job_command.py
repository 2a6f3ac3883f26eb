"""What `dytag submit` learns from a command before sending it: that it parses, and which paths it uses."""

import argparse
import importlib
import os
from pathlib import Path
from string import Template

from dytag_dist.api.submitting import Submission
from dytag_dist.cli import COMMANDS, Parser
from dytag_dist.cli.arguments import config_file, config_from
from dytag_dist.config.base import Section
from dytag_dist.config.yaml_values import parse_yaml
from dytag_dist.errors import ConfigError
from dytag_dist.storage import Location

# Arguments are known by the placeholder that `--help` shows for them.
READ = ("SOURCE", "FILE", "DATASET", "RUN", "QUERIES")
WRITTEN = ("OUT",)
MAKE_A_DATASET = ("import", "generate")
MAKE_A_RUN = ("train", "tune", "compare")


class JobFile(Section):
    command: list[str]
    include: list[str] = []  # noqa: RUF012  # pydantic copies defaults.
    env: dict[str, str] = {}  # noqa: RUF012


def read_job_file(path: str) -> JobFile:
    """`${NAME}` in the command and in `env` is filled in from the environment."""
    values = parse_yaml(Location(path).read_bytes(), path, is_text=lambda _: True)
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold `key: value` lines")
    job = JobFile.parse(values)
    command = [_filled(word, path) for word in job.command]
    return JobFile(
        command=command, include=job.include, env={k: _filled(v, path) for k, v in job.env.items()}
    )


def understood(words: list[str]) -> Submission:
    """`train ...` is short for `dytag train ...`. Other programs are sent unchecked."""
    words = ["dytag", *words] if words[0] in COMMANDS else words
    if words[0] != "dytag":
        return Submission(words)
    name = "".join(words[1:2])
    if name not in COMMANDS or name == "submit":
        raise ConfigError(f"`dytag {name}` is not a command that can be submitted")
    parser = Parser(prog=f"dytag {name}")
    importlib.import_module(f"dytag_dist.cli.{COMMANDS[name][0]}").add_arguments(parser)
    args = parser.parse_args(words[2:])
    reads, writes = _named_paths(parser, args, name)
    settings, encoder = getattr(args, "settings", []), getattr(args, "encoder", None)
    if name in MAKE_A_RUN:
        config = config_from(args)
        if not config.run.dir:
            raise ConfigError("set run.dir to a URL or a shared folder, or the results are lost with the job")
        if config.log.tracker == "mlflow" and config.log.uri:  # else the cluster's environment decides
            config.log.require_lasting_store()
        reads, writes, encoder = list(filter(None, [config.data.path])), [config.run.dir], config.data.encoder
        reads += config.compare.paths if name == "compare" else []
    elif settings and "RUN" not in parser.format_usage():  # Changes to a run's config need that config.
        config_from(args)
    if encoder and (encoder.startswith(("/", ".", "~")) or Path(encoder).is_dir()):
        reads.append(encoder)
    return Submission(words, config_file(settings), reads, writes)


def _named_paths(
    parser: argparse.ArgumentParser, args: argparse.Namespace, name: str
) -> tuple[list[str], list[str]]:
    reads: list[str] = []
    writes: list[str] = []
    for action in parser._actions:
        value = getattr(args, action.dest, None) or []
        paths = value if isinstance(value, list) else [value]
        if action.metavar in WRITTEN or (action.metavar == "DATASET" and name in MAKE_A_DATASET):
            writes += paths
        elif action.metavar in READ:
            reads += paths
    return reads, writes


def _filled(text: str, origin: str) -> str:
    template = Template(text)
    for name in template.get_identifiers():
        if not os.environ.get(name):
            raise ConfigError(f"{origin} needs the environment variable {name}")
    return template.safe_substitute(os.environ)
