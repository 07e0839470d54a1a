"""The keys that seal summaries, and how a record names the one that sealed it."""

import os
from collections.abc import Sequence
from hashlib import blake2b

from langcache.records.keys import Secret, as_bytes
from langcache.records.sealing import Sealer

PURPOSE = b"langcache compaction, format 3"
MOST_KEYS = 4096
"""An application with an API key for each customer has a key for each."""


class SummaryKey:
    """One key. Its `id` is public, and says nothing of it."""

    def __init__(self, material: bytes) -> None:
        derived = blake2b(material, person=b"langcache summ").digest()
        self.id, self._key = derived[:4].hex(), derived[32:]

    def digest(self, private: bytes) -> bytes:
        """Hash data so that nobody without the key can test a guess at it."""
        return blake2b(private, key=self._key, digest_size=32).digest()

    def sealer(self, private: bytes) -> Sealer:
        """Make a cipher that needs both this key and the data."""
        return Sealer(self.digest(private), PURPOSE)


class SummaryKeys:
    """Every key that one `LangCache` has been given or has used, by its id."""

    def __init__(self, secrets: Sequence[bytes]) -> None:
        self.own = SummaryKey(os.urandom(32))
        """For when workers share no key. Its summaries serve this process alone."""
        self._given = {key.id: key for key in (self.own, *map(SummaryKey, secrets))}
        self._used: dict[str, SummaryKey] = {}

    def derive(self, material: Secret | None) -> SummaryKey:
        """Make the key for what `Engine.key_material` found, and remember it."""
        if not material:
            return self.own
        key = SummaryKey(as_bytes(material))
        if len(self._used) >= MOST_KEYS:
            self._used = {}
        return self._used.setdefault(key.id, key)

    def get(self, id: str | None) -> SummaryKey | None:
        """Find the key that a record names."""
        return self._given.get(id or "") or self._used.get(id or "")
