"""Talks to Redis as it is deployed: alone, as a cluster, or as shards behind a proxy."""

import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from langcache.state.counters import Addition, Totals
from langcache.state.encoding import Change

NAMESPACE = "langcache:2:"
READERS = 16
"""Round trips at once. More would only queue for the interpreter's lock."""
_TWO_SLOTS = b"langcache:a", b"langcache:b"
_CAUSES: dict[type[Exception], str] = {
    exceptions.AuthenticationError: "refuses the user name or password in the store's URL",
    exceptions.NoPermissionError: "does not allow this user our commands or keys",
    exceptions.ReadOnlyError: "is a read-only replica",
    exceptions.OutOfMemoryError: "is out of memory",
    exceptions.BusyLoadingError: "is still loading its data",
    exceptions.ClusterDownError: "says that its cluster is down",
    exceptions.TimeoutError: "does not answer before the timeout",
    TimeoutError: "does not answer before the timeout",
    exceptions.ConnectionError: "does not answer",
    exceptions.ResponseError: "refuses a command",
}


class RedisClient:
    """The `Client` for Redis. It reads or writes many keys in one round trip."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        self._options: dict[str, Any] = dict.fromkeys(
            ("socket_timeout", "socket_connect_timeout"), timeout
        )
        try:
            self._redis: Any = redis.Redis.from_url(
                url, retry=Retry(NoBackoff(), 0), **self._options
            )
            pool = self._redis.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # checks the options, and sends nothing
        except (TypeError, ValueError) as error:  # its message may quote the password
            cause = "an option is unknown or has a bad value"
            if re.search("Port|IPv|netloc", str(error)):
                cause = "its host or port is malformed, or its password needs percent-encoding"
            raise ValueError(f"store is not a valid Redis URL: {cause}.") from None
        self.readers = max(1, min(READERS, pool.max_connections - 1))
        self._sharded: bool | None = None
        self._probing = threading.Lock()

    def read(
        self, names: Sequence[str], lease: str | None, seconds: float, now: float
    ) -> tuple[list[bytes | None], bool]:
        pipeline, names = self._pipeline(), [NAMESPACE + name for name in names]
        if self._sharded:
            for name in names:
                pipeline.get(name)
        else:
            pipeline.mget(names)
        if lease:
            pipeline.set(NAMESPACE + lease, b"", nx=True, px=max(1, round(seconds * 1000)))
        replies = pipeline.execute()
        leads = bool(replies.pop()) if lease else True
        return replies if self._sharded else replies[0], leads

    def write(self, changes: Mapping[str, Change], expected: object, now: float) -> bool:
        """Write in one round trip, without checking `expected`.

        Shards have no common transaction, so another's write in this round trip may be lost.
        """
        pipeline = self._pipeline()
        for name, change in changes.items():
            if change and change[1] > now:
                pipeline.set(NAMESPACE + name, change[0], px=round((change[1] - now) * 1000) + 1)
            else:
                pipeline.delete(NAMESPACE + name)
        pipeline.execute()
        return True

    def add(self, additions: Sequence[Addition], now: float) -> Totals:
        pipeline = self._pipeline()
        for name, amount, expires, part in additions:
            pipeline.hincrby(NAMESPACE + name, "total", amount)
            pipeline.hincrby(NAMESPACE + name, part, amount)
            pipeline.expire(NAMESPACE + name, round(expires - now))
        replies = pipeline.execute()
        return list(zip(replies[::3], replies[1::3], strict=True))

    def secret(self, offered: bytes) -> bytes | None:
        """Offer a secret with no expiry, which a Redis that evicts only expiring keys keeps."""
        pipeline, name = self._pipeline(), NAMESPACE + "secret"
        pipeline.set(name, offered, nx=True)
        pipeline.get(name)
        secret: bytes | None = pipeline.execute()[1]
        return secret

    def explain(self, error: Exception) -> str:
        return f"Redis {_cause_of(error)}"

    def close(self) -> None:
        if isinstance(self._redis, redis.RedisCluster):
            self._redis.disconnect_connection_pools()  # type: ignore[no-untyped-call]
        else:
            self._redis.close()

    def _pipeline(self) -> Any:
        if self._sharded is None:
            if not self._probing.acquire(timeout=2 * self._options["socket_timeout"]):
                raise exceptions.TimeoutError
            try:
                self._sharded = self._probe() if self._sharded is None else self._sharded
            finally:
                self._probing.release()
        return self._redis.pipeline(transaction=False)

    def _probe(self) -> bool:
        """Whether keys are spread over shards. A cluster then gets a client of its own kind."""
        try:
            self._redis.exists(*_TWO_SLOTS)
        except exceptions.ClusterCrossSlotError:
            if self._redis.info("cluster").get("cluster_enabled"):
                # One retry, for a slot that has moved.
                cluster = redis.RedisCluster.from_url(
                    self._url, retry=Retry(NoBackoff(), 1), **self._options
                )
                self._redis, single = cluster, self._redis
                single.close()
            return True
        return False


def _cause_of(error: BaseException) -> str:
    known = next((words for kind, words in _CAUSES.items() if isinstance(error, kind)), None)
    return known or (_cause_of(error.__cause__) if error.__cause__ else "cannot be used")
