"""Gets one summary from a model, and checks that the reply is one."""

from collections.abc import Sequence
from typing import NamedTuple

from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, HumanMessage
from msgspec.structs import replace

from langcache.compaction.errors import NoSummaryError, is_about_the_request
from langcache.compaction.history import split
from langcache.compaction.policy import flaw_in_summary
from langcache.compaction.sealing import text_in
from langcache.compaction.sizes import ends_in_open_call
from langcache.compaction.transcript import QuotedHistory
from langcache.engine.requests import profile_of
from langcache.engine.stages import ModelCall, Next
from langcache.errors import IncompleteStreamError
from langcache.ledger.records import Call
from langcache.planning.context import Quote
from langcache.planning.prompt import CHARS_PER_TOKEN
from langcache.providers.attachments import Attachment
from langcache.providers.base import without
from langcache.providers.output_limits import limit_of, with_limit
from langcache.providers.reply_formats import TextField, allows_text, ending, text_field
from langcache.warn_once import WarnOnce

REMINDER = "\n\nTools are switched off for this reply. Answer with a concise summary, in text."
IN_FIELD = (
    "\n\nThis reply has a fixed form, so {how}put the whole summary in the field {name!r}, "
    "whatever that field is usually for. Give any other field a brief placeholder."
)
ROOMY_OUTPUT = 8192
"""Tokens, for a second try at a summary that the model's own limit cut short."""
UNREAD = (
    "The writer of a summary could not read these attachments: %s. The summary names them, the "
    "thread still stores them, and the model no longer sees them."
)


class Summary(NamedTuple):
    """A summary's text, and whether its writer saw a system prompt or tools that it may repeat."""

    text: str
    saw_system: bool


