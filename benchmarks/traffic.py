"""Seeded text, tools and tables for the benchmarks."""

import random

CHARS_PER_TOKEN = 4
WORDS = """account after agent amount answer apply before booking change clause contract customer
date deliver detail document each field flight following include invoice issue item notice number
order party payment period policy price record refund report request result review section service
shall status supplier table term ticket total under value when within written""".split()  # noqa: SIM905


def prose(rng: random.Random, tokens: int) -> str:
    """Lines of made-up text, of so many tokens."""
    lines, size = [], 0
    while size < tokens * CHARS_PER_TOKEN:
        lines.append(" ".join(rng.choices(WORDS, k=rng.randint(6, 16))).capitalize() + ".")
        size += len(lines[-1]) + 1
    return "\n".join(lines)[: tokens * CHARS_PER_TOKEN - 1].rstrip() + "."


def question(rng: random.Random, tokens: int = 20) -> str:
    return prose(rng, tokens).replace("\n", " ")[:-1] + "?"


def tool_schemas(rng: random.Random, count: int, tokens: int) -> list[dict]:
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
    return [
        {"name": f"tool_{n}", "description": prose(rng, tokens), "parameters": parameters}
        for n in range(count)
    ]


def print_table(header: list[str], rows: list[list[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print()
