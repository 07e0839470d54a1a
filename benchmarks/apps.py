"""Simulated input bills of recorded applications: stock caching's, divided by langcache's.

python -m benchmarks.apps FOLDER... [--app react] [--model claude] [--workers 1] [--append-only]
"""

import argparse
import asyncio
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean

from langchain_core.messages import AIMessage, ToolMessage
from xxhash import xxh3_64

import langcache.testing
from benchmarks import recordings
from benchmarks.deployment import Deployment, Request, log_only_faults
from benchmarks.limit import least_share
from benchmarks.traffic import print_table
from langcache import LangCache
from langcache.testing import FakeProvider, Reply

CLAUDE, GPT = "anthropic:claude-sonnet-5-5", "openai:gpt-6.2-sol"


@dataclass
class Totals:
    """What one replay came to. `units` is the input bill in tokens of plain input."""

    usd: float
    units: float
    tokens: int
    failed: int  # calls whose refusal reached the application
    refusals: int  # requests, which include those that were then sent again
    tool_steps: int
    with_thinking: int  # tool steps at which the model read its latest reply's thinking


@dataclass
class Result:
    """A replay's totals, with the provider and the workers for a closer look."""

    totals: Totals
    fake: FakeProvider
    caches: list[LangCache]
    requests: list[Request]


def run(app, spec, contender, workers=1, *, thinking=False, **options) -> Result:
    """Replay the recording at the path `app`. Options go to `Deployment`, and on to `LangCache`."""
    records = recordings.load(Path(app))
    deployment = Deployment(_recorded_model(records, spec), contender, workers, **options)
    replay = _Replay(deployment, thinking)
    try:
        asyncio.run(replay.play(records))
    finally:
        deployment.close()
    fake = deployment.fake
    totals = Totals(
        usd=fake.input_cost_usd,
        units=fake.input_units,
        tokens=sum(exchange.input_tokens for exchange in fake.requests),
        failed=replay.failed,
        refusals=len(fake.refusals),
        tool_steps=len(replay.kept_thinking),
        with_thinking=sum(replay.kept_thinking),
    )
    return Result(totals, fake, deployment.caches, replay.requests)


def _recorded_model(records: list[dict], spec: str) -> str:
    """An application that forces a tool was recorded on an older Claude, which allows that."""
    return f"anthropic:{records[0]['body']['model']}" if spec == CLAUDE else spec


class _Replay:
    """Makes each call at its recorded time, with the model's own replies in its history."""

    def __init__(self, deployment: Deployment, thinking: bool) -> None:
        self.deployment, self.thinking = deployment, thinking
        self.requests: list[Request] = []
        self.kept_thinking: list[bool] = []
        self.failed = 0
        self._replies: dict[tuple[str, bytes], tuple[Reply, asyncio.Task]] = {}

    async def play(self, records: list[dict]) -> None:
        clock, tasks = self.deployment.fake.clock, []
        start = clock.now()
        for number, record in enumerate(records):
            if (wait := start + record["t"] - clock.now()) > 0:
                await clock.asleep(wait)
            thought = f"This is the reasoning behind reply {number}." if self.thinking else None
            reply = Reply(**record["reply"], thinking=thought, skips_thinking=not self.thinking)
            request, sources = self._request(record, reply)
            tasks.append(asyncio.create_task(self._call(request, sources, record.get("bare"))))
            key = recordings.reply_key(**record["reply"])
            self._replies[recordings.conversation(record), key] = reply, tasks[-1]
        await asyncio.gather(*tasks)

    def _request(self, record: dict, reply: Reply) -> tuple[Request, dict]:
        """The request, and for each reply in its history the call that gives it."""
        body, claude = record["body"], self.deployment.claude
        tools = body.get("tools", [])
        names = ("stream", "tool_choice", "cache_control") if claude else ("stream",)
        settings = {name: body[name] for name in names if name in body}
        if not claude and (choice := body.get("tool_choice")):
            settings["tool_choice"] = choice.get("name", choice["type"])
        request = Request(
            list(recordings.messages(body, keep_markers=claude)),
            reply,
            tools if claude else recordings.unmarked(tools),
            record["thread"],
            record["node"],
            record["structured"],
            settings,
        )
        self.requests.append(request)
        conversation = recordings.conversation(record)
        keys = {
            index: (conversation, recordings.reply_key(message.content, message.tool_calls))
            for index, message in enumerate(request.messages)
            if isinstance(message, AIMessage)
        }
        return request, {i: self._replies[key] for i, key in keys.items() if key in self._replies}

    async def _call(self, request: Request, sources: dict, bare: bool) -> AIMessage | None:
        for index, (_, task) in sources.items():
            if (answer := await task) and not bare:
                request.messages[index] = answer
        try:
            answer = await self.deployment.call(request)
        except Exception as error:
            if "bound to a different conversation" not in str(error):
                raise
            # The replay goes on with the recorded reply, which has no thinking.
            answer, self.failed = None, self.failed + 1
        latest = max(sources, default=len(request.messages))
        if any(isinstance(message, ToolMessage) for message in request.messages[latest:]):
            read = request.accepted[-1].thinking if answer else ()
            self.kept_thinking.append(sources[latest][0].thinking in read)
        return answer


