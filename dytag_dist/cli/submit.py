"""`dytag submit`"""

import argparse
import os
import sys
from dataclasses import replace
from datetime import datetime

from dytag_dist.api.submitting import Submission, cluster_jobs, submit
from dytag_dist.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    address = os.environ.get("RAY_API_SERVER_ADDRESS")
    parser.add_argument(
        "--address",
        metavar="URL",
        default=address,
        required=not address,
        help="the cluster's dashboard, such as http://HOST:8265 (default: $RAY_API_SERVER_ADDRESS)",
    )
    parser.add_argument("--detach", action="store_true", help="print the job's id and return")
    parser.add_argument("--name", help="the job's id")
    parser.add_argument("--include", action="append", default=[], metavar="PATH", help="also ship this")
    parser.add_argument("--env", action="append", default=[], metavar="KEY=VALUE", help="never a secret")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--job", metavar="FILE", help="a job definition; COMMAND is added to its command")
    action.add_argument("--list", action="store_true", help="list the cluster's jobs")
    action.add_argument("--logs", metavar="ID", help="follow a job, and exit with its status")
    action.add_argument("--stop", metavar="ID", help="let a job checkpoint, and end it")
    parser.add_argument("command", nargs="*", metavar="-- COMMAND", help="such as `train CONFIG KEY=VALUE`")


def run(args: argparse.Namespace) -> int:
    if args.command and (args.list or args.logs or args.stop):
        raise ConfigError("--list, --logs and --stop take no command")
    if args.list:
        for job in cluster_jobs(args.address).all():
            started = f"{datetime.fromtimestamp(job.started):%Y-%m-%d %H:%M}" if job.started else ""
            print(f"{job.id:<27} {job.status.lower():<10} {started:<17} {job.command}")
        return 0
    if args.stop:
        print(f"{args.stop}: {cluster_jobs(args.address).stop(args.stop).status.lower()}")
        return 0
    if args.logs:
        return _follow(args.address, args.logs)
    job_id = submit(args.address, _submission(args))
    if args.detach:
        print(job_id)
        return 0
    print(f"Submitted job {job_id}", file=sys.stderr)
    return _follow(args.address, job_id)


def _submission(args: argparse.Namespace) -> Submission:
    from dytag_dist.cli.job_command import JobFile, read_job_file, understood

    defined = read_job_file(args.job) if args.job else JobFile(command=[])
    if not (words := defined.command + args.command):
        raise ConfigError("name a command after `--`, or give --job, --list, --logs or --stop")
    if not all("=" in setting for setting in args.env):
        raise ConfigError("--env takes KEY=VALUE")
    environment = defined.env | dict(setting.split("=", 1) for setting in args.env)
    return replace(
        understood(words), include=defined.include + args.include, environment=environment, name=args.name
    )


def _follow(address: str, job_id: str) -> int:
    jobs = cluster_jobs(address)
    try:
        job = jobs.follow(job_id, lambda text: print(text, end="", flush=True))
    except KeyboardInterrupt:
        print(
            f"\nThe job goes on. To end it: dytag submit --address {address} --stop {job_id}", file=sys.stderr
        )
        raise
    # Ray's message matters only if the command never ran to an end of its own.
    unexplained = job.status == "FAILED" and not job.exit_code
    cause = f": {job.message.strip().rpartition(chr(10))[2]}" if unexplained else ""
    print(f"Job {job_id} {job.status.lower()}{cause}", file=sys.stderr)
    return job.exit_status
