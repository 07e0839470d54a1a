"""Values to bytes, and bytes to digests."""

from collections.abc import Sequence
from hashlib import blake2b

import msgspec
from xxhash import xxh3_64_intdigest

from langcache.planning.prompt import Digest


def _plain(value: object) -> object:
    if isinstance(value, str):
        return str.__str__(value)[:]
    return value.model_dump() if hasattr(value, "model_dump") else repr(value)


encode = msgspec.json.Encoder(enc_hook=_plain).encode
_sorted = msgspec.json.Encoder(enc_hook=_plain, order="sorted").encode
_pack = msgspec.msgpack.Encoder(enc_hook=_plain).encode


def encode_sorted(value: object) -> bytes:
    """Encode a value as JSON, with its keys in order."""
    try:
        return _sorted(value)
    except TypeError:  # only strings sort as keys, and JSON makes strings of the others
        return _sorted(msgspec.json.decode(encode(value)))


def fingerprints(items: Sequence[object]) -> list[int]:
    """Hash each item's exact value, for use within this process."""
    try:
        return list(map(xxh3_64_intdigest, map(_pack, items)))
    except OverflowError:  # MessagePack is twice as quick, but its integers end at 64 bits
        return list(map(xxh3_64_intdigest, map(encode, items)))


def digester(secret: bytes | None) -> Digest:
    """Make the hash function for all that may leave the process, keyed if there is a secret."""
    fresh = blake2b(key=blake2b(secret).digest() if secret else b"", digest_size=16).copy

    def digest(data: bytes) -> bytes:
        state = fresh()
        state.update(data)
        return state.digest()

    return digest
