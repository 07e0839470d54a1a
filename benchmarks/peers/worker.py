"""Runs one peer in the peers' environment, on commands that come as lines of JSON."""

import asyncio
import contextvars
import importlib
import json
import random
import sys
import time

HOST = "127.0.0.1"
channel, sys.stdout = sys.stdout, sys.stderr  # what a peer prints stays out of the protocol


def tell(**message) -> None:
    print(json.dumps(message), file=channel, flush=True)


class Clock:
    """The fake provider's time. Sleeps of calls that began together overlap."""

    def __init__(self) -> None:
        self.now = time.time()
        self._task_time = contextvars.ContextVar("task_time")

    def set(self, now: float) -> None:
        self.now = now
        self._task_time.set(now)

    async def sleep(self, seconds: float) -> None:
        end = self._task_time.get() + seconds
        self._task_time.set(end)
        if end > self.now:
            self.now = end
            tell(slept_until=end)
            sys.stdin.readline()
        await asyncio.sleep(0)


def refuse_other_hosts(event: str, args: tuple) -> None:
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event in ("socket.connect", "socket.sendto"):
        host = args[1][0]
    else:
        return
    if host not in (HOST, HOST.encode()):
        tell(error=f"tried to reach {host!r}")  # a peer may swallow the exception
        raise PermissionError(f"Only {HOST} may be reached.")


async def serve(module: str) -> None:
    peer, clock = importlib.import_module(module), Clock()
    time.time = lambda: clock.now
    for line in iter(sys.stdin.readline, ""):
        command, now, arguments = json.loads(line)
        clock.set(now)
        if command == "replay":
            await peer.replay(**arguments)
        elif command == "start":
            random.seed(0)  # the jitter of retries
            chats = peer.Chats(sleep=clock.sleep, **arguments)
        else:
            await asyncio.gather(*(chats.turn(*each) for each in arguments["questions"]))
        tell(done=True)


if __name__ == "__main__":
    sys.addaudithook(refuse_other_hosts)
    asyncio.run(serve(sys.argv[1]))
