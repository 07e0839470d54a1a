"""Makes up prompts, of hashes alone, that have the sizes and the overlaps of recorded requests."""

from bisect import bisect_right
from itertools import count
from operator import attrgetter

from xxhash import xxh3_128_digest as digest

from langcache.planning.prompt import Block, Prompt, Section
from langcache.replay.traffic import Conversation, Request

ROUNDING = 512
"""Traces round `shared` down to a block of up to so many tokens, which is no change of prompt."""
_NOTHING = Section(digest=b"")


class Prompts:
    """The prompts of one conversation. A history is a user's block, then a reply and another.

    Each takes over the lists of the one before, so that a long conversation takes linear time.
    """

    def __init__(self, conversation: Conversation, name: bytes) -> None:
        self._route, self._name = conversation.route.encode(), name
        self._turns = count(conversation.first_turn)
        self._blocks: list[Block] = []
        self._whole: list[Block] = []
        self._replies: list[int] = []

    def make(self, request: Request) -> Prompt:
        """Make the next prompt."""
        turn, system, head = next(self._turns), _NOTHING, request.head_tokens * bool(request.head)
        if head:
            block = _block(0, digest(f"{request.head}".encode()), head)
            system = Section(digest=block.digest, blocks=[block], tokens=head)
        tokens = max(1, request.tokens - head)
        self._keep_shared(tokens, request.shared - head)
        blocks, replies = self._blocks, self._replies
        if len(self._whole) != len(system.blocks) + len(blocks) or self._whole[-1:] != blocks[-1:]:
            self._whole = system.blocks + blocks
        self._whole[: len(system.blocks)] = system.blocks
        for size in [blocks[-1].tokens, tokens] if blocks else [0, 0, tokens] if turn else [tokens]:
            block = _block(len(blocks), digest(self._name + b"%d %d" % (turn, len(blocks))), size)
            replies += [block.item] * block.from_model
            blocks.append(block)
            self._whole.append(block)
        history = Section(digest=block.digest, blocks=blocks, replies=replies, tokens=tokens)
        scopes = self._route, self._route
        return Prompt.of(
            _NOTHING, system, history, digest=digest, blocks=self._whole, scopes=scopes
        )

    def _keep_shared(self, tokens: int, shared: int) -> None:
        before = self._blocks[-1].tokens if self._blocks else 0
        if tokens < before or shared < max(before / 2, before - ROUNDING):
            kept = bisect_right(self._blocks, min(shared, tokens), key=attrgetter("tokens"))
            self._blocks = self._blocks[: kept - 1 if kept and not kept % 2 else kept]
            self._replies = self._replies[: len(self._blocks) // 2]


def _block(index: int, name: bytes, tokens: int) -> Block:
    own = int.from_bytes(name[:8])
    return Block(index, 0, "text", bool(index % 2), own, name, tokens, "", None, True, False)
