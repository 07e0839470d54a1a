"""What `Compaction(early="auto")` would leave of one recorded conversation's prompts."""

from bisect import bisect

from msgspec.structs import replace

from langcache.compaction import policy
from langcache.compaction.policy import CutEstimate
from langcache.planning.lifetime.lapse import Lapse
from langcache.replay.traffic import Conversation, Request

SUMMARY_TOKENS = 2000
"""What a simulated summary comes to. It is generous, so that no forecast flatters compaction."""
BAND = policy.band_for(None, 10**9, "auto", None)
"""It has no trigger, since the recorded prompts did fit their windows."""


class Cuts:
    """The sizes of a conversation's prompts, as its cuts so far have left them."""

    def __init__(self, conversation: Conversation) -> None:
        self._rates, self._turns = conversation.rates, conversation.first_turn
        self._start(conversation.requests[0])
        self.is_new = False
        """No request has been answered since the latest cut."""
        self._in_pause: CutEstimate | None = None

    def view(self, recorded: Request) -> Request:
        """Give the next request as it would be sent."""
        head, replaced = recorded.head_tokens, recorded.head_tokens + self._removed
        if self._removed and (recorded.tokens <= replaced or head <= recorded.shared < replaced):
            self._start(recorded)  # the application has edited what the summary stands for
        shared = 0 if self.is_new else recorded.shared - self._removed
        shared = max(shared, min(recorded.shared, head))
        return replace(recorded, tokens=recorded.tokens - self._removed, shared=shared)

    def answered(self, request: Request) -> None:
        """Note that a request, as `view` gave it, has been answered and its pause is over."""
        self._sizes[bisect(self._sizes, request.tokens) :] = [request.tokens]
        self._turns, self.is_new = self._turns + 1, False
        if cut := self._in_pause:
            self._apply(cut)

    def estimate(self, request: Request) -> CutEstimate | None:
        """Find the latest cut between two turns that keeps enough. `None` for a small prompt."""
        turns = bisect(self._sizes, request.tokens - BAND.keep)
        if request.tokens < BAND.early or not turns:
            return None
        head = request.head_tokens
        after = request.tokens - (self._sizes[turns - 1] - head) + SUMMARY_TOKENS
        return CutEstimate(request.tokens, after, head, SUMMARY_TOKENS, self._sizes)

    def due(self, request: Request, ttl: int, cached: int) -> CutEstimate | None:
        """Find the cut to make before a request of which so many tokens are cached, if any."""
        if (cut := self.estimate(request)) is None:
            return None
        cold = policy.is_mostly_cold(cut.tokens, cached, cut.head)
        reason = policy.reason_to_compact_early(BAND, cut, self._rates, ttl, cold=cold, tiers=())
        return cut if reason else None

    def offer(self, request: Request, ttl: int) -> tuple[CutEstimate | None, Lapse | None]:
        """Find the cut that could be made in the pause after a request, and price it."""
        cut = self.estimate(request)
        return cut, cut and policy.lapse(BAND, cut, self._rates, ttl)

    def make(self, cut: CutEstimate, cached: int) -> float:
        """Make a cut. Returns the price of its summary, and of the calls that read text again."""
        self._apply(cut)
        return self._summary_cost(cut, cached) + self._rereading_cost(cut)

    def make_in_pause(self, cut: CutEstimate, cached: int, *, is_used: bool) -> float:
        """Write a summary for the next request, which may come too late for it, or never."""
        self._in_pause = cut if is_used else None
        return self._summary_cost(cut, cached) + self._rereading_cost(cut) * is_used

    def _start(self, request: Request) -> None:
        """Begin with no cut. The turns that lie in this request are taken to be of one size."""
        head, turns = request.head_tokens, self._turns
        self._sizes = [
            head + (request.tokens - head) * n // (turns + 1) for n in range(1, turns + 1)
        ]
        self._removed = 0

    def _apply(self, cut: CutEstimate) -> None:
        self._removed += cut.saving - cut.reread
        self._sizes = [size - cut.saving for size in self._sizes if size - cut.saving > cut.head]
        self.is_new, self._in_pause = True, None

    def _summary_cost(self, cut: CutEstimate, cached: int) -> float:
        shown = max(cached, cut.head + cut.saving + cut.summary)
        return policy.summary_cost(self._rates, shown, cached, cut.summary)

    def _rereading_cost(self, cut: CutEstimate) -> float:
        return cut.rereading_reads * self._rates.read
