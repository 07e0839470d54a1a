"""Starts a peer in the peers' own environment, and gives it commands."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from langcache.testing import VirtualClock

PYTHON_HELP = "the interpreter of an environment that has benchmarks/peers/requirements.txt"
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it reads a .env file
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


class Peer:
    """A peer's process, which inherits no key, proxy or tracing setting."""

    def __init__(self, process: subprocess.Popen) -> None:
        self._process = process

    @classmethod
    @contextlib.contextmanager
    def running(cls, python: Path, module: str) -> Iterator["Peer"]:
        with subprocess.Popen(
            [os.path.abspath(python), "-m", f"{__package__}.worker", f"{__package__}.{module}"],
            cwd=Path(__file__).parents[2],
            env=OFFLINE,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield cls(process)
            finally:
                process.kill()

    def ask(self, command: str, clock: VirtualClock, **arguments) -> None:
        """Run a coroutine of the peer's module. Its sleeps move the clock."""
        self._write([command, clock.now(), arguments])
        for answer in map(json.loads, self._process.stdout):
            if "done" in answer:
                return
            if "error" in answer:
                raise RuntimeError(f"The peer {answer['error']}.")
            clock.set(max(clock.now(), answer["slept_until"]))
            self._write(None)
        raise RuntimeError("The peer's process ended. Its error is above.")

    def _write(self, message: object) -> None:
        print(json.dumps(message), file=self._process.stdin, flush=True)
