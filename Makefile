PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
UV := $(or $(shell command -v uv),.tools/bin/uv)
BIN := .venv/bin
INSTALL := "$(UV)" pip install --python $(BIN)/python --constraints constraints.txt --compile-bytecode

.PHONY: run test test-fast test-agents test-media test-llama-cpp test-systemd fuzz lint bench bench-models bench-caches bench-holdups bench-machines bench-background bench-history chaos chaos-engines constraints

run: .venv/.run  ## Serve a small real model; ARGS="--listen localhost:8000" adds to the command
	@exec $(BIN)/hostler serve $(MODEL) $(ARGS)

test: .venv/.test  ## Every test. The first run compiles llama-cpp-python and builds small models
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

test-fast: .venv/.dev  ## The quick tests, which need no engine
	$(BIN)/pytest -m "not engines and not slow" -n 4 --dist loadfile $(ARGS)

test-agents: .venv/.dev  ## Claude Code, Codex, opencode and Aider on a scripted model; needs npm, and root on Linux
	agents=$$(.ci/install-agents "$(UV)") && HOSTLER_TEST_AGENTS="$$agents" $(BIN)/pytest tests/coding_agents -n 2 $(ARGS)

test-llama-cpp: .venv/.test  ## llama.cpp's own server tests, bare and through Hostler; needs $LLAMA_CPP_SOURCE
	$(INSTALL) --quiet requests wget
	PYTHONPATH=tests $(BIN)/python benchmarks/llama_cpp_suite.py

test-media: .venv/.test  ## SmolVLM names a colour, and Whisper transcribes; needs espeak-ng, and minutes on a CPU
	HOSTLER_TEST_MEDIA=1 $(BIN)/pytest tests/real/test_media_models.py $(ARGS)

test-systemd: .venv/.test  ## The service's whole life under the real systemd, in a QEMU guest; needs root on Debian
	tests/systemd/run $(BIN)

fuzz: .venv/.dev  ## The property tests, with fresh seeds and more examples
	$(BIN)/pytest -m hypothesis --hypothesis-profile=fuzz $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev .tools/peers/.done  ## The proxy's own cost, beside smg and vllm-router
	PYTHONPATH=tests $(BIN)/python benchmarks/overhead.py --peers .tools/peers/bin $(ARGS)
	PYTHONPATH=tests $(BIN)/python benchmarks/scaling.py

bench-models: .venv/.test  ## Reading headers, memory estimates and swapping; needs llama-server and ollama on PATH
	PYTHONPATH=tests $(BIN)/python benchmarks/headers.py
	PYTHONPATH=tests $(BIN)/python benchmarks/kv_caches.py
	PYTHONPATH=tests $(BIN)/python benchmarks/memory.py
	PYTHONPATH=tests $(BIN)/python benchmarks/swapping.py

bench-caches: .venv/.test  ## Saved caches, affinity and batching, beside the bare engines; needs the programs that .ci/run installs
	PYTHONPATH=tests $(BIN)/python benchmarks/caches.py
	PYTHONPATH=tests $(BIN)/python benchmarks/agent_session.py
	PYTHONPATH=tests $(BIN)/python benchmarks/batching.py
	PYTHONPATH=tests $(BIN)/python benchmarks/speculation.py

bench-holdups: .venv/.test  ## How long a heavy request holds up another stream; needs llama-server on PATH
	PYTHONPATH=tests $(BIN)/python benchmarks/holdups.py
	PYTHONPATH=tests $(BIN)/python benchmarks/holdups.py --engine llama-server
	PYTHONPATH=tests $(BIN)/python benchmarks/holdups.py --engine mlx-lm

bench-machines: .venv/.dev .tools/peers/.done  ## Placement on two machines, beside smg and vllm-router, and on 50
	PYTHONPATH=tests $(BIN)/python benchmarks/machines.py --peers .tools/peers/bin $(ARGS)
	PYTHONPATH=tests $(BIN)/python benchmarks/many_machines.py

bench-background: .venv/.test  ## A question among background replies, beside a bare llama-server, which must be on PATH
	PYTHONPATH=tests $(BIN)/python benchmarks/background.py $(ARGS)

bench-history: .venv/.dev  ## Pages of a history of a million requests
	PYTHONPATH=tests $(BIN)/python benchmarks/history.py

chaos-engines: .venv/.test  ## 2,000 requests to real engines under random faults; needs llama-server on PATH
	PYTHONPATH=tests $(BIN)/python benchmarks/engine_chaos.py $(ARGS)

chaos: .venv/.dev  ## 10,000 requests to scripted workers that are killed and frozen
	PYTHONPATH=tests $(BIN)/python benchmarks/chaos.py $(ARGS)

constraints: | $(filter .tools/%,$(UV))  ## Pin the newest versions that pyproject.toml allows
	"$(UV)" pip compile pyproject.toml --all-extras --universal --python-version 3.11 --upgrade --quiet \
		--no-header --no-annotate --output-file constraints.txt

.tools/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools uv || { $(PYTHON) -m venv .tools && .tools/bin/pip install --quiet uv; }

$(BIN)/python: | $(filter .tools/%,$(UV))
	"$(UV)" venv --quiet --seed --python ">=3.11" .venv

EXTRAS.run := mlx
EXTRAS.dev := dev
EXTRAS.test := dev,mlx,llama,media

.venv/.run .venv/.dev .venv/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$(EXTRAS$(@F))]"
	@touch $@

.tools/peers/.done: | $(BIN)/python
	"$(UV)" venv --quiet --clear --python $(BIN)/python .tools/peers
	"$(UV)" pip install --quiet --python .tools/peers/bin/python smg==1.13.0 vllm-router==0.1.17
	@touch $@
