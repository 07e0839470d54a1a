"""The keys that records are grouped by: the built-in ones, and the user's labels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter

from xxhash import xxh3_64_hexdigest

from langcache.ledger.records import Call

BUILT_IN = (
    "thread",
    "node",
    "model",
    "provider",
    "kind",
    "agent",
    "mode",
    "source",
    "day",
    "month",
)
MAX_VALUE_CHARS = 256
"""Room for any id or e-mail address, but not for a document left in the metadata."""

Cell = tuple[str | None, ...]  # a value for each key


def check_labels(keys: Iterable[str] | None) -> tuple[str, ...]:
    """Check the metadata keys that a user names as labels, and list each once."""
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable | None):
        raise TypeError('labels must be a list of metadata keys, such as ["customer"].')
    keys = list(keys or ())
    for key in keys:
        if not isinstance(key, str) or not key:
            raise TypeError(f"A label must be the name of a metadata key, not {key!r}.")
        if key in BUILT_IN:
            raise ValueError(
                f"The label {key!r} has the name of a built-in key, which every record has "
                f"already. Use a metadata key other than {', '.join(BUILT_IN)}."
            )
    return tuple(dict.fromkeys(keys))


def labels_of(metadata: Mapping[str, object], keys: Iterable[str]) -> dict[str, str]:
    """Pick a run's labels out of its metadata."""
    return {key: as_value(value) for key in keys if (value := metadata.get(key)) is not None}


def as_value(value: object) -> str:
    """Text that a log can hold. Long values are cut, and a hash keeps them apart."""
    data = str(value).encode(errors="backslashreplace")
    if len(text := data.decode()) <= MAX_VALUE_CHARS:
        return text
    ending = f"...{xxh3_64_hexdigest(data)}"
    return text[: MAX_VALUE_CHARS - len(ending)] + ending


def value_reader(key: str) -> Callable[[Call], str | None]:
    """Make the function that reads a record's value for a built-in key or a label."""
    return attrgetter(key) if key in BUILT_IN else lambda call: call.labels.get(key)


def cell_reader(built_in: Sequence[str], labels: Sequence[str]) -> Callable[[Call], Cell]:
    """Make the function that reads a record's values for two or more keys, and for labels."""
    read: Callable[[Call], Cell] = attrgetter(*built_in)
    return (lambda call: read(call) + tuple(map(call.labels.get, labels))) if labels else read
