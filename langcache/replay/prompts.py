"""Makes up prompts, of hashes alone, that have the sizes and the overlaps of recorded requests."""

from bisect import bisect_right
from collections.abc import Iterator
from operator import attrgetter

from xxhash import xxh3_128_digest as digest

from langcache.planning.prompt import Block, Prompt, Section
from langcache.replay.traffic import Conversation

ROUNDING = 512
"""Traces round `shared` down to a block of up to so many tokens, which is no change of prompt."""


def prompts(conversation: Conversation, name: bytes) -> Iterator[Prompt]:
    """One for each request. A history is a user's block, and then a reply and another in turn.

    Each takes over the lists of the one before, so that a long conversation takes linear time.
    """
    blocks: list[Block] = []
    whole: list[Block] = []
    replies: list[int] = []
    route, nothing, before = conversation.route.encode(), Section(digest=b""), 0
    for turn, request in enumerate(conversation.requests, conversation.first_turn):
        system, head = nothing, request.head_tokens if request.head else 0
        if head:
            block = _block(0, digest(f"{request.head}".encode()), head)
            system = Section(digest=block.digest, blocks=[block], tokens=head)
        tokens, shared = max(1, request.tokens - head), request.shared - head
        if tokens < before or shared < max(before / 2, before - ROUNDING):
            kept = bisect_right(blocks, min(shared, tokens), key=attrgetter("tokens"))
            blocks = blocks[: kept - 1 if kept and not kept % 2 else kept]
            replies = replies[: len(blocks) // 2]
        if len(whole) != len(system.blocks) + len(blocks) or whole[-1:] != blocks[-1:]:
            whole = system.blocks + blocks
        whole[: len(system.blocks)] = system.blocks
        for size in [blocks[-1].tokens, tokens] if blocks else [0, 0, tokens] if turn else [tokens]:
            block = _block(len(blocks), digest(name + b"%d %d" % (turn, len(blocks))), size)
            replies += [block.item] * block.from_model
            blocks.append(block)
            whole.append(block)
        history = Section(digest=block.digest, blocks=blocks, replies=replies, tokens=tokens)
        yield Prompt.of(
            nothing, system, history, digest=digest, blocks=whole, scopes=(route, route)
        )
        before = tokens


def _block(index: int, name: bytes, tokens: int) -> Block:
    own = int.from_bytes(name[:8])
    return Block(index, 0, "text", bool(index % 2), own, name, tokens, "", None, True, False)
