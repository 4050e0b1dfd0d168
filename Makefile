PYTHON ?= python3
UV := $(or $(shell command -v uv),.venvs/uv/bin/uv)
BIN := .venv/bin
PACKAGES := pyproject.toml patches/cpu-ops/pyproject.toml
OLDER_VLLM := 0.21 0.22 0.33 0.34 0.35
TOOLS := .venvs/tools

# Without cached bytecode, each of vLLM's processes takes half a minute to import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-quick test-matrix tools bench gpu-report lint docs lock

setup: .venv/.ready

demo: setup
	@$(BIN)/python -m examples.demo

# Most tests use one core, and an engine's start mostly does. So two files run at a time.
PYTEST_IN_PAIRS := $(BIN)/pytest --numprocesses 2 --dist loadfile
# These engines have real models, and take most of the memory.
LARGE := tests/engine/test_serve.py tests/engine/test_offline.py

test: setup .venvs/vllm-0.33/.ready
	$(PYTEST_IN_PAIRS) -m "not vllm and not matrix"
	$(PYTEST_IN_PAIRS) -m "vllm and not matrix" $(LARGE:%=--ignore=%)
	$(BIN)/pytest -m "not matrix" $(LARGE)

test-quick: setup
	$(PYTEST_IN_PAIRS) -m "not vllm and not slow and not tools and not matrix"

test-matrix: setup $(OLDER_VLLM:%=.venvs/vllm-%/.ready) .venvs/vllm-0.21/.patched
	$(BIN)/pytest -m "vllm or matrix"

# The programs that check deploy/. Without them, those tests are skipped. It needs micromamba and apt.
tools: $(TOOLS)/.ready

$(TOOLS)/.ready:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(TOOLS) --channel conda-forge \
		kubernetes-helm kubernetes-server kubernetes-client etcd
	cd $(TOOLS) && (apt-get download prometheus || (apt-get update && apt-get download prometheus))
	cd $(TOOLS) && dpkg --extract prometheus_*.deb debian && mv debian/usr/bin/* bin
	@touch $@

# The figures of docs/performance.md. Without LOG, the workload is the built-in one.
ON_LOG := scoreboard scope_gain confidences stand_in_head draft_model_pace memory_pace rollouts file_edits \
	learning_gain live_gain window_length sampled translation
ON_NOTHING := draft_pass mailbox_step blocking_step courier_cost log_cost \
	resident_memory history_length two_cores mixed_fleet

bench: setup .venvs/vllm-0.33/.ready
	for name in $(ON_LOG); do $(BIN)/python -m benchmarks.$$name $(LOG) || exit; done
	for name in $(ON_NOTHING); do $(BIN)/python -m benchmarks.$$name || exit; done

# All that needs a GPU. The engines replay LOG, and REPLAY has more of their arguments, such as
# "--target Qwen/Qwen3-8B --draft Qwen/Qwen3-0.6B". TINY=1 rehearses all of it on a CPU.
REPORT_DIR := build

gpu-report: setup
	$(BIN)/python -m benchmarks.gpu_report --out $(REPORT_DIR) --replay="$(LOG) $(REPLAY)" $(if $(TINY),--tiny)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Rewrites the option tables in docs/reference.md from their declarations.
docs: setup
	$(BIN)/python -m tests.option_tables

COMPILE := $(UV) pip compile --quiet --no-header --no-annotate --python-version 3.11 \
	--python-platform x86_64-manylinux_2_35

lock: | $(UV)
	$(COMPILE) pyproject.toml --extra service --extra bench --extra ray --group dev -o requirements/dev.lock
	for v in $(OLDER_VLLM); do \
		echo "vllm==$$v.0" | $(COMPILE) pyproject.toml - -o requirements/vllm-$$v.lock || exit; \
	done

# $(call install,LOCK) builds the environment that holds the target.
define install
	@echo "Installing $(1) into $(@D) (vLLM and torch take about 9 GB)"
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D)/bin/python -r $(1) -e . -e patches/cpu-ops
	@touch $@
endef

.venv/.ready: requirements/dev.lock requirements/vocabularies.txt $(PACKAGES) | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D)/bin/python --no-deps -r requirements/vocabularies.txt
	$(call install,$<)

.venvs/vllm-%/.ready: requirements/vllm-%.lock $(PACKAGES) | $(UV)
	$(call install,$<)

# From a fresh copy of the official wheel, so that this can be repeated.
.venvs/vllm-0.21/.patched: .venvs/vllm-0.21/.ready patches/vllm-0.21-custom-class.patch
	$(UV) pip install --quiet --python $(@D)/bin/python --link-mode copy --reinstall --no-deps vllm==0.21.0
	patch -p1 -d $(@D)/lib/python3*/site-packages < patches/vllm-0.21-custom-class.patch
	@touch $@

.venvs/uv/bin/uv:
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet uv
