"""One request's plan, from reading its body to remembering what the provider did with it."""

from typing import TYPE_CHECKING

from langcache.engine import inquest
from langcache.engine.decision import Decision
from langcache.engine.fanout import WORTH_WAITING, Writing
from langcache.engine.requests import Intent, Quote
from langcache.engine.survey import Reading, Survey, remember
from langcache.engine.writer import write
from langcache.ledger.records import Call
from langcache.planning import diagnosis, reuse
from langcache.planning.misses import Cause
from langcache.planning.prompt import WHOLE, Place
from langcache.planning.usage import Usage
from langcache.providers.base import Controls, Reply, Written
from langcache.state.records import Conversation, Prefix

if TYPE_CHECKING:
    from langcache.engine.engine import Engine

ESTIMATE_SLACK = 1.05


def quote(engine: "Engine", survey: Survey) -> Quote:
    dialect, route = survey.route.dialect, survey.route
    priced = engine.prices.rates(dialect.price_list, dialect.model, survey.tokens, survey.now)
    entry = survey.seen[survey.warm] if survey.warm else None
    return Quote(
        dialect.provider,
        dialect.model,
        survey.tokens,
        survey.warm_tokens,
        entry.expires if entry else None,
        entry.ttl if entry else route.rules.lifetimes(engine.settings.ttl)[0],
        priced or route.rules.usual_rates,
        priced is not None,
    )


