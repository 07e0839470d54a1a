"""LiteLLM: recorded requests through its Messages API, and chats through its router."""

import asyncio
import logging
import time
from collections import defaultdict

import litellm
from litellm.constants import DEFAULT_COOLDOWN_TIME_SECONDS
from litellm.litellm_core_utils.logging_worker import GLOBAL_LOGGING_WORKER
from litellm.router_python_host import PythonHost

DAY_S = 86_400

litellm.disable_hf_tokenizer_download = True
litellm.suppress_debug_info = True
for logger in "LiteLLM", "LiteLLM Router":
    logging.getLogger(logger).setLevel(logging.CRITICAL)


def _route(model: str, url: str) -> dict:
    return {"model": f"anthropic/{model}", "api_base": url, "api_key": "dummy"}


def _set_automatic_caching(ttl: str | None) -> None:
    litellm.enable_anthropic_prompt_caching = bool(ttl)
    litellm.anthropic_prompt_caching_ttl = ttl


async def replay(url: str, calls: list[dict]) -> None:
    for call in calls:
        body, setting = call["body"], call["setting"]
        _set_automatic_caching(setting.pop("cache", None))
        await litellm.anthropic.messages.acreate(**body | _route(body["model"], url), **setting)


class Chats:
    """Conversations on a router with a primary and a backup."""

    def __init__(self, model, urls, system, setting, sleep) -> None:
        _set_automatic_caching("5m")
        litellm.logging_callback_manager._reset_all_callbacks()  # an earlier router's pins
        PythonHost.sleep = staticmethod(sleep)
        self.setting, self.routes = setting, [_route(model, url) for url in urls]
        self.router, self.last_call, self.cooling = self._router(), time.time(), {}
        self.histories = defaultdict(lambda: [{"role": "system", "content": system}])

    async def turn(self, chat: int, question: str) -> None:
        history = self.histories[chat]
        history.append({"role": "user", "content": question})
        history.append({"role": "assistant", "content": await self._routed([*history])})

    def _router(self) -> litellm.Router:
        """A group for each route, or one ordered group, within which a pin can hold."""
        options = self.setting | {"cooldown_time": DAY_S}  # see _routed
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

    async def _routed(self, messages) -> str:
        """Native code times cooldowns on the real clock, so they end here on the simulated one."""
        seconds = self.setting.get("cooldown_time", DEFAULT_COOLDOWN_TIME_SECONDS)
        store, now = self.router.health().cooldowns.cooldown_store, time.time()
        lapsed = [name for name, since in self.cooling.items() if since + seconds <= now]
        for name in lapsed:
            store.evict_local(name)
            del self.cooling[name]
        if lapsed or self.last_call + seconds <= now:
            store.flush_local_counters()
        self.last_call = now
        response = await self.router.acompletion("primary", messages, max_tokens=4096)
        # Pins are stored in the background, which the simulated minute to the next turn outruns.
        await asyncio.sleep(0.002)
        await GLOBAL_LOGGING_WORKER.flush()
        for name, _ in store.active_sync(self.router.get_model_ids()):
            self.cooling.setdefault(name, time.time())
        return response.choices[0].message.content
