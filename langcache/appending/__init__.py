"""`append_only`: sends what varies in a system prompt or a list of tools last, and whole.

Every word comes from the current request. What is remembered is hashes and positions, so losing
it costs a miss at most. Start at `appender.Appender`.

- `spans` finds the parts of a system prompt, and `units` learns them from a change.
- `policy` and `tool_policy` decide what moves, from the records in `memory`.
- `wording` has the words that are added, and `forms` puts them into each wire format.
- `forecast` prices a request as if the option were on.
"""