class Plan:
    def __init__(self, engine: "Engine", reading: Reading, intent: Intent) -> None:
        self._engine, self._intent = engine, intent
        with engine.store.lock:
            self.survey = survey = Survey(engine, reading, intent, engine.clock.now())
            self.quote = intent.quote = quote(engine, survey)
            rates = survey.route.planning_rates(self.quote.rates)
            self.decision = decision = Decision(engine, survey, intent, rates)
            self.marks = decision.marks
            self.read_tokens = survey.warm_tokens
            self.awaits: tuple[Place, Writing] | None = None
            self._writes: list[bytes] = []
            self._writing: Writing | None = None
            survey.commit_form()
            engine.memory.sites.put(survey.site_key, survey.site, survey.site.lifetime)
            if engine.optimizes and engine.settings.fan_out_wait:
                self._join_writers()
        if engine.keep_alive and survey.previous:
            engine.keep_alive.stop(decision.id)
        for section in survey.prompt.tools, survey.prompt.system, survey.prompt.history:
            engine.reader.keep(section)

    def write(self, refused: frozenset[str]) -> Written:
        survey, decision, previous = self.survey, self.decision, self.survey.previous
        marks = self.marks if survey.route.dialect.takes_marks(refused) else {}
        if "ttl" in refused:
            marks = self.marks = dict.fromkeys(marks, survey.route.rules.ttls[0])
        reading = survey.reading
        controls = Controls(
            ttls=list(marks.values()),
            writes_to_end=survey.end in marks,
            wanted_ttl=self._engine.settings.ttl,
            cache_key=decision.lane and f"{decision.lane[0].hex()}-{decision.lane[1]}",
            tenant_key=reading.root.hex() if reading.origin.tenant else None,
            conversation=decision.id.hex(),
            ask_why=previous is not None and previous.ask_why,
            previous_id=previous.response_id if previous else None,
            refused=refused,
        )
        return write(survey, marks, controls)

    def describe(self, call: Call) -> None:
        """Fill in what is known before sending."""
        survey, decision, quote = self.survey, self.decision, self.quote
        call.site, call.conversation = survey.site_key[:8].hex(), decision.id.hex()
        call.turn, call.shared_tokens = survey.prompt.turn, decision.shared_tokens
        call.repinned = survey.compacted and decision.is_turn
        end = max(self.marks, default=None)
        call.ttl_s = end and self.marks[end]
        if not self._engine.optimizes:
            return
        call.reason = call.reason or decision.lifetime.reason
        if quote.priced:
            written = max(0, survey.tokens_at(end) - self.read_tokens) if end else 0
            written *= survey.tokens >= survey.route.rules.min_tokens
            call.expected_input_cost_usd = quote.rates.prompt_cost(
                survey.tokens, self.read_tokens, written, call.ttl_s
            )

    def writes(self, key: bytes | None) -> bool:
        return key in self._writes

    def release(self, written: bool, counted: bool) -> None:
        """Let the calls go that wait for this one. Unless `counted`, its usage is yet to come."""
        if self._writing:
            writing, self._writing = self._writing, None
            with self._engine.store.lock:
                if written and not counted:
                    self._note_entries(self.survey.now, self.survey.scale, None)
                self._engine.writers.end(self._writes, writing, written)

    def abandon(self) -> None:
        """The provider did not take it, so a retry is no sign that its prefix recurs."""
        table = self._engine.memory.prefixes
        for key in self.decision.noted:
            if (prefix := table.get(key)) and not prefix.expires:
                table.drop(key)

    def conclude(
        self, call: Call, reply: Reply, usage: Usage | None
    ) -> tuple[bytes, Prefix] | None:
        """Take in the answer. Returns the longest entry that the request left."""
        engine, survey = self._engine, self.survey
        counted = usage if usage and usage.input > 0 and not usage.several_passes else None
        tokens = counted.input if counted else max(1, survey.tokens)
        scale = tokens / survey.prompt.tokens
        if tokens >= survey.route.rules.min_tokens:
            survey.route.scale = scale
        if usage:
            self._diagnose(call, usage, reply.miss_reason)
        with engine.store.lock:
            entry = self._note_entries(call.at, scale, counted)
            if self.decision.is_turn and not call.error:
                self.conversation = self._remember(call, reply, tokens, entry)
            elif self._intent.kind == "summary" and survey.previous:
                survey.site.overflows = 0  # the last write before a compaction is read after all
        held = entry and entry[1]
        self._intent.after = self.quote._replace(
            tokens=tokens,
            warm_tokens=held.tokens if held else 0,
            warm_until=held.expires if held else None,
            ttl=held.ttl if held else self.quote.ttl,
        )
        return entry

    def _join_writers(self) -> None:
        survey, writers = self.survey, self._engine.writers
        for place in reversed(self.marks):
            if survey.tokens_at(place) - self.read_tokens < WORTH_WAITING:
                break
            survey.look_up(place)
            if writing := writers.of(survey.keys[place]):
                self.awaits = place, writing
                break
            self._writes.append(survey.keys[place])
        if self._writes:
            self._writing = writers.begin(self._writes)

    def _note_entries(
        self, sent_at: float, scale: float, usage: Usage | None
    ) -> tuple[bytes, Prefix] | None:
        survey, table, rules = self.survey, self._engine.memory.prefixes, self.survey.route.rules
        read, written = usage.billable() if usage else (self.read_tokens, 0)
        covered = (
            read + written if usage and usage.written is not None and rules.max_marks else None
        )
        hit = survey.seen[survey.warm] if survey.warm and read else None
        places = dict(self.marks)
        if survey.warm and hit:
            places[survey.warm] = hit.ttl
        longest = None
        for place in sorted(places):
            tokens, ttl = round(survey.prompt.tokens_at(place) * scale), places[place]
            if tokens < rules.min_tokens or (
                covered is not None and tokens > covered * ESTIMATE_SLACK
            ):
                continue
            # Whether a read refreshes the entries inside it is not documented.
            if hit and survey.warm and place < survey.warm and rules.max_marks:
                continue
            if hit and rules.lookback > 1:  # nor whether a write outlives the entry under it
                ttl = min(ttl, hit.ttl)
            if covered and place == max(places):
                tokens = covered
            survey.look_up(place)
            longest = survey.keys[place], Prefix(survey.now, tokens, sent_at + ttl, ttl)
            table.put(*longest, longest[1].lifetime)
            self._entry_place = place
        return longest

    def _diagnose(self, call: Call, usage: Usage, provider_reason: str | None) -> None:
        engine, survey, rules = self._engine, self.survey, self.survey.route.rules
        if not self.decision.is_turn and not survey.previous:
            return
        if (found := inquest.inquire(survey, engine.texts, usage, list(self.marks))) is None:
            return
        change, lost = found
        lost_usd = self.quote.rates.miss_cost(lost, call.ttl_s) if self.quote.priced else None
        if usage.written == 0 and lost_usd:  # it was billed as plain input, not written again
            lost_usd = lost * (self.quote.rates.input - self.quote.rates.read)
        call.miss = miss = diagnosis.explain(change, lost, lost_usd, provider_reason)
        our_bet = engine.optimizes and miss.cause == Cause.UNMARKED
        announced = miss.cause == Cause.MODEL_CHANGED and call.switched_from
        if diagnosis.worth_a_warning(miss, usage.input, rules) and not (our_bet or announced):
            minimum = f" Its minimum is {rules.min_tokens:,} tokens." * (lost == 0)
            engine.notices.warn(
                (miss.cause, survey.site_key if lost else (call.model, call.node)),
                "Prompt cache miss on %s%s: %s%s",
                call.model,
                f" in node {call.node!r}" if call.node else "",
                miss,
                minimum,
            )

    def _remember(
        self, call: Call, reply: Reply, tokens: int, entry: tuple[bytes, Prefix] | None
    ) -> Conversation:
        engine, survey, decision = self._engine, self.survey, self.decision
        previous, prompt = survey.previous, survey.prompt
        site = engine.memory.sites.get(survey.site_key) or survey.site
        assert decision.rhythm
        length, entry_block = len(prompt.history.blocks), -1
        if entry and self._entry_place[1] == WHOLE:
            entry_block = self._entry_place[0] - prompt.history_start
        unexplained = call.miss is not None and call.miss.cause == Cause.PROVIDER_MISS
        conversation = Conversation(
            id=decision.id,
            site=survey.site_key,
            route=survey.route.key,
            turn=prompt.turn,
            examples=min(decision.examples, prompt.turn),
            fresh=previous is None,
            digests=survey.digests,
            settings=survey.reading.settings,
            length=length,
            landmarks=survey.reading.lineage.landmarks(),
            estimate=prompt.tokens,
            input_tokens=tokens,
            form=survey.form(),
            outcomes=decision.outcomes,
            rhythm=site.pauses.pause(decision.rhythm, engine.clock.now(), tool=reply.tool),
            entry=entry,
            entry_block=entry_block if entry_block >= 0 else length,
            compacted=survey.compacted or (previous is not None and previous.compacted),
            rewritten=previous is not None and survey.kept_blocks < previous.length - 1,
            lane=decision.lane,
            ask_why=unexplained or (previous is not None and previous.ask_why),
            response_id=reply.id,
        )
        remember(engine, survey, conversation)
        site.calls += 1
        site.latest = survey.digests
        if survey.outcome is not None:
            site.outcomes = reuse.learn(site.outcomes, survey.outcome, reuse.SITE_RATE)
        if previous and previous.estimate > site.ceiling and not self._intent.compacted:
            if survey.compacted:
                site.overflows += 1
            else:
                site.ceiling, site.overflows = previous.estimate, 0
        engine.memory.sites.put(survey.site_key, site, site.lifetime)
        if previous and not previous.fresh and previous.digests.messages != survey.digests.messages:
            engine.texts.drop(previous.digests.messages)
        return conversation
