"""A client of the Ray Jobs API whose requests have deadlines and whose failures are short."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
import requests
from ray._private.runtime_env.setup_hook import export_setup_func_module
from ray.dashboard.modules.dashboard_sdk import SubmissionClient
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from dytag_dist.cluster.session import CONNECT_TIMEOUT_S, TOKEN_ADVICE, reload_token
from dytag_dist.errors import ClusterError
from dytag_dist.storage import refuse_credentials

ANSWER_TIMEOUT_S = 60
# Ray kills a stopped job after 3 s, which is too soon for a checkpoint.
STOP_GRACE_S = 60
QUIET_CHECK_S = 30


@dataclass(frozen=True)
class JobState:
    id: str
    status: str
    command: str
    started: float | None
    exit_code: int | None
    message: str

    @property
    def has_ended(self) -> bool:
        return self.status in ("SUCCEEDED", "FAILED", "STOPPED")

    @property
    def exit_status(self) -> int:
        """As a shell would give it."""
        if self.status == "FAILED" and self.exit_code:
            return self.exit_code if self.exit_code > 0 else 128 - self.exit_code
        return {"SUCCEEDED": 0, "STOPPED": 143}.get(self.status, 1)


class _Client(JobSubmissionClient):
    def __init__(self, address: str) -> None:
        # The parent's constructor would let RAY_ADDRESS override the address that the user gave.
        SubmissionClient.__init__(self, address)

    def _do_request(self, method: str, endpoint: str, **options: Any) -> requests.Response:
        patience = 10 if endpoint == "/api/version" else ANSWER_TIMEOUT_S
        return super()._do_request(method, endpoint, timeout=(CONNECT_TIMEOUT_S, patience), **options)

    def _raise_error(self, response: requests.Response) -> None:
        # The body is a sentence, or a traceback that ends in one.
        cause = response.text.strip(".\n ").rpartition("\n")[2].removeprefix("ValueError: ")
        raise ClusterError(f"the cluster refused: {cause[:300]}")


class Jobs:
    """The jobs of the cluster whose dashboard is at `address`."""

    def __init__(self, address: str) -> None:
        self.address = address if "://" in address else f"http://{address}"
        refuse_credentials(self.address)
        if not self.address.startswith(("http://", "https://")):
            raise ClusterError(f"expected the dashboard's address, such as http://HOST:8265, not {address}")
        for chatty in (
            "dashboard.modules.dashboard_sdk",
            "dashboard.modules.job.sdk",
            "_private.runtime_env",
        ):
            logging.getLogger(f"ray.{chatty}").setLevel(logging.ERROR)
        reload_token()
        with self._explained():
            self._client = _Client(self.address)
            try:
                self._client._do_request("GET", "/api/version").json()["ray_version"]
            except (ValueError, KeyError, TypeError):
                raise ClusterError(f"{self.address} is not a Ray dashboard") from None

    def start(
        self, shell_line: str, code: Path, environment: Mapping[str, str], label: str, name: str | None
    ) -> str:
        runtime_env = {
            "working_dir": str(code),
            "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_GRACE_S), **environment},
        }
        # The public `worker_process_setup_hook` takes effect only after the job's shell has started.
        export_setup_func_module(runtime_env, "dytag_dist.cluster.shipping.expose_interpreter")
        with self._explained():
            return self._client.submit_job(
                entrypoint=shell_line, runtime_env=runtime_env, metadata={"dytag": label}, submission_id=name
            )

    def state(self, job_id: str) -> JobState:
        with self._explained():
            return _state(self._client.get_job_info(quote(job_id, safe="")))

    def all(self) -> list[JobState]:
        """Submitted jobs, oldest first."""
        with self._explained():
            jobs = [_state(job) for job in self._client.list_jobs() if job.submission_id]
        return sorted(jobs, key=lambda job: job.started or 0)

    def stop(self, job_id: str) -> JobState:
        """Ask the job to checkpoint and end, and wait until it has."""
        with self._explained():
            self._client.stop_job(quote(job_id, safe=""))
        deadline = time.monotonic() + STOP_GRACE_S + ANSWER_TIMEOUT_S
        while not (state := self.state(job_id)).has_ended:
            if time.monotonic() > deadline:
                raise ClusterError(f"job {job_id} was told to stop, but is still {state.status.lower()}")
            time.sleep(0.3)
        return state

    def follow(self, job_id: str, write: Callable[[str], object]) -> JobState:
        """Pass the job's output to `write`, from its start and each part once, until the job ends."""
        shown = 0

        def show(text: str, start: int) -> None:
            nonlocal shown
            if new := text[max(shown - start, 0) :]:
                write(new)
                shown += len(new)

        while not (state := self.state(job_id)).has_ended:
            # A stream that breaks is opened again for as long as the cluster answers.
            with suppress(aiohttp.ClientError, RuntimeError, TimeoutError):
                asyncio.run(self._stream(job_id, show))
            time.sleep(0.3)
        # A job that never started, or whose node is gone, has no log.
        with suppress(ClusterError), self._explained():
            show(self._client.get_job_logs(quote(job_id, safe="")), 0)
        return state

    async def _stream(self, job_id: str, show: Callable[[str, int], None]) -> None:
        chunks, position = self._client.tail_job_logs(quote(job_id, safe="")), 0
        while True:
            following = asyncio.ensure_future(anext(chunks, None))
            while not (await asyncio.wait([following], timeout=QUIET_CHECK_S))[0]:
                if self.state(job_id).has_ended:
                    return
            if (text := following.result()) is None:
                return
            show(text, position)
            position += len(text)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise ClusterError(f"the Ray cluster at {self.address} refused us; {TOKEN_ADVICE}") from None
        except requests.RequestException as error:
            raise ClusterError(
                f"cannot reach a Ray dashboard at {self.address} ({type(error).__name__}); try port 8265"
            ) from None


def _state(details: Any) -> JobState:
    return JobState(
        id=details.submission_id,
        status=details.status.value,
        command=(details.metadata or {}).get("dytag", details.entrypoint),
        started=details.start_time and details.start_time / 1000,
        exit_code=details.driver_exit_code,
        message=details.message or "",
    )
