"""The callback handler. Every way in only attaches it to a run."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from langcache.engine.engine import Engine
from langcache.engine.requests import Intent
from langcache.hooks import seam
from langcache.hooks.tickets import Ticket, ticket_of
from langcache.ledger.ledger import Ledger
from langcache.ledger.records import Call
from langcache.planning.usage import Usage

if TYPE_CHECKING:
    from langcache.compaction.turn import Turn

AMBIENT: ContextVar[BaseCallbackHandler | None] = ContextVar("langcache_handler", default=None)
"""Joins every run that starts in this context, whatever callbacks that run is given."""
register_configure_hook(AMBIENT, inheritable=True)


class Handler(BaseCallbackHandler):
    """Caches and prices each chat model call of the runs that it is attached to."""

    run_inline = True  # or its context variable would not reach an async model call
    ignore_agent = ignore_chain = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.precedence = 0
        self.plain = self
        """The same without compaction."""
        self.recalls = False
        """Each conversation's latest request is kept, for a summarizer to extend."""
        self.install: Callable[[], None] = seam.install
        self._classes: set[str] = set()

    @property
    def ignore_chat_model(self) -> bool:
        return self.engine.settings.mode == "off"

    def __deepcopy__(self, memo: object) -> "Handler":
        return self

    def __reduce__(self) -> str:
        raise TypeError(
            "langcache's handler belongs to one process and cannot be pickled. Make a LangCache "
            "in each process, and wrap there."
        )

    def __copy__(self) -> "Handler":
        return self

    def recall_requests(self, install: Callable[[], None]) -> None:
        self.recalls, self.install, self._classes = True, install, set()

    def ambient(self) -> BaseCallbackHandler:
        """What to set `AMBIENT` to. A plain wrapper inside a compacting one changes nothing."""
        outer = AMBIENT.get()
        return outer if isinstance(outer, Handler) and outer.plain is self else self

    def wants(self, ticket: Ticket) -> bool:
        return True

    def turn(
        self,
        ticket: Ticket,
        model: BaseChatModel,
        messages: Sequence[BaseMessage],
        arguments: Mapping[str, Any],
    ) -> "Turn | None":
        """The call's compaction, if this handler carries one."""
        return None

    def on_chat_model_start(
        self,
        serialized: dict[str, Any],
        messages: list[list[BaseMessage]],
        *,
        run_id: UUID,
        metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        name = str(serialized.get("id"))
        if name not in self._classes:
            self.install()
            self._classes.add(name)
        ticket = Ticket(self, messages[0], metadata or {}, run_id)
        ticket.model_class = serialized.get("id", ["?"])[-1]
        if self.wants(ticket):
            ticket.arm()

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        if (ticket := ticket_of(run_id, self)) and not ticket.close():
            self.book_unreached(ticket, getattr(response.generations[0][0], "message", None))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if ticket := ticket_of(run_id, self):
            ticket.close()

    def book_unreached(self, ticket: Ticket, message: BaseMessage | None) -> None:
        """Price what LangChain reports of a call whose request never passed through our hands."""
        engine, metadata = self.engine, ticket.metadata
        counts = getattr(message, "usage_metadata", None)
        if engine.settings.mode == "off" or (counts and counts.get("total_cost") == 0):
            return  # no cost means that LangChain's own response cache answered
        engine.notices.warn(
            ticket.model_class,
            "langcache cannot reach the requests of %s: it is not a supported class, or a private "
            "method has moved. Its calls go out unchanged, and are priced where they report usage.",
            ticket.model_class,
        )
        call = Call(
            at=ticket.at,
            kind=ticket.intent.kind,
            provider=metadata.get("ls_provider") or "unknown",
            model=metadata.get("ls_model_name") or ticket.model_class,
            thread=ticket.origin.thread,
            node=ticket.origin.node,
            duration_s=engine.clock.now() - ticket.at,
        )
        book_reported(engine.ledger, call, counts, ticket.intent)


def book_reported(
    ledger: Ledger, call: Call, counts: Mapping[str, Any] | None, intent: Intent
) -> None:
    """Book a call by LangChain's own `usage_metadata`, if it has any."""
    if counts:
        ledger.price(call, _reported_usage(counts))
    ledger.add(call)
    intent.calls.append(call)


def _reported_usage(counts: Mapping[str, Any]) -> Usage:
    details = counts.get("input_token_details") or {}
    reads = [count or 0 for name, count in details.items() if name.endswith("cache_read")]
    writes = [
        count or 0
        for name, count in details.items()
        if name.endswith("cache_creation") or name.startswith("ephemeral_")
    ]
    return Usage(
        input=counts["input_tokens"],
        output=counts["output_tokens"],
        read=sum(reads) if reads else None,
        written=sum(writes) if writes else None,
        written_by_ttl={3600: details.get("ephemeral_1h_input_tokens") or 0},
    )
