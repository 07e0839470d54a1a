"""Arranges one request for `append_only`, from what its call site and conversation have shown."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from langcache.appending.costs import stakes_of
from langcache.appending.forms import Forms, forms_of, texts_in
from langcache.appending.memory import (
    IN_FRONT,
    OPENINGS,
    SENT,
    TEMPLATES,
    Past,
    Remembered,
    Sent,
    Template,
)
from langcache.appending.policy import Reason, Request, TextChoice, choose_spans
from langcache.appending.spans import SystemText
from langcache.appending.tool_policy import ToolChoice, choose_tools, in_front
from langcache.appending.wording import tag_of
from langcache.appending.writer import Tail, Turns, Writer, with_tail
from langcache.planning.context import CallContext, Route, Settings
from langcache.planning.prompt import Prompt, Section
from langcache.planning.rules import HOUR
from langcache.planning.sites import site_key
from langcache.planning.tables import TEXTS, Key, Snapshot, Update
from langcache.providers.base import Dialect, Json
from langcache.records.keys import ReplyKey
from langcache.records.replies import (
    APPENDED,
    Metadata,
    Readings,
    appended_record,
    replies_of,
    sealed_in,
)

TURNS_BACK = 8
"""Other agents or workers may have taken the turns since this call site's last."""
# The forms that an endpoint may refuse, in the words of the warning.
TOOLS, AFTER_RESULTS, TEXT = "tools in a later turn", "text after tool results", "appended text"


class Appended(NamedTuple):
    """A request with what varies moved to its end."""

    body: Json
    """Without its tail. It is the application's own object if nothing moves."""
    tail: Tail
    kept_head: bool
    moved: str | None
    """For the ledger, such as "system prompt, +search"."""
    reason: Reason | None
    form: str | None
    record: dict[str, Any]
    updates: list[Update]
    """What to remember once it is answered."""
    forms: Forms
    offered: Sequence[Json]

    def finish(self, body: Json) -> Json:
        """Complete the request, once its markers are in place."""
        body = with_tail(self.forms, body, self.tail) if any(self.tail) else body
        return self.forms.finish(body, self.offered) if self.offered else body


class Choices(NamedTuple):
    """The decisions for one request."""

    text: SystemText
    spans: TextChoice
    tools: ToolChoice
    known: Remembered
    keeps_stamps: bool
    """A turn's clock readings can be expected to come back in its reply."""


