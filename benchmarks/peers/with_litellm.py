"""LiteLLM, given messages in OpenAI's chat format."""

import asyncio
import logging
import time

import litellm
from litellm.constants import DEFAULT_COOLDOWN_TIME_SECONDS
from litellm.litellm_core_utils.logging_worker import GLOBAL_LOGGING_WORKER
from litellm.router_python_host import PythonHost

from benchmarks.traffic import CHARS_PER_TOKEN

DAY_S = 86_400

litellm.disable_hf_tokenizer_download = True
litellm.suppress_debug_info = True
for logger in "LiteLLM", "LiteLLM Router":
    logging.getLogger(logger).setLevel(logging.CRITICAL)


class Client:
    def __init__(self, model, urls, setting, sleep) -> None:
        self.model, self.setting = model, setting
        litellm.enable_anthropic_prompt_caching = setting.get("automatic", False)
        litellm.logging_callback_manager._reset_all_callbacks()  # an earlier router's pins
        PythonHost.sleep = staticmethod(sleep)
        self.routes = [
            {"model": f"anthropic/{model}", "api_base": url, "api_key": "dummy"} for url in urls
        ]
        self.router = self._router() if "router" in setting else None
        self.last_call, self.cooling = time.time(), {}

    def _router(self) -> litellm.Router:
        """A group for each route, or one ordered group, within which a pin can hold."""
        options = self.setting["router"] | {"cooldown_time": DAY_S}  # see _routed
        if "optional_pre_call_checks" in options:
            deployments = [
                {"model_name": "primary", "litellm_params": route | {"order": order}}
                for order, route in enumerate(self.routes, 1)
            ]
            return litellm.Router(deployments, **options)
        deployments = [
            {"model_name": name, "litellm_params": route}
            for name, route in zip(("primary", "backup"), self.routes, strict=True)
        ]
        return litellm.Router(deployments, fallbacks=[{"primary": ["backup"]}], **options)

    async def _routed(self, request) -> None:
        """Native code times cooldowns on the real clock, so they end here on the simulated one."""
        seconds = self.setting["router"].get("cooldown_time", DEFAULT_COOLDOWN_TIME_SECONDS)
        store, now = self.router.health().cooldowns.cooldown_store, time.time()
        lapsed = [name for name, since in self.cooling.items() if since + seconds <= now]
        for name in lapsed:
            store.evict_local(name)
            del self.cooling[name]
        if lapsed or self.last_call + seconds <= now:
            store.flush_local_counters()
        self.last_call = now
        await self.router.acompletion("primary", **request)
        # Pins are stored in the background, which the simulated minute to the next turn outruns.
        await asyncio.sleep(0.002)
        await GLOBAL_LOGGING_WORKER.flush()
        for name, _ in store.active_sync(self.router.get_model_ids()):
            self.cooling.setdefault(name, time.time())

    async def send(self, messages, tools) -> None:
        request = {"messages": messages, "max_tokens": 4096}
        if tools:
            request["tools"] = [{"type": "function", "function": tool} for tool in tools]
        if points := self.setting.get("points"):
            request["cache_control_injection_points"] = [
                {"location": "message", **point} for point in points
            ]
        if self.router:
            await self._routed(request)
        else:
            await litellm.acompletion(**self.routes[0], **request)

    async def converse(self, messages, tools, trigger) -> None:
        """It keeps no history, so this does: shortened at the trigger, and then carried on."""
        view, recall = [], []
        for message in messages:
            if message["role"] == "assistant":
                if _size(view) >= trigger:
                    view, recall = self._shortened(view)
                await self.send(view, [*tools, *recall])
            view.append(message)

    def _shortened(self, view):
        name, keep = self.setting["compaction"]
        own_count = litellm.token_counter(self.model, messages=view)
        target = round((_size(view[:1]) + keep) * own_count / _size(view))
        if name == "trim_messages":
            return litellm.utils.trim_messages(view, self.model, max_tokens=target), []
        result = litellm.compress(
            view, self.model, compression_trigger=own_count - 1, compression_target=target
        )
        return result["messages"], [tool["function"] for tool in result["tools"]]


def _size(messages) -> int:
    """In the fake provider's tokens, which are not those of LiteLLM's tokenizer."""
    return sum(len(message["content"] or "") for message in messages) // CHARS_PER_TOKEN