class SummaryClient(NamedTuple):
    """Asks a model for summaries. Its calls start no run, so none of them streams to a user."""

    next: Next
    notices: WarnOnce
    call: ModelCall
    """One of the conversation's own."""
    instruction: str
    reason: str
    booked: list[Call]
    """It adds the ledger's records of the replies that it gets."""
    transcript_to: BaseChatModel | None = None
    """This model gets a transcript, in place of the conversation's request."""
    attaches: bool = True

    @property
    def model(self) -> BaseChatModel:
        return self.transcript_to or self.call.model

    @property
    def field(self) -> TextField | None:
        """Where the summary goes if the reply's form is fixed. Lifting it would miss the cache."""
        return None if self.transcript_to else text_field(self.call.arguments)

    @property
    def extends(self) -> bool:
        """Whether it asks by adding to the conversation's own request, which reads the cache."""
        return not self.transcript_to and (allows_text(self.call.arguments) or bool(self.field))

    def from_transcript(self) -> "SummaryClient":
        """Make a client that gives the same model a transcript instead."""
        return self._replace(transcript_to=self.model)

    def transcript(self, history: Sequence[BaseMessage]) -> QuotedHistory:
        """Quote a history, with the attachments that this client's model can read."""
        return QuotedHistory(history, self._reads)

    async def quote(self, history: Sequence[BaseMessage]) -> Quote | None:
        """Price a summary of this history."""
        transcript = None if self.extends else self.transcript(history)
        return await self.next.quote(self._request(history, transcript, again=False))

    async def write(self, history: Sequence[BaseMessage]) -> Summary:
        """Get a summary of this history, or raise.

        A reply that is no summary is followed by a reminder, which still reads the cache, and then
        by a transcript, which does not but offers no tool to call.
        """
        if self.extends and ends_in_open_call(history):
            return await self.from_transcript().write(history)
        tries = [(self, False), (self, True), *[(self.from_transcript(), False)] * self.extends]
        # A photograph is many tokens, and may leave little to say.
        room, replaced = 0, sum(map(_text_tokens, history))
        for client, again in tries:
            transcript = None if client.extends else client.transcript(history)
            call = client._request(history, transcript, again=again)
            if room:
                model, arguments = with_limit(call.model, call.arguments, room)
                call = replace(call, model=model, arguments=arguments)
            try:
                reply = await self._send(call)
            except Exception as error:
                if not (is_about_the_request(error) and (plainer := client._plainer(transcript))):
                    raise
                return await plainer.write(history)
            text = field.read(reply) if (field := client.field) else reply.text.strip()
            if (flaw := _flaw(reply, field) or flaw_in_summary(text, replaced)) is None:
                return self._accept(text, transcript)
            if ending(reply) == "output_limit" and (limit := _limit_met(call, reply)):
                room = max(limit, ROOMY_OUTPUT)
        raise NoSummaryError(f"the reply {flaw}")

    def _plainer(self, transcript: QuotedHistory | None) -> "SummaryClient | None":
        """A client without whatever this one's request may have been refused for."""
        if transcript is None:
            return self.from_transcript() if self.field else None
        return self._replace(attaches=False) if transcript.has_attachments else None

    def _reads(self, attachment: Attachment) -> bool:
        own = self.model is self.call.model
        return self.attaches and attachment.readable(profile_of(self.model), has_seen_it=own)

    def _accept(self, text: str, transcript: QuotedHistory | None) -> Summary:
        if transcript is None:
            return Summary(text, bool(split(self.call.messages)[0] or text_in(self.call.arguments)))
        if kinds := ", ".join(sorted({each.kind for each in transcript.unread})):
            self.notices.warn((UNREAD, kinds, self.call.context.origin.path), UNREAD, kinds)
        return Summary(text + transcript.note(), False)

    def _request(
        self, history: Sequence[BaseMessage], transcript: QuotedHistory | None, *, again: bool
    ) -> ModelCall:
        call, addition = self.call, REMINDER * again
        if field := self.field:
            how = f"call {field.tool!r} after all, and " if field.tool else ""
            addition = IN_FIELD.format(how=how, name=field.name)
        if transcript is None:
            question = HumanMessage(self.instruction + addition)
            messages = [*split(call.messages)[0], *history, question]
            arguments = without(dict(call.arguments), "stop", "stream")
        else:
            question = HumanMessage(transcript.content(self.instruction + addition))
            messages, arguments = [question], {}
        context = replace(
            call.context, kind="summary", last_use=True, structured=False, reason=self.reason
        )
        # An SDK may refuse a long request unstreamed, so a model that streams is asked to again.
        streams = call.streams and self.model is call.model
        return replace(
            call,
            model=self.model,
            messages=messages,
            arguments=arguments,
            context=context,
            streams=streams,
        )

    async def _send(self, call: ModelCall) -> BaseMessage:
        response = await self.next.send(call)
        result = await response.whole()
        self.booked.extend(response.calls)
        if response.calls and response.calls[-1].error:
            raise IncompleteStreamError("The summary's stream ended early.")
        generation = result.generations[0]
        reply = generation.message
        found = (result.llm_output or {}) | (generation.generation_info or {})
        return reply.model_copy(update={"response_metadata": found | reply.response_metadata})


def _text_tokens(message: BaseMessage) -> float:
    return (len(message.text) + len(str(vars(message).get("tool_calls") or ""))) / CHARS_PER_TOKEN


def _flaw(reply: BaseMessage, field: TextField | None) -> str | None:
    ended = ending(reply)
    if ended == "context_window":
        raise ContextOverflowError("The context window has no room for the summary.")
    called = {call["name"] for call in getattr(reply, "tool_calls", ())}
    if called - {field and field.tool} or getattr(reply, "invalid_tool_calls", None):
        return "was a tool call"
    return {"refusal": "was a refusal", "output_limit": "was cut short"}.get(ended)


def _limit_met(call: ModelCall, reply: BaseMessage) -> int | None:
    if not hasattr(call.model, "author_of"):
        return limit_of(call.model, call.arguments)
    model, own = call.model.author_of(reply)  # a fallback, whose routes have the limits
    return limit_of(model, {**own, **call.arguments})
