PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# Commands that start real servers for `make test-serving`; see docs/contributing.md.
LLAMA_SERVER ?= llama-server
VLLM_SERVE ?= vllm serve
OLLAMA ?= ollama

.PHONY: install demo demo-gemma4 test test-serving test-gpu fuzz lint bench bench-gpu bench-quality bench-tasks bench-verdicts

install: $(READY)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/editbuild build recipes/rhyme.toml
	$(BIN)/editbuild verify build/rhyme --sha --rebuild
	$(BIN)/editbuild try build/rhyme "What is a lighthouse for?" --max-tokens 48 --temperature 0.7

demo-gemma4: $(READY)
	$(BIN)/python -m examples.random_models build/.models/gemma4-random
	HF_HUB_OFFLINE=1 $(BIN)/editbuild build recipes/gemma4-random.toml
	$(BIN)/editbuild verify build/gemma4-random --sha --rebuild
	@echo "This Gemma 4 has RANDOM weights: the build shows the adapter's shape, up to 180 matrices, not an effect."

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadgroup

test-serving: $(READY)
	LLAMA_SERVER='$(LLAMA_SERVER)' VLLM_SERVE='$(VLLM_SERVE)' OLLAMA='$(OLLAMA)' $(BIN)/pytest -m serving -s

test-gpu: $(READY)
	$(BIN)/pytest -n 4 -m gpu tests/devices

fuzz: $(READY)
	$(BIN)/pytest -n 2 tests/*/test_fuzz.py --hypothesis-profile long

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m pip install --quiet --no-deps steering-vectors
	for name in solve capture gate_curve survey commands full_shape; do $(BIN)/python -m benchmarks.$$name || exit; done

bench-gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu

bench-quality: $(READY)
	$(BIN)/python -m benchmarks.quality

# TRL gets an environment of its own, which sees the packages of this one.
build/.trl/bin/python: $(READY)
	$(BIN)/python -m venv build/.trl
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" \
		> "$$($@ -c 'import site; print(site.getsitepackages()[0])')/editbuild.pth"
	$@ -m pip install --quiet trl==1.21.1 datasets==5.2.0 pyarrow==27.0.0

bench-tasks: build/.trl/bin/python
	TRL_PYTHON=$(CURDIR)/$< $(BIN)/python -m benchmarks.tasks
	$(BIN)/python -m benchmarks.reach

bench-verdicts: $(READY)
	$(BIN)/python -m benchmarks.verdicts
