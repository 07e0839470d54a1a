"""Hosts that the fake provider lacks, behind a mock transport."""

import json

import httpx2
from langchain_openai import ChatOpenAI


def events(*items):
    text = ""
    for item in items:
        text += f"event: {item['type']}\n" if "type" in item else ""
        text += f"data: {json.dumps(item)}\n\n"
    return httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})


def completion(body, text="Forty.", finish="stop"):
    message, streams = {"role": "assistant", "content": text}, body.get("stream")
    choice = {"index": 0, "finish_reason": finish, "delta" if streams else "message": message}
    reply = {"id": "c", "created": 1, "model": body["model"], "choices": [choice]}
    return events(reply) if streams else httpx2.Response(200, json=reply)


class Host:
    """A Chat Completions server. `respond(body)` gives a response, or `None` for the usual one."""

    def __init__(self, url, name, respond=lambda body: None, **options):
        self.bodies, self._respond = [], respond
        transport = httpx2.MockTransport(self._answer)
        self.model = ChatOpenAI(
            model=name,
            base_url=url,
            api_key="dummy",
            http_client=httpx2.Client(transport=transport),
            http_async_client=httpx2.AsyncClient(transport=transport),
            **options,
        )

    def _answer(self, request):
        self.bodies.append(body := json.loads(request.content))
        return self._respond(body) or completion(body)
