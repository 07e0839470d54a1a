PYTHON ?= python3
BIN := .venv/bin

DATA ?= ../shared/data
APPS := $(DATA)/apps $(DATA)/apps_more
CODING := $(DATA)/traces/claude_code_weka.jsonl.gz $(DATA)/second/traces/claude_code_weka.jsonl.gz
BENCH := $(BIN)/python -m benchmarks

.PHONY: demo test test-oldest lint bench bench-speed

demo: .venv/installed
	$(BIN)/langcache demo

test: .venv/installed
	$(BIN)/pytest -q -n auto

# The core tests, on the lowest release of each package that pyproject.toml allows.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest -q -n auto -p tests.oldest

# Rank C allows a function 20 branches, counting boolean operators and conditional expressions.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/xenon --max-absolute C langcache
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Every simulated bill too. DATA holds the recordings and traces that benchmarks/README.md credits.
bench: bench-speed .venv-peers/installed
	$(BENCH).apps $(APPS) --append-only --file
	$(BENCH).apps $(APPS) --append-only --thinking --model claude
	$(BENCH).forecasts $(APPS)
	$(BENCH).forecasts $(APPS) --file --workers 4
	$(BENCH).search
	$(BENCH).search --first 2000 --seeds 200
	$(BENCH).prefixes
	$(BENCH).conversations $(DATA)/conversations/*.jsonl.gz
	$(BENCH).compaction
	$(BENCH).compaction --conversations $(DATA)/conversations/pi_coding_agent.jsonl.gz
	$(BENCH).fallback --python .venv-peers/bin/python
	$(BENCH).providers
	$(BENCH).sessions $(CODING)
	$(BENCH).sessions $(CODING) --live 20
	$(BENCH).sessions $(CODING:.jsonl.gz=_subagents.jsonl.gz)
	$(BENCH).sessions
	$(BENCH).logs $(DATA)/second/logs/*.jsonl.xz
	$(BENCH).holdout $(DATA)/traces/c*.jsonl.gz $(DATA)/second/traces/c*.jsonl.gz
	$(BENCH).holdout
	$(BENCH).lifetime $(DATA)/second/traces/*.jsonl.gz
	$(BENCH).lifetime
	$(BENCH).peers $(APPS) --python .venv-peers/bin/python
	$(if $(GGUF),$(BENCH).llama_cpp $(GGUF),@echo "Set GGUF to measure llama.cpp too: see benchmarks/llama_cpp.py.")

# Call overhead, start-up, memory and the time for a report. About six minutes.
bench-speed: .venv/installed
	$(BENCH).overhead
	$(BENCH).calls
	$(BENCH).updates
	$(BENCH).latency
	$(BENCH).memory
	$(BENCH).report

.venv-oldest/installed: .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install --python .venv-oldest/bin/python --resolution lowest-direct --editable '.[test]'
	touch $@

.venv-peers/installed: benchmarks/peers/requirements.txt .venv/installed
	$(PYTHON) -m venv .venv-peers
	$(BIN)/uv pip install --quiet --python .venv-peers/bin/python --requirement $<
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[dev]'
	touch $@
