PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint benchmark gpu-check

demo: .venv/.installed
	$(BIN)/python examples/language_model.py

test: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.installed-dev
	$(BIN)/python -m benchmarks.step_time
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.memory --transformer

# With the Python at hand: a machine with a GPU has a torch that suits it, and may have no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable ".[plot,examples]"
	touch $@

# timm is only an oracle for LARS. Its dependencies would bring a torchvision that may not suit this torch.
.venv/.installed-dev: .venv/.installed
	$(PIP) --editable ".[dev]"
	$(PIP) --no-deps timm
	touch $@