def baseline(app: Path, spec: str, thinking: bool, saved: Path | None) -> tuple[Totals, float]:
    """Stock's totals and the limit's share. A saved pair lasts until its inputs or code change."""
    code = [*Path(langcache.testing.__file__).parent.rglob("*.py")]
    code += [Path(__file__).with_stem(n) for n in ("apps", "deployment", "limit", "recordings")]
    version = xxh3_64(b"".join(path.read_bytes() for path in [app, *sorted(code)])).hexdigest()
    known = json.loads(saved.read_text()) if saved and saved.exists() else {}
    key = f"{app.name} {spec} {thinking}"
    if known.get(key, {}).get("version") != version:
        records = recordings.load(app)
        known[key] = {
            "version": version,
            "stock": asdict(run(app, spec, "stock", thinking=thinking).totals),
            "limit": least_share(records, _recorded_model(records, spec)),
        }
        if saved:
            saved.write_text(json.dumps(known, indent=1))
    return Totals(**known[key]["stock"]), known[key]["limit"]


def print_bills(apps: list[Path], spec: str, entries: list[tuple[str, int]], options) -> None:
    rows, ratios = [], []
    for app in apps:
        stock, share = baseline(app, spec, options.thinking, options.stock_cache)
        ours = [
            run(app, spec, *entry, thinking=options.thinking, seed=options.seed).totals
            for entry in entries
        ]
        if options.thinking:  # bills do not compare when one side's calls are refused
            cells = [_reasoning(totals) for totals in (stock, *ours)]
        else:
            ratios.append(
                [*(stock.usd / o.usd for o in ours), stock.units / (share * stock.tokens)]
            )
            cells = [f"{stock.usd:.2f}", *(f"{ratio:.3f}" for ratio in ratios[-1])]
        rows.append([recordings.name(app), *cells])
    names = [f"{who}, {count} worker{'s' * (count > 1)}" for who, count in entries]
    if options.thinking:
        print("Calls that failed (requests refused); tool steps that kept their latest thinking\n")
        print_table([spec, "Stock", *names], rows)
    else:
        means = [f"{geometric_mean(column):.3f}" for column in zip(*ratios, strict=True)]
        header = [spec, "Stock, $", *(f"Stock ÷ {name}" for name in [*names, "best markers"])]
        print_table(header, [*rows, ["Geometric mean", "", *means]])


def _reasoning(totals: Totals) -> str:
    share = f"{totals.with_thinking / totals.tool_steps:.0%}" if totals.tool_steps else "none"
    return f"{totals.failed} ({totals.refusals}); {share}"


def parser(description: str) -> argparse.ArgumentParser:
    """The options that choose applications, models and numbers of workers."""
    made = argparse.ArgumentParser(description=description)
    add = made.add_argument
    add("folders", nargs="+", type=Path, help=f"with recordings, as *{recordings.SUFFIX}")
    add("--app", nargs="+", default=[""], help="parts of the applications' names")
    add("--model", nargs="+", default=["claude", "gpt"], help="claude, gpt or provider:model")
    add("--workers", nargs="+", type=int, default=[1, 4])
    return made


def parse(arguments: argparse.ArgumentParser) -> tuple[argparse.Namespace, list[Path], list[str]]:
    """The options, and the recordings and models that they choose."""
    options = arguments.parse_args()
    found = [
        path for each in options.folders for path in sorted(each.glob(f"*{recordings.SUFFIX}"))
    ]
    apps = [path for path in found if any(part in path.name for part in options.app)]
    if not apps:
        arguments.error("No recording matches.")
    log_only_faults()
    return options, apps, [{"claude": CLAUDE, "gpt": GPT}.get(m, m) for m in options.model]


def main() -> None:
    arguments = parser(__doc__)
    add = arguments.add_argument
    add("--append-only", action="store_true", help="add LangCache(append_only=True)")
    add("--file", action="store_true", help="add workers that share a SQLite file")
    add("--no-default", action="store_true", help="leave out langcache with its default settings")
    add("--thinking", action="store_true", help="put signed thinking in every reply")
    add("--stock-cache", type=Path, metavar="FILE", help="keep stock's bills here between runs")
    add("--seed", type=int, default=0, help="of the choice of worker")
    options, apps, specs = parse(arguments)
    contenders = ["langcache"] * (not options.no_default) + ["append_only"] * options.append_only
    contenders += ["file"] * options.file
    entries = [(who, count) for who in contenders for count in options.workers]
    for spec in specs:
        print_bills(apps, spec, entries, options)


if __name__ == "__main__":
    main()