class Appender:
    """The work of `append_only` on one request."""

    def __init__(
        self,
        dialect: Dialect,
        route: Route,
        body: Json,
        prompt: Prompt,
        context: CallContext,
        key: ReplyKey,
    ) -> None:
        self._route, self._body, self._prompt, self._context = route, body, prompt, context
        self._key, self._forms, items = key, forms_of(dialect), dialect.split(body)
        assert items
        self._items, self._turns = items, Turns(self._forms, prompt, items["messages"])
        origin, refused = context.origin, context.allowed.without
        self._agent = _hash(f"{origin.tenant}\0{origin.path}\0{origin.agent}".encode(), key)
        self._site = site_key(prompt, context) + route.key
        self._tools = self._names(prompt.tools)
        is_open = AFTER_RESULTS not in refused and self._forms.takes_more_after_results(body)
        self._turn = self._turns.open(after_results=is_open)

    def keys(self) -> list[Key]:
        """List the records that `choose` may read."""
        earlier: list[Key] = [(SENT, key) for _, key in self._earlier_keys()]
        return [(TEMPLATES, self._site), *(earlier or [(OPENINGS, self._opening_key())])]

    def choose(
        self, messages: Sequence[Any], snapshot: Snapshot, settings: Settings, now: float
    ) -> Choices:
        """Decide what moves. `messages` are LangChain's, for the records in their replies."""
        prompt, route = self._prompt, self._route
        known = self._remembered(replies_of(messages), snapshot)
        ttl = HOUR if settings.keep_alive else route.rules.lifetimes(settings.ttl)[0]
        loses_records = self._lost_record(known) if prompt.turn else known.template.loses_records
        request = Request(
            known,
            stakes_of(prompt, known.past, route, now, ttl) if known.past else None,
            is_first=not prompt.turn,
            is_bound=route.rules.binds_thinking and "thinking" in prompt.history.first,
            keeps_stamps=not loses_records,
            is_repeated=not prompt.turn and bool(snapshot.get(OPENINGS, self._opening_key())),
            turn_tokens=_latest_words(prompt.history),
        )
        text = SystemText(texts_in(self._items["system"]), self._key.seed)
        spans = choose_spans(text, request, partial(self._earlier_text, known, snapshot))
        if spans.moved and (reason := self._why_no_text(text)):
            unmoved = [(found, sent._replace(moved=False)) for found, sent in spans.spans]
            spans = spans._replace(spans=unmoved, reason=reason)
        tools = self._choose_tools(request, spans.reason)
        return Choices(text, spans, tools, known, not loses_records)

    def write(self, choices: Choices, now: float) -> Appended:
        """Build the request, and what is to be remembered of it."""
        _, spans, tools, known, _ = choices
        writer, turn = Writer(self._forms, self._items, self._turns), self._prompt.turn
        block_turn, readings = self._write_text(writer, choices) if spans.moved else (turn, None)
        later = {
            index: turn - age
            for index, age in enumerate(map(tools.ages.__getitem__, self._tools))
            if age != IN_FRONT
        }
        writer.offer(later, go_last=tools.go_last)
        moves = bool(spans.moved or later)
        sent = self.sent(choices, now, turn - block_turn)
        newly = [f"+{self._prompt.tools.blocks[at].name}" for at in later if later[at] == turn]
        return Appended(
            body=writer.body(self._body) if moves else self._body,
            tail=writer.tail,
            kept_head=known.past is not None and _same_head(known.past.sent, sent),
            moved=", ".join(["system prompt"] * bool(spans.moved) + newly) or None,
            reason=spans.reason or tools.reason,
            form=TOOLS if later else self._text_form() if moves else None,
            record=self._record(sent, readings, moves=moves),
            updates=self.updates(choices, sent),
            forms=self._forms,
            offered=writer.offered,
        )

    def sent(self, choices: Choices, now: float, block_age: int) -> Sent:
        """Describe the request for its conversation's next."""
        text, spans, tools, _, _ = choices
        described = tuple(sent for _, sent in spans.spans)
        system = text.hash(text.whole)
        ages, go_last = tools.ages, tools.go_last
        return Sent(self._agent, int(now), system, spans.fixed, described, block_age, ages, go_last)

    def updates(self, choices: Choices, sent: Sent) -> list[Update]:
        """List what the call site and the conversation are to remember."""
        text, spans, tools, known, keeps_stamps = choices
        past = known.past

        def teach(old: Template | None) -> Template:
            taught = tools.teach(spans.teach(old or Template()))
            if not self._prompt.turn:
                return taught
            has_gaps = taught.has_gaps or (past is not None and past.age > 1)
            return replace(taught, has_gaps=has_gaps, loses_records=not keeps_stamps)

        key = self._history_key(len(self._prompt.history.blocks))
        updates = [SENT.put(key, sent), self._keep(text, sent)]
        if not self._prompt.turn:
            updates.append(OPENINGS.put(self._opening_key(), True, self._route.rules.ttls[0]))
        if self._context.kind == "call":
            updates.append(TEMPLATES.change(self._site, teach))
        return updates

    def assume(
        self, system: Section | None, tools: Section | None, age: int, at: float, snapshot: Snapshot
    ) -> list[Update]:
        """Remember an earlier request that was sent as written, unless it is known already."""
        key = dict(self._earlier_keys()).get(age)
        if key is None or snapshot.get(SENT, key) is not None:
            return []
        text = SystemText([block.text for block in system.blocks] if system else [], self._key.seed)
        fixed, names = text.fixed_hash(()), self._names(tools) if tools else ()
        sent = Sent(
            self._agent, int(at), fixed, fixed, (), 0, dict.fromkeys(names, IN_FRONT), False
        )
        return [SENT.put(key, sent), self._keep(text, sent)]

    def _keep(self, text: SystemText, sent: Sent) -> Update:
        """Any prompt with the same fixed text will do to learn from, so one is kept of them all."""
        return TEXTS.put((self._agent, sent.fixed), text.whole, weight=sys.getsizeof(text.whole))

    def _names(self, tools: Section) -> list[int]:
        return [_hash(block.own.to_bytes(8), self._key) for block in tools.blocks]

    def _remembered(self, replies: list[Metadata], snapshot: Snapshot) -> Remembered:
        """Replies outrank the store, which may not have seen the latest turn."""
        template = snapshot.get(TEMPLATES, self._site) or Template()
        replies = replies if len(replies) == self._prompt.turn else []
        found, would_carry = [], self._context.simulated and any(replies[-1:])
        for age, key in self._earlier_keys():
            carried = self._unsealed(replies[-age]) if replies else None
            if sent := carried or snapshot.get(SENT, key):
                found.append(Past(sent, age, carried is not None or would_carry))
                if snapshot.get(TEXTS, (self._agent, sent.fixed)):
                    break
        past = found[0] if found else None
        return Remembered(template, past, [each.sent for each in found], replies)

    def _lost_record(self, known: Remembered) -> bool:
        """A reply with other metadata may only have come from another worker or agent."""
        if not any(known.replies[-1:]):
            return True
        is_own = known.past is not None and known.past.age == 1 and not self._context.simulated
        return is_own and APPENDED not in known.replies[-1]

    def _unsealed(self, metadata: Metadata) -> Sent | None:
        sealer, sealed = self._key.sealer, sealed_in(metadata)
        data = sealer.unseal(sealed, self._agent.to_bytes(8)) if sealer and sealed else None
        return msgspec.msgpack.decode(data, type=Sent) if data else None

    def _record(self, sent: Sent, readings: Readings | None, *, moves: bool) -> dict[str, Any]:
        sealer, packed = self._key.sealer, msgspec.msgpack.encode(sent)
        sealed = sealer.seal(packed, self._agent.to_bytes(8)) if sealer else ""
        bound = moves and self._route.rules.binds_thinking
        return appended_record(sealed, readings, moved=bound)

    def _earlier_keys(self) -> Iterator[tuple[int, bytes]]:
        for age, reply in enumerate(self._prompt.history.replies[: -TURNS_BACK - 1 : -1], 1):
            if reply:
                yield age, self._history_key(reply)

    def _opening_key(self) -> bytes:
        return self._prompt.digest(self._site + self._prompt.head)

    def _history_key(self, length: int) -> bytes:
        """Keyed, since a short history could be guessed from its hash."""
        thread = str(self._context.origin.thread).encode()
        end = self._prompt.history.blocks[length - 1].digest
        return self._prompt.digest(self._agent.to_bytes(8) + self._route.key + end + thread)

    def _earlier_text(self, known: Remembered, snapshot: Snapshot) -> SystemText | None:
        held = (snapshot.get(TEXTS, (self._agent, sent.fixed)) for sent in known.older)
        whole = next(filter(None, held), None)
        return SystemText([whole[1:-1]], self._key.seed) if whole else None

    def _why_no_text(self, text: SystemText) -> Reason | None:
        prompt, tag = self._prompt, tag_of(self._key.suffix, 0)
        is_plain = all(block.kind == "text" for block in prompt.system.blocks)
        if not (is_plain and self._forms.takes_text(self._body)) or self._turn is None:
            return Reason.NO_FORM
        if TEXT in self._context.allowed.without or not self._context.allowed.append:
            return Reason.REFUSED
        return Reason.IMITATED if any(tag in block.text for block in prompt.blocks) else None

    def _choose_tools(self, request: Request, text_reason: Reason | None) -> ToolChoice:
        past, turn = request.known.past, self._prompt.turn
        tools = dict(zip(self._tools, self._prompt.tools.sizes(), strict=True))
        if not self._context.allowed.append:
            return in_front(tools, past, Reason.REFUSED)
        if text_reason in (Reason.HAND_OFF, Reason.UNKNOWN) or not self._takes_tools():
            return in_front(tools, past, text_reason or Reason.NO_FORM)
        choice = choose_tools(tools, request, turn)
        later = [
            (tool, choice.ages[own])
            for tool, own in zip(self._items["tools"], self._tools, strict=True)
            if choice.ages[own] != IN_FRONT
        ]
        fits = all(
            self._forms.is_plain(t) and self._turns.end(turn - age) is not None for t, age in later
        )
        if not fits or (later and len(later) == len(tools)):
            return in_front(tools, past, Reason.NO_FORM)._replace(teach=choice.teach)
        return choice

    def _takes_tools(self) -> bool:
        history, refused = self._prompt.history, self._context.allowed.without
        if TOOLS in refused or self._turn != self._prompt.turn:
            return False
        # The application's own changes of tools would be at odds with ours.
        own = history.blocks[history.first["other"] :] if "other" in history.first else ()
        changes = any(b.kind == "other" and '"tool' in b.text and not b.from_model for b in own)
        return not changes and self._forms.takes_tools(self._body)

    def _write_text(self, writer: Writer, choices: Choices) -> tuple[int, Readings | None]:
        """Returns the block's turn, and any clock readings that the latest turn is to keep."""
        text, spans, _, known, keeps_stamps = choices
        turn, kept = self._turn or 0, self._prompt.turn - spans.block_age
        writer.move(text, spans.moved, self._key.suffix)
        stamps = bool(writer.readings) and keeps_stamps
        of = self._key.name(self._agent.to_bytes(8), writer.clock_words)
        is_stamped = stamps and writer.stamp(known.replies, turn, of)
        if spans.block_age and kept >= 0 and self._turns.slot(kept) is not None:
            turn = kept
        writer.place_block(turn, with_clocks=not stamps)
        return turn, Readings(writer.readings, of) if is_stamped else None

    def _text_form(self) -> str:
        return AFTER_RESULTS if self._turns.has_results(self._turn or 0) else TEXT


def _latest_words(history: Section) -> int:
    """Count the tokens of the user's latest words."""
    words = sum(1 for _ in takewhile(attrgetter("from_user"), reversed(history.blocks)))
    return history.tokens - history.tokens_before(len(history.blocks) - words)


def _same_head(one: Sent, other: Sent) -> bool:
    return one.system == other.system and one.tools.keys() == other.tools.keys()


def _hash(data: bytes, key: ReplyKey) -> int:
    return xxh3_64_intdigest(data, key.seed)
