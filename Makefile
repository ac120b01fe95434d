PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin
TIMM_INSTALL := .venv-timm/bin/pip install --quiet -c .venv-timm/constraints.txt

.PHONY: demo docs test lint pytest test-timm test-oldest test-gpu

demo: .venv/installed
	$(BIN)/headgauge audit openai-community/gpt2

# Writes docs/reference.md from the code, and the manual as a site under site/.
docs: .venv/installed
	$(BIN)/python tools/reference.py
	$(BIN)/mkdocs build --strict

test: lint pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

pytest: .venv/installed
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

test-timm: .venv-timm/installed
	.venv-timm/bin/pytest -q -k "timm or torchao" tests/models/test_timm.py tests/loading/test_held_weights.py

# In an environment of your own, which needs only pytest and the dependencies. Nothing is installed
# or downloaded. DEVICE=cpu rehearses it, with a small model for the timings.
test-gpu: export PYTHONPATH := $(CURDIR)/src
test-gpu: export HF_HUB_OFFLINE := 1
test-gpu: export HEADGAUGE_TEST_DEVICE := $(DEVICE)
test-gpu:
	$(PYTHON) -c "import torch; torch.zeros(1, device='$(DEVICE)')"
	$(PYTHON) -m pytest -q -o addopts=--import-mode=importlib tests/test_on_a_gpu.py
	$(PYTHON) benchmarks/gpu.py --device $(DEVICE)

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

# timm needs torchvision, which the torch build of the main environment cannot import. torchao is
# here too, since transformers imports it wherever it is installed, and it then prints warnings.
.venv-timm/libraries: constraints.txt
	$(PYTHON) -m venv .venv-timm
	grep -v '^torch==' constraints.txt > .venv-timm/constraints.txt
	$(TIMM_INSTALL) torch==2.14.1 torchvision==0.29.1 timm==1.0.32 torchao==0.18.0
	touch $@

.venv-timm/installed: pyproject.toml .venv-timm/libraries
	$(TIMM_INSTALL) -e ".[test,timm]"
	touch $@

# Every range of the dependencies at its lower end, beside any release of the tools for testing.
.venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-oldest
	sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\([^,"]*\).*/\1==\2/p' pyproject.toml > .venv-oldest/floors.txt
	.venv-oldest/bin/pip install --quiet -c .venv-oldest/floors.txt -e ".[test,peft,onnx]"
	touch $@
