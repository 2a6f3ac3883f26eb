"""What `dytag submit` learns from a command before sending it: that it parses, and which paths it uses."""

import importlib
import os
from pathlib import Path
from string import Template

from dytag_dist.api.submitting import Submission
from dytag_dist.cli import COMMANDS, Parser
from dytag_dist.cli.arguments import config_file, config_from
from dytag_dist.config.base import Section
from dytag_dist.config.yaml_reader import parse_yaml
from dytag_dist.errors import ConfigError
from dytag_dist.storage import Location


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
    parser.set_defaults(reads=[], writes=[], trains=False, encoder=None)
    importlib.import_module(f"dytag_dist.cli.{COMMANDS[name][0]}").add_arguments(parser)
    args = parser.parse_args(words[2:])
    reads, writes = ([getattr(args, each) for each in declared] for declared in (args.reads, args.writes))
    args.settings = getattr(args, "settings", [])
    config = config_from(args)
    if args.trains:
        if not config.run.dir:
            raise ConfigError("set run.dir to a URL or a shared folder, or the results are lost with the job")
        if config.log.tracker == "mlflow" and config.log.uri:  # else the cluster's environment decides
            config.log.require_lasting_store()
        reads += [config.data.path, *(config.compare.paths if name == "compare" else [])]
        writes.append(config.run.dir)
    encoder = args.encoder or config.data.encoder
    if encoder and (encoder.startswith(("/", ".", "~")) or Path(encoder).is_dir()):
        reads.append(encoder)
    return Submission(
        words, config_file(args.settings), list(filter(None, reads)), list(filter(None, writes))
    )


def _filled(text: str, origin: str) -> str:
    template = Template(text)
    for name in template.get_identifiers():
        if not os.environ.get(name):
            raise ConfigError(f"{origin} needs the environment variable {name}")
    return template.safe_substitute(os.environ)
