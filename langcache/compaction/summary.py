"""Gets a summary from a model, by yielding each request for the caller to send."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, HumanMessage, get_buffer_string

from langcache.engine.requests import Intent, Quote
from langcache.fallback.errors import AllRoutesFailedError
from langcache.fallback.limits import limit_of, with_limit
from langcache.providers.failures import Trouble, classify

T = TypeVar("T")

REMINDER = "\n\nTools are switched off for this reply. Answer with a concise summary, in text."
ROOMY_OUTPUT = 8192
"""Tokens, for a second try at a summary that the model's own limit cut short."""
STOP_FIELDS = ("stop_reason", "finish_reason", "stopReason", "status")
CUT_SHORT = {"max_tokens", "length", "incomplete"}
WITHHELD = {"refusal", "content_filter", "content_filtered", "guardrail_intervened", "safety"}
NO_ROOM = "model_context_window_exceeded"
SHAPING = (
    *("response_format", "output_format", "text_format"),
    *("response_json_schema", "response_schema", "response_mime_type"),
)


class CompactionError(ContextOverflowError):
    """A prompt does not fit the model's context window, and compaction could not make it fit."""


class NoSummaryError(Exception):
    """The model answered, but not with a whole summary. The message holds none of its words."""


class Ask(NamedTuple):
    model: BaseChatModel
    messages: list[BaseMessage]
    arguments: Mapping[str, Any]
    intent: Intent


Steps = Generator[Ask, BaseMessage | None, T]
"""It is sent each reply, or `None` for a quote, and has each request's error thrown in."""


def overflowed(error: BaseException) -> bool:
    """Whether a shorter prompt might be answered."""
    if isinstance(error, AllRoutesFailedError):
        return error.window is not None
    return classify(error).trouble == Trouble.OVERFLOW


def quote(ask: Ask) -> Steps[Quote | None]:
    intent = Intent(kind=ask.intent.kind, only_quote=True)
    yield ask._replace(intent=intent)
    return intent.quote


class Writer(NamedTuple):
    """A model, and how to ask it for a summary."""

    model: BaseChatModel
    instruction: str
    reason: str
    system: Sequence[BaseMessage] = ()
    arguments: Mapping[str, Any] | None = None
    """Those of the conversation's own calls, or `None` for a model that has not seen it."""

    @property
    def extends(self) -> bool:
        """It asks by adding to the conversation's own request, and not with a transcript."""
        return self.arguments is not None and allows_text(self.arguments)

    def request(self, history: Sequence[BaseMessage], reminder: str = "") -> Ask:
        intent = Intent(kind="summary", last_use=True, reason=self.reason)
        if self.arguments is None or not self.extends:
            transcript = get_buffer_string(history, format="xml")
            text = f"<conversation>\n{transcript}\n</conversation>\n\n{self.instruction}{reminder}"
            return Ask(self.model, [HumanMessage(text)], {}, intent)
        messages = [*self.system, *history, HumanMessage(self.instruction + reminder)]
        return Ask(self.model, messages, self.arguments, intent)

    def write(self, history: Sequence[BaseMessage]) -> Steps[str]:
        """A reminder still reads the cache. A transcript does not, but offers no tool to call."""
        tries = [(self, ""), (self, REMINDER)]
        if self.extends:
            tries.append((self._replace(arguments=None), ""))
        room = 0
        for writer, reminder in tries:
            ask = writer.request(history, reminder)
            if room:
                model, arguments = with_limit(ask.model, ask.arguments, room)
                ask = ask._replace(model=model, arguments=arguments)
            reply = yield ask
            assert reply is not None
            if (flaw := _flaw(reply)) is None:
                return reply.text.strip()
            if not CUT_SHORT.isdisjoint(_stops(reply)) and (limit := _limit_met(ask, reply)):
                room = max(limit, ROOMY_OUTPUT)
        raise NoSummaryError(f"the reply {flaw}")


def allows_text(arguments: Mapping[str, Any]) -> bool:
    """False where the arguments force a tool call or a format. No summary can then extend them."""
    choice = arguments.get("tool_choice")
    if (choice.get("type") if isinstance(choice, dict) else choice) not in (None, "auto", "none"):
        return False
    nested = (arguments.get(name) for name in ("output_config", "text"))
    formats = [each.get("format") for each in nested if isinstance(each, dict)]
    return not any([*formats, *map(arguments.get, SHAPING)])


def _stops(reply: BaseMessage) -> set[str]:
    return {str(reply.response_metadata.get(name)).lower() for name in STOP_FIELDS}


def _flaw(reply: BaseMessage) -> str | None:
    stops = _stops(reply)
    if NO_ROOM in stops:
        raise ContextOverflowError("The context window has no room for the summary.")
    if getattr(reply, "tool_calls", None) or getattr(reply, "invalid_tool_calls", None):
        return "was a tool call"
    if stops & WITHHELD or reply.additional_kwargs.get("refusal"):
        return "was a refusal"
    if stops & CUT_SHORT:
        return "was cut short"
    return None if reply.text.strip() else "was empty"


def _limit_met(ask: Ask, reply: BaseMessage) -> int | None:
    if not hasattr(ask.model, "author_of"):
        return limit_of(ask.model, ask.arguments)
    model, own = ask.model.author_of(reply)  # a fallback, whose routes have the limits
    return limit_of(model, {**own, **ask.arguments})
