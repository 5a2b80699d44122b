PYTHON ?= python3
BIN := .venv/bin
# Each file stays on one core, where its tests share their engines. The files keep their order.
ON_TWO_CORES := --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-long test-oldest test-gpu test-clients lint install

demo: install
	$(BIN)/compiled-lora generate HuggingFaceTB/SmolLM2-135M-Instruct \
		--lora-modules pirate=examples/pirate json=examples/json \
		--prompt "What is the capital of France?"

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest $(ON_TWO_CORES) -m 'not slow and not long'

# These share little, and a few of them take minutes, so each goes to whichever core is free.
test-long: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --maxschedchunk 1 -m 'long and not slow'

# The compiler and the models' hooks lean on other libraries' internals, so their tests also run on
# the oldest versions we declare.
test-oldest: .venv-oldest/installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest $(ON_TWO_CORES) \
		tests/compiler tests/passes tests/runner tests/model/test_loader.py tests/test_parity.py tests/cli/test_cache_commands.py \
		tests/model/test_families.py::test_eager \
		tests/images/test_families.py::test_adapters_in_one_batch_match_peft \
		tests/images/test_engine.py::test_the_processors_options_apply \
		tests/quantization/test_at_load.py::test_what_the_model_keeps_in_float32_is_left_whole

# Their time goes on compiling, so many share the card. Those of sleep read its free memory.
test-gpu: install
	OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 $(BIN)/pytest -m gpu \
		--numprocesses auto --maxprocesses 16 --maxschedchunk 1 --ignore tests/runner/test_sleep.py
	$(BIN)/pytest tests/runner/test_sleep.py

test-clients: install .venv-clients/installed
	$(BIN)/pytest -m slow tests/server/test_clients.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev,examples,images,ray,test-formats,test-storage,test-templates]'
	touch $@

.venv-oldest/installed: .venv/installed
	$(PYTHON) -m venv --clear .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest --compile-bytecode \
		--resolution lowest-direct --editable '.[dev,images,serve]'
	touch $@

# Other people's clients, unchanged, whose requirements need not agree with ours.
.venv-clients/installed: Makefile
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet guidellm langchain langchain-openai 'lm-eval[api]' \
		openai-agents transformers
	touch $@
