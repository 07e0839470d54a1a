"""Replays recorded exchanges with real providers through the fake provider.

`python -m tests.testing.recorded` prints the comparison.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass

from langcache.testing import Assumptions, FakeProvider, Reply
from langcache.testing.rules.thinking import BINDING_BETA
from langcache.testing.wire.system_messages import FIELD_BETAS, INLINE_TOOLS_BETA, TOOL_CHANGES_BETA
from tests.needs import SHARED

HOSTS = {
    "anthropic": "https://api.anthropic.com",
    "azure": "https://fake.openai.azure.com",
    "bedrock": "https://bedrock-runtime.us-east-1.amazonaws.com",
    "deepseek": "https://api.deepseek.com",
    "gemini": "https://generativelanguage.googleapis.com",
    "openai": "https://api.openai.com",
    "openrouter": "https://openrouter.ai",
    "vertex": "https://aiplatform.googleapis.com",
}
BETAS = [TOOL_CHANGES_BETA, INLINE_TOOLS_BETA, *FIELD_BETAS.values()]
READ = re.compile(
    r'"(?:cache_read_input_tokens|cached_tokens|cacheReadInputTokens|cachedContentTokenCount)"'
    r": ?(\d+)"
)
SIGNATURE = re.compile(r'"signature": ?"([^"]+)"')


@dataclass
class Outcome:
    """`verdict` is "agrees", "disagrees", or the reason why the exchange cannot be judged."""

    name: str
    verdict: str
    real: str = ""
    fake: str = ""
    real_error: str = ""
    fake_error: str = ""

    @property
    def statuses(self):
        return tuple(side if side.isdigit() else "200" for side in (self.real, self.fake))


def real_result(exchange):
    if exchange["status"] != 200:
        return str(exchange["status"])
    answer = exchange.get("sse") or json.dumps(exchange.get("response") or exchange.get("events"))
    return "hit" if any(int(count) for count in READ.findall(answer)) else "miss"


def why_not_judged(provider, exchange, url):
    if exchange.get("request_truncated") or "<MASSIVE_TEXT>" in str(exchange.get("request")):
        return "the request was shortened for storage"
    if exchange["status"] == 429:
        return "a rate limit"
    other_maker = "grok" in str((exchange.get("request") or {}).get("model"))
    if other_maker or (provider in ("bedrock", "deepseek") and url.endswith("/responses")):
        return "a model or API that is not simulated"
    return None


def headers(url, raw):
    """Recorders drop the headers, so send the betas that the request could have needed."""
    betas = BETAS + [BINDING_BETA] * ("block_binding" in raw)
    return {"anthropic-beta": ",".join(betas)} if "api.anthropic.com" in url else {}


def replay(path):
    """Real signatures are taken on trust. A transcript's placeholders become the fake's own."""
    provider, recording = path.parent.name, json.loads(path.read_text())
    exchanges, signs = recording["exchanges"], "SIGNATURE_1" in str(recording)
    fake = FakeProvider(assume=Assumptions(any_signature_is_valid=not signs))
    start, names = fake.clock.now(), {}
    for number, exchange in enumerate(exchanges):
        name = f"{provider}/{path.stem}#{number}"
        url = exchange["url"] if "://" in exchange["url"] else HOSTS[provider] + exchange["url"]
        if reason := why_not_judged(provider, exchange, url):
            yield Outcome(name, reason)
            continue
        fake.clock.set(max(fake.clock.now() + 1, start + exchange.get("t", 0)))
        raw = json.dumps(exchange.get("request") or {})
        for real_id, fake_id in names.items():
            url, raw = url.replace(real_id, fake_id), raw.replace(real_id, fake_id)
        if signs and exchange["status"] == 200:
            fake.script(Reply("Yes.", thinking=""))
        delivery = fake.handle(exchange.get("method", "POST"), url, headers(url, raw), raw.encode())
        if signs and (issued := SIGNATURE.search(b"".join(delivery.chunks).decode())):
            names[SIGNATURE.search(json.dumps(exchange["response"]))[1]] = issued[1]
        sent, real = fake.requests[-1], real_result(exchange)
        creates = sent.method == "POST" and url.endswith("/cachedContents")
        if creates and sent.status == exchange["status"] == 200:
            created = (exchange["response"], json.loads(delivery.chunks[0]))
            real_id, fake_id = (each["name"].rpartition("/")[2] for each in created)
            names[real_id] = fake_id
        ours = "hit" if sent.read_tokens else "miss" if sent.status == 200 else str(sent.status)
        verdict = "agrees" if ours == real else "disagrees"
        if (number, real, ours) == (0, "hit", "miss"):
            verdict = "the first request read what an earlier run had left"
        error = exchange["response"].get("error", {}).get("message") if real.isdigit() else ""
        yield Outcome(name, verdict, real, ours, error, sent.error or "")


def compare(folder):
    paths = (path for provider in HOSTS for path in sorted(folder.glob(f"{provider}/*.json")))
    return [outcome for path in paths for outcome in replay(path)]


if __name__ == "__main__":
    outcomes = compare(SHARED / "data/recordings")
    for key, count in sorted(Counter((o.verdict, o.real) for o in outcomes).items()):
        print(count, *key)
    for outcome in outcomes:
        if outcome.verdict == "disagrees":
            print(f"{outcome.name}: real {outcome.real}, fake {outcome.fake} {outcome.fake_error}")
