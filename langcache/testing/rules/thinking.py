"""Claude's signed thinking: https://platform.claude.com/docs/en/build-with-claude/preserved-thinking

A signature holds four hashes: of the thinking, of who issued it, of the prompt before it without
any thinking, and of the signature before it. So checking one needs no memory of having issued it.
"""

from xxhash import xxh3_64

from langcache.testing.exchange import ApiError, Json
from langcache.testing.prompt import Block, Prompt, fingerprint
from langcache.testing.rules.claude import claude

THINKING = ("thinking", "redacted_thinking")


def sign(prompt: Prompt, thinking: str) -> str:
    prefix, previous = xxh3_64(), ""
    for block in prompt.blocks:
        if block.kind in THINKING:
            previous = block.label
        else:
            prefix.update(block.head() + block.text.encode())
    hashes = (_short(thinking), _issuer(prompt), prefix.hexdigest(), _short(previous))
    return "_".join(("claude", *hashes))


def verify(prompt: Prompt, *, drop_unbound: bool = False) -> list[Json]:
    """Refuse forged or misplaced thinking. Remove what this model may not read, and list it."""
    if not any(block.kind in THINKING for block in prompt.blocks):
        return []
    binds, own = claude(prompt.model).binds_thinking, _issuer(prompt)
    kept, dropped = [], []
    prefix, previous, broken = xxh3_64(), "", False
    for block in prompt.blocks:
        reason = None
        if block.kind not in THINKING:
            prefix.update(block.head() + block.text.encode())
        elif (hashes := _read(block))[0] != own:
            same_account = hashes[0][:8] == own[:8]
            reason = "model_binding_mismatch" if same_account else "organization_binding_mismatch"
        elif binds:
            follows = not previous or hashes[2] == _short(previous)
            broken = broken or hashes[1] != prefix.hexdigest() or not follows
            if broken and not drop_unbound:
                raise _invalid(block, " The block is bound to a different conversation.")
            reason, previous = "prefix_binding_mismatch" if broken else None, block.label
        if reason:
            dropped.append({"type": "thinking_dropped", "path": block.path, "reason": reason})
        else:
            kept.append(block)
    prompt.blocks = kept
    return dropped


def turn_start(blocks: list[Block]) -> int:
    """The index of the last block that the user wrote, as opposed to a tool."""
    for index in range(len(blocks) - 1, -1, -1):
        if blocks[index].role == "user" and blocks[index].kind != "tool_result":
            return index
    return 0


def strip_old(prompt: Prompt) -> None:
    """Older models do not read the thinking of finished turns."""
    if not claude(prompt.model).keeps_old_thinking:
        start = turn_start(prompt.blocks)
        earlier = [block for block in prompt.blocks[:start] if block.kind not in THINKING]
        prompt.blocks = earlier + prompt.blocks[start:]


def _read(block: Block) -> list[str]:
    parts = block.label.split("_")
    if len(parts) != 5 or parts[:2] != ["claude", _short(block.text)]:
        raise _invalid(block, "")
    return parts[2:]


def _invalid(block: Block, detail: str) -> ApiError:
    field = "signature" if block.kind == "thinking" else "data"
    return ApiError(f"{block.path}: Invalid `{field}` in `{block.kind}` block.{detail}")


def _issuer(prompt: Prompt) -> str:
    return _short(prompt.scope) + _short(prompt.model)


def _short(text: str) -> str:
    return fingerprint(text)[:8]
