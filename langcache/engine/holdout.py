"""Puts each conversation in one of a trial's two groups, alike on every worker and with no state.

Nothing that decides whether a call takes part depends on its group, so the groups stay comparable.
"""

from collections.abc import Sequence
from typing import NamedTuple

from langchain_core.messages import BaseMessage
from msgspec.structs import replace

from langcache.engine.stages import ModelCall, Next, Response
from langcache.planning.context import CallContext, Origin, Quote, TrialGroup
from langcache.planning.hashing import digester, encode_sorted
from langcache.planning.prompt import Digest
from langcache.providers.base import unmarked
from langcache.providers.strip_markers import plain_content
from langcache.records.replies import REPLIES
from langcache.records.stamps import TRIAL

SHORTEST_OPENING = 16
"""Characters. Many conversations open with the same greeting."""
HELD_OUT = "|held out"
"""Ends the path of a held-out call, so that call sites learn only from the calls that they plan."""
_draw = digester(b"holdout")  # the same whatever the secret


class Holdout(NamedTuple):
    """The stage, ahead of all others, that gives a call its group and stamps its reply."""

    share: float
    digest: Digest

    async def send(self, call: ModelCall, next: Next) -> Response:
        """Pass the call on with its group, if it has one."""
        context = self.assigned(call.context, call.messages)
        response = await next.send(replace(call, context=context))
        if context.origin.trial:
            response.stamp({TRIAL: str(self.share)})
        return response

    async def quote(self, call: ModelCall, next: Next) -> Quote | None:
        return await next.quote(replace(call, context=self.assigned(call.context, call.messages)))

    def assigned(self, context: CallContext, messages: Sequence[BaseMessage]) -> CallContext:
        """Copy a call's context with its group, unless it is outside the trial."""
        origin = context.origin
        if context.mode != "optimize" or self._began_outside(messages):
            return context
        if (name := _name_of(origin, messages)) is None:
            return context
        held_out = int.from_bytes(_draw(name)[:8]) < self.share * 2**64
        trial = TrialGroup(self.digest(name)[:8].hex(), held_out, self.share)
        path = origin.path + HELD_OUT * held_out
        return replace(context, origin=origin._replace(trial=trial, held_out=held_out, path=path))

    def _began_outside(self, messages: Sequence[BaseMessage]) -> bool:
        """Go by the earliest reply that can tell: an example cannot, nor one stored as text.

        A later one may be a sub-agent's, whose own history began during the trial.
        """
        replies = (each.response_metadata for each in messages if each.type in REPLIES)
        earliest = next((each for each in replies if "model_provider" in each), None)
        return earliest is not None and earliest.get(TRIAL) != str(self.share)


def check_holdout(share: float) -> float:
    """Check the argument `holdout`."""
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share < 1:
        raise ValueError(
            f"holdout must be a share of conversations, 0 or more and under 1, such as 0.1, "
            f"not {share!r}."
        )
    return float(share)


def _name_of(origin: Origin, messages: Sequence[BaseMessage]) -> bytes | None:
    """What all of a conversation's calls have in common: its thread, or else its opening."""
    if origin.thread:
        return ascii(("thread", origin.tenant, origin.thread)).encode()
    first = next((each for each in messages if each.type != "system"), None)
    blocks = plain_content(first.content) if first else []
    opening = "".join(
        encode_sorted(unmarked(block)).decode() if isinstance(block, dict) else str(block)
        for block in blocks
    )
    if len(opening) < SHORTEST_OPENING:
        return None
    return ascii(("opening", origin.tenant, opening)).encode()
