"""Opens the store that a URL names. No error quotes a URL, which may hold a password."""

import os
from functools import partial
from pathlib import Path

from langcache.clock import Clock
from langcache.state.store import Store

SQLITE = "sqlite:///"
REDIS = "redis://", "rediss://", "unix://"
_EXAMPLES = "sqlite:///relative.db or sqlite:////absolute/path.db"


def open_store(url: str | None, clock: Clock) -> Store:
    """Make the store that a URL names. It connects at its first use."""
    if url is None:
        return Store(clock)
    from langcache.state.shared import SharedStore

    if path := file_of(url):
        from langcache.state.sqlite_client import SqliteClient

        return SharedStore(partial(SqliteClient, path), clock)
    if not str(url).startswith(REDIS):
        raise ValueError(
            f"store must be None, a file's URL such as {_EXAMPLES}, or a redis://, rediss:// or "
            "unix:// URL."
        )
    try:
        from langcache.state.redis_client import RedisClient
    except ImportError as error:
        raise ImportError("A Redis store needs the extra langchain-prompt-cache[redis].") from error
    return SharedStore(lambda timeout, warn: RedisClient(str(url), timeout), clock)


def file_of(url: str) -> Path | None:
    """Read the absolute path in a SQLite URL. `None` for any other URL."""
    if not str(url).startswith("sqlite:"):
        return None
    path = str(url).removeprefix(SQLITE)
    if not str(url).startswith(SQLITE):
        fault = "needs three slashes and then a path"
    elif path == ":memory:":
        fault = "names no file, and store=None keeps state in memory"
    elif not os.path.basename(path) or os.path.isdir(path):
        fault = "names a folder, not a file"
    elif "?" in path:
        fault = "takes no options"
    else:
        return Path(os.path.realpath(os.path.expanduser(path)))
    raise ValueError(f"store's SQLite URL {fault}. Write {_EXAMPLES}.")
