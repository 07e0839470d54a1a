"""Seals a record's summary for a reply or the store, and opens it for those that it may serve."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage
from msgspec.structs import replace

from langcache.compaction.record import CompactionRecord
from langcache.engine.engine import Engine
from langcache.engine.io import IO
from langcache.hooks.sdk_patches.common import account_of
from langcache.planning.hashing import digester, encode, encode_sorted
from langcache.providers.strip_markers import plain_content
from langcache.records.sealing import Sealer
from langcache.records.summary_keys import SummaryKey

FORMAT_2 = b"langcache compaction, format 2"
TAG_BYTES = 16
_INSTRUCTIONS = "system", "instructions", "system_instruction"
_SCHEMAS = "parameters", "input_schema", "inputSchema"
_TOOL_FIELDS = "name", "description", "function_declarations", *_SCHEMAS
NO_SHARED_KEY = (
    "A summary will serve this process alone, since its model has no API key to seal it with. "
    "Give every worker the same LangCache(secret=...), or the same store."
)
OTHER_KEY = (
    "A summary was sealed with a key that this worker lacks, so the thread may be summarized "
    "again. Give every worker the same secret, and after a change list both: secret=[new, old]."
)


async def key_for(engine: Engine, model: Any, io: IO) -> SummaryKey:
    """Find the key that seals a model's summaries. That of a fallback is its primary's."""
    account = (
        "" if engine.secrets or model is None else account_of(getattr(model, "_primary", model))
    )
    return engine.summary_keys.derive(await engine.key_material(account, io))


def text_in(arguments: Mapping[str, Any]) -> bytes:
    """Encode the tools and instructions among a call's arguments, in no provider's own form."""
    texts = sorted(map(_tool_text, arguments.get("tools") or ()))
    texts += map(encode, filter(None, map(arguments.get, _INSTRUCTIONS)))
    return b"".join(texts)


def _tool_text(tool: Any) -> bytes:
    if not isinstance(tool, Mapping):
        return encode(tool)
    fields = tool.get("function") or tool.get("toolSpec") or tool
    return encode_sorted([*filter(None, map(fields.get, _TOOL_FIELDS))])


class Seals:
    """Binds a summary to a key, to a tenant, and to all that its writer saw."""

    def __init__(
        self,
        engine: Engine,
        key: SummaryKey,
        tenant: str | None,
        system: Sequence[BaseMessage],
        arguments: Mapping[str, Any],
    ) -> None:
        """With no `tenant`, it opens the summaries of all, whatever their calls' arguments."""
        self._engine, self.key, self._tenant = engine, key, tenant
        self._system = encode([plain_content(message.content) for message in system])
        self._arguments = text_in(arguments)
        self.system_hash = key.digest(b"system" + self._system + self._arguments)[:8].hex()

    def seal(self, record: CompactionRecord) -> CompactionRecord:
        """Put a record in the form that may leave the process."""
        if record.summary is None:
            return record
        if self.key is self._engine.summary_keys.own:
            self._engine.notices.warn(NO_SHARED_KEY, NO_SHARED_KEY)
        data = self._tag(self.key, record) + record.summary.encode(errors="surrogatepass")
        sealed = self.key.sealer(self._seen(record, record.hash)).seal(data)
        return replace(
            record, format=3, hash="", summary=None, key=self.key.id, encrypted_summary=sealed
        )

    def open(self, record: CompactionRecord, hashed: str) -> CompactionRecord | None:
        """Open a stored record, if it was made for messages with this hash, and for this caller."""
        if record.format == 1:
            return record if hashed == record.hash else None
        unseal = self._unseal_format_2 if record.format == 2 else self._unseal
        if (text := unseal(record, self._seen(record, hashed))) is None:
            return None
        summary = text.decode(errors="surrogatepass")
        return replace(
            record, format=1, hash=hashed, summary=summary, key=None, encrypted_summary=None
        )

    def lacks_key(self, record: CompactionRecord) -> bool:
        """Whether a record names a key that this process does not have."""
        return record.format == 3 and self._engine.summary_keys.get(record.key) is None

    def _unseal(self, record: CompactionRecord, seen: bytes) -> bytes | None:
        if (key := self._engine.summary_keys.get(record.key)) is None:
            self._engine.notices.warn(OTHER_KEY, OTHER_KEY)
            return None
        data = key.sealer(seen).unseal(record.encrypted_summary or "")
        if data and (self._tenant is None or data.startswith(self._tag(key, record))):
            return data[TAG_BYTES:]
        return None

    def _unseal_format_2(self, record: CompactionRecord, seen: bytes) -> bytes | None:
        """Version 0.2 named no key, and had none without a secret."""
        sealers = (Sealer(digester(each)(seen), FORMAT_2) for each in (*self._engine.secrets, None))
        return next(filter(None, (s.unseal(record.encrypted_summary or "") for s in sealers)), None)

    def _seen(self, record: CompactionRecord, hashed: str) -> bytes:
        return hashed.encode() + self._system * record.saw_system

    def _tag(self, key: SummaryKey, record: CompactionRecord) -> bytes:
        """What a summary is bound to that `read_summary` is not told."""
        caller = ascii(self._tenant).encode() + self._arguments * record.saw_system
        return key.digest(b"tenant" + caller)[:TAG_BYTES]
