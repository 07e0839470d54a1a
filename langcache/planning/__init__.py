"""The decisions, as pure functions: no LangChain, SDK, thread, clock or I/O.

Start at `planner.plan_request` and `evaluation.evaluate`, which run before and after each request.

- What they are given: `prompt`, `context`, `rules`, `costs`, `usage`, `records` and `tables`.
- What a request follows, and what is warm: `lookup`, `matching`, `candidates` and `sites`.
- The bytes that are sent: `layout`, `division` and `order`; after a refusal, `remedies`.
- Where markers go: `markers`, `policy` and `placement`, on the evidence of `shadow` and `learning`.
- What other ways of caching would cost: `cache_model` and `stock`.

Each subpackage, and each other module, makes the decisions of one feature.
"""
