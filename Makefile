PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# For test-versions. uv downloads a Python that is missing; a path also works.
OLDEST_PYTHON ?= 3.10
NEWEST_PYTHON ?= 3.14
VERSIONS ?= .venv/versions
UV := $(VERSIONS)/uv/bin/uv
# The tests of hooks, exactness and compatibility: those that depend most on Python's and torch's internals.
TESTS ?= tests/backward tests/compatibility tests/test_torch_private.py $(addprefix tests/plugin/, \
	test_user_code.py test_unusual_backward.py test_exactness.py test_combinations.py test_compat.py)

.PHONY: demo test test-versions test-oldest test-newest install-oldest install-newest lint benchmark gpu-check

demo: .venv/.installed
	$(BIN)/python examples/language_model.py

test: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

test-versions: test-oldest test-newest

test-oldest test-newest: test-%: install-%
	$(VERSIONS)/$*/bin/python -m pytest --numprocesses 2 $(TESTS) $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.installed-dev
	$(BIN)/python -m benchmarks.step_time
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.memory --transformer
	$(BIN)/python -m benchmarks.checkpoints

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

# The lower ends of the ranges in pyproject.toml, and whatever is newest today.
install-oldest: INTERPRETER = $(OLDEST_PYTHON)
install-oldest: PACKAGES = ".[dev]" "torch==2.7.*" "lightning==2.5.*" "pytorch-lightning==2.5.*"
install-newest: INTERPRETER = $(NEWEST_PYTHON)
install-newest: PACKAGES = ".[dev,huggingface]"
install-oldest install-newest: install-%: $(UV)
	$(UV) venv --quiet --allow-existing --python $(INTERPRETER) $(VERSIONS)/$*
	$(UV) pip install --quiet --python $(VERSIONS)/$* --upgrade --editable $(PACKAGES)
	$(UV) pip install --quiet --python $(VERSIONS)/$* --no-deps timm

$(UV):
	$(PYTHON) -m venv $(VERSIONS)/uv
	$(VERSIONS)/uv/bin/python -m pip install --quiet uv
