"""What can be copied or pickled without langcache still can be with it."""

import copy
import pickle
import subprocess
import sys

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import FakeListChatModel
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda

from langcache import Compaction

COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}
each_copy = pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)


@pytest.fixture
def model():
    return FakeListChatModel(responses=["Hello"])


@each_copy
@pytest.mark.parametrize("way", ["install", "wrap", "handler"])
def test_a_call_with_a_copied_config_is_booked_once(fake, cache, way, copied):
    claude = fake.chat_model("anthropic:claude-sonnet-5-5")
    step = RunnableLambda(lambda text, config: claude.invoke(text, copied(config)))
    if way == "install":
        cache.install()
    step = cache.wrap(step) if way == "wrap" else step
    step.invoke("Hi", {"callbacks": [cache.handler] if way == "handler" else []})
    assert len(cache.report().calls) == 1


@each_copy
@pytest.mark.parametrize("compact", [None, Compaction(trigger=9000, keep=1000)])
def test_a_copy_of_a_wrapped_model_or_chain_stays_attached(cache, model, copied, compact):
    copied(cache.wrap(model, compact=compact)).invoke("Hi")
    copied(cache.wrap(ChatPromptTemplate(["Hi"]) | model, compact=compact)).invoke({})
    assert len(cache.report().calls) == 2


def test_cloudpickle_takes_a_wrapped_function_and_middleware(cache, model):
    dumps = pytest.importorskip("cloudpickle").dumps
    pickle.loads(dumps(cache.wrap(lambda text: model.invoke(text))))("Hi")
    middleware = pickle.loads(dumps(cache.middleware()))
    create_agent(model, middleware=[middleware]).invoke({"messages": "Hi"})
    assert len(cache.report().calls) == 2


def test_a_wrapped_model_answers_in_another_process_with_one_warning(cache, model):
    code = "import pickle, sys; [print(m.invoke('Hi').text) for m in pickle.load(sys.stdin.buffer)]"
    models = [cache.wrap(model), cache.wrap(model, compact=Compaction(trigger=9000, keep=1000))]
    done = subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(models), capture_output=True, check=True
    )
    assert done.stdout.split() == [b"Hello"] * 2 and done.stderr.count(b"unpickled") == 1


def test_an_installed_cache_asks_nothing_of_whoever_unpickles_a_config(cache):
    cache.install()
    assert b"langcache" not in RunnableLambda(lambda _, config: pickle.dumps(config)).invoke(0)
