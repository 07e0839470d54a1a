"""The one key that guards what a reply carries, and what is derived from it."""

from functools import lru_cache
from hashlib import blake2b

from langcache.records.sealing import Sealer

NO_SUFFIX = "7f3a"
"""Of the block's tag, where workers share no key."""


class ReplyKey:
    """What is derived from one key. Without one, nothing can be sealed."""

    def __init__(self, material: bytes | None) -> None:
        self.sealer = Sealer(material, b"langcache appended record 2") if material else None
        derived = blake2b(material or b"", person=b"langcache tags").digest()
        self.suffix = derived[:4].hex() if material else NO_SUFFIX
        """Of the tag around appended text, which a user must not be able to guess."""
        self.seed = int.from_bytes(derived[8:16])
        """For the hashes of lines, which are short enough to be guessed."""
        self._naming = derived[16:] if material else None

    def name(self, public: bytes, private: str) -> str:
        """Name data in a reply. No guess at `private` can be tested: with no key, it is unused."""
        data = public + private.encode() if self._naming else public
        return blake2b(data, key=self._naming or b"", digest_size=8).hexdigest()


@lru_cache(maxsize=256)
def reply_key(material: str | bytes | None) -> ReplyKey:
    """Derive from the secret, or else the route's credential, or else the store's own key."""
    return ReplyKey(material.encode() if isinstance(material, str) else material)
