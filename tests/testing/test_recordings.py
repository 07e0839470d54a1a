"""The fake provider against recordings of real ones.

The two differ where a real best-effort cache missed a prefix sent seconds earlier, and where a real
prompt was over the minimum and the fake counts it as under: because of hidden or encrypted
reasoning, a denser tokenizer, or a prompt that was shortened for storage.

The comparison is not held out. These rules were taken from the recordings: Gemini's and DeepSeek's
steps, the smallest cached content on Gemini 2.5 Flash, Nova's rewrite on a change of tool choice,
Converse taking text that is only white space, and OpenRouter taking a marker on a message. Several
of the rules on what is refused were taken from them too.
"""

import pytest

from tests.needs import shared
from tests.testing.recorded import compare

BEST_EFFORT_MISSED = {
    "gemini/mirascope__caching_multi_turn_conversation_google_gemini_2_5_flash#1",
    "gemini/mirascope__caching_multi_turn_conversation_google_gemini_2_5_flash#2",
    "gemini/mirascope__caching_system_message_google_gemini_2_5_flash#1",
    "gemini/mirascope__caching_tool_google_gemini_2_5_flash#1",
    "openai/mirascope__caching_system_message_openai_gpt_4o_responses#1",
    "openai/mirascope__caching_tool_openai_gpt_4o_completions#3",
    "openai/mirascope__caching_tool_openai_gpt_4o_responses#1",
    "openai/mirascope__caching_tool_openai_gpt_4o_responses#3",
    "openai/mirascope__caching_user_message_openai_gpt_4o_responses#1",
    "openai/openllmetry__openai_prompt_caching#3",
    "openai/openllmetry__openai_prompt_caching_async#3",
}
PRO_MODE = "openai/rig__gpt_5_6_reasoning_five_turn_streaming_metadata_roundtrip"
REASONING = "openai/ruby_llm__calling_openai_gpt_5_nano_can_handle_multiple_tool_calls"
COUNTED_BELOW_MINIMUM = {
    "anthropic/pydantic-ai__inline_system_prompt_cache_prefix_is_reused#1",
    "bedrock/openllmetry__prompt_cache#1",
    *(f"{PRO_MODE}#{number}" for number in (1, 2, 3)),
    *(f"{REASONING}_in_a_single_response#{number}" for number in (2, 3)),
}


def test_the_fake_agrees_with_recordings_but_for_the_explained_cases():
    outcomes = compare(shared("data/recordings"))
    differences = {o.name: (o.real, o.fake) for o in outcomes if o.verdict == "disagrees"}
    assert differences == {
        **dict.fromkeys(BEST_EFFORT_MISSED, ("miss", "hit")),
        **dict.fromkeys(COUNTED_BELOW_MINIMUM, ("hit", "miss")),
    }
    assert sum(outcome.verdict == "agrees" for outcome in outcomes) >= 190


# OpenRouter's Responses API is not simulated. OpenAI's answers in its place, and refuses the
# routing field `provider`.
OPENROUTER_RESPONSES = "openrouter/pydantic-ai__openrouter_responses_prompt_cache_e2e"


@pytest.mark.parametrize(
    ("folder", "least", "expected"),
    [
        ("exchanges", 73, []),
        ("recordings", 233, []),
        ("second/recordings", 74, [f"{OPENROUTER_RESPONSES}#{number}" for number in (0, 1)]),
    ],
)
def test_the_fake_accepts_and_refuses_what_the_services_did(folder, least, expected):
    judged = [outcome for outcome in compare(shared(f"data/{folder}")) if outcome.real]
    assert [o.name for o in judged if len(set(o.statuses)) > 1] == expected
    assert len(judged) >= least


def test_refused_reasoning_gets_the_services_own_words():
    refused = [outcome for outcome in compare(shared("data/exchanges")) if outcome.real_error]
    assert [o.fake_error for o in refused] == [o.real_error for o in refused] != []
