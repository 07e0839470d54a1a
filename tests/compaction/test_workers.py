"""Several workers, and replies that are stored as plain text."""

import random
from contextlib import ExitStack

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from langcache import Compaction, LangCache
from langcache.testing import FakeProvider
from tests.compaction.helpers import GIST, THREAD, chat, imported, respond, summaries, turns

COMPACT = Compaction(15_000, 3_000)


def serve(workers, compact=COMPACT, store=None, config=THREAD, window=None):
    fake, pick = FakeProvider(), random.Random(1)
    fake.respond = respond
    model = fake.chat_model("anthropic:claude-sonnet-5")
    if window:
        model.profile = {**model.profile, "max_input_tokens": window}
    with ExitStack() as stack:
        caches = [
            stack.enter_context(LangCache(clock=fake.clock, store=store)) for _ in range(workers)
        ]

        def send(history):
            cache = pick.choice(caches)
            reply = cache.wrap(model, compact=compact).invoke(history, config)
            if store and (flusher := cache._engine.store._flusher):
                flusher.result()
            return AIMessage(reply.text)

        chat(send, 40, between=lambda: fake.clock.advance(20))
    return fake


@pytest.mark.parametrize("config", [THREAD, {}])
@pytest.mark.parametrize("strategy", ["summarize", "trim"])
def test_workers_with_a_store_send_what_one_would(tmp_path, config, strategy):
    compact, path = Compaction(15_000, 3_000, strategy), tmp_path / "state.db"
    alone, several = serve(1, compact), serve(4, compact, f"sqlite:///{path}", config)

    assert len(summaries(several)) == len(summaries(alone)) == 4 * (strategy == "summarize")
    assert several.cost_usd == pytest.approx(alone.cost_usd, rel=0.03)
    assert not any(GIST[:14].encode() in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("config", [THREAD, {}])
@pytest.mark.parametrize("workers", [2, 4])
def test_without_a_store_compaction_is_put_off(workers, config, caplog):
    fake = serve(workers, config=config)

    assert not summaries(fake) and fake.cost_usd <= 1.02 * serve(workers, None).cost_usd
    assert "Give the workers a shared store" in caplog.text


def test_but_not_past_what_the_window_needs():
    fake = serve(4, window=40_000)

    assert summaries(fake) and max(request.input_tokens for request in turns(fake)) < 31_000


def test_a_new_worker_for_each_call_does_not_compact_early(fake):
    model, history = fake.chat_model("anthropic:claude-sonnet-5"), imported(70)

    for _ in range(3):
        wrapped = LangCache(clock=fake.clock).wrap(model, compact=Compaction(early="auto"))
        history += [AIMessage(wrapped.invoke(history).text), HumanMessage("And?")]

    assert not summaries(fake)
