PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock --editable
# Each worker starts a control plane, and the tests of one file share a scheduler. Those tests
# mostly wait, so four workers pay off even on two cores.
BY_FILE := --numprocesses 4 --dist loadfile --no-loadscope-reorder
RELEASE := 1bf0b462b91b845e1b33d006bdd2e8466453112e
RELEASED := .venv/released/$(RELEASE)

.PHONY: demo test test-node test-gpu test-upgrade soak lint bench bench-topology bench-queues bench-packing lock

demo: .venv/demo.stamp  ## Run the demo; ARGS=--keep leaves its cluster up
	$(BIN)/muster demo $(ARGS)

test: .venv/dev.stamp  ## Run every test that needs neither root nor a GPU; ARGS goes to pytest
	$(BIN)/pytest $(BY_FILE) $(ARGS)

test-node: .venv/dev.stamp  ## Run the agent, the image and the chart under a real kubelet; needs root
	$(BIN)/python -m tests.node.isolate $(ARGS)

test-gpu: .venv/dev.stamp  ## Check discovery and memory caps on a real NVIDIA card
	$(BIN)/pytest tests/gpu $(ARGS)

test-upgrade: .venv/dev.stamp $(RELEASED)/bin/muster  ## Upgrade from the last release, and roll back
	$(BIN)/python -m tests.compat.upgrade $(RELEASED)/bin/muster

soak: .venv/dev.stamp  ## Inject 2,000 faults or more, and watch memory; see docs/failures.md
	$(BIN)/python -m tests.chaos.soak $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	"$$($(BIN)/python -m tests.support.which helm)" lint --strict charts/muster

bench: bench-topology $(RELEASED)/bin/muster  ## Race kube-scheduler and a loop that only binds
	$(BIN)/python -m tests.bench.throughput $(RELEASED)/bin/muster $(ARGS)

bench-topology: .venv/dev.stamp  ## Time a gang in blocks against the same gang with no topology
	$(BIN)/python -m tests.bench.topology

bench-queues: .venv/dev.stamp  ## Simulate a week under three policies, and time a reclaim
	$(BIN)/python -m tests.bench.reclaim
	$(BIN)/python -m tests.bench.queues $(ARGS)
	$(BIN)/python -m tests.bench.services $(ARGS)

bench-packing: .venv/dev.stamp  ## Replay the GPU traces in the folder TRACES; see docs/packing.md
	$(BIN)/python -m tests.bench.packing "$(TRACES)" $(ARGS)

lock:  ## Pin every dependency anew; needs uv
	uv pip compile --quiet --universal --all-extras --python-version 3.11 --no-header \
		--output-file requirements.lock pyproject.toml

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(RELEASED)/bin/muster: | $(BIN)/pip
	@echo "Installing the released commit into $(RELEASED)"
	@# The benchmarks compare the two, so both must have the same interpreter.
	$(BIN)/python -m venv $(RELEASED)
	git archive --prefix=source/ $(RELEASE) | tar -x -C $(RELEASED)
	$(RELEASED)/bin/python -m pip install --quiet \
		--constraint $(RELEASED)/source/requirements.lock $(RELEASED)/source

.venv/demo.stamp: pyproject.toml requirements.lock | $(BIN)/pip
	@echo "Installing Muster into .venv"
	$(INSTALL) '.[demo]'
	@touch $@

.venv/dev.stamp: pyproject.toml requirements.lock | $(BIN)/pip
	@echo "Installing Muster and its test tools into .venv"
	$(INSTALL) '.[agent,demo,dev]'
	@# Tests start Muster hundreds of times, which is slow where Python may not write bytecode.
	$(BIN)/python -m compileall -q scheduler plugins
	@touch $@ .venv/demo.stamp
