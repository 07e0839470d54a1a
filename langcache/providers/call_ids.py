"""Renames tool calls for a provider that limits their ids, the same way each time."""

import re
from collections.abc import Iterable
from hashlib import blake2b


class CallIds:
    """One pass over a history. An id depends only on those before it, so it never changes."""

    def __init__(self, valid: re.Pattern[str], prefix: str, digits: int) -> None:
        self._valid, self._prefix, self._digits = valid, prefix, digits
        self._used: set[str] = set()
        self._open: dict[str, list[str]] = {}

    def keep(self, ids: Iterable[str]) -> None:
        """Take note of a reply whose calls keep their ids."""
        self._used.update(ids)
        self._open = {}

    def rename(self, ids: Iterable[str | None]) -> list[str]:
        """Give each of a reply's calls a valid id that no earlier call has."""
        self._open, renamed = {}, []
        for given in ids:
            new = given or ""
            while new in self._used or not self._valid.fullmatch(new):
                seed = ascii((new, len(self._used))).encode()
                new = self._prefix + blake2b(seed, digest_size=12).hexdigest()[: self._digits]
            self._used.add(new)
            self._open.setdefault(given or "", []).append(new)
            renamed.append(new)
        return renamed

    def of_result(self, given: str) -> str:
        """Find the id of the call that a result answers. Calls that shared one go in order."""
        waiting = self._open.get(given, [given])
        return waiting.pop(0) if len(waiting) > 1 else waiting[0]
