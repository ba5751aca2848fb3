PYTHON ?= python3
RUN := .venv/bin/python -m
INSTALL := $(RUN) pip install --quiet --disable-pip-version-check

.PHONY: demo demo-servers test lint bench torture

# On SQLite, or on any back end with URL=...
demo: .venv/with-postgres
	@.venv/bin/python examples/demo.py $${URL:+"$$URL"}

demo-servers: .venv/with-postgres
	@$(RUN) tests.lab.install redis-server zookeeper
	@$(RUN) tests.lab.demo

# Most tests wait on leases, so many share the cores. The heavy ones would disturb their timing.
test: lint
	$(RUN) tests.lab.install
	$(RUN) pytest -q -n 10 --dist worksteal -m "not heavy"
	$(RUN) pytest -q -n 2 --dist worksteal -m heavy

lint: .venv/with-test
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	.venv/bin/lint-imports --no-cache

bench: .venv/with-bench
	$(RUN) tests.lab.install
	$(RUN) benchmarks $(ARGS)

torture: .venv/with-test
	$(RUN) tests.lab.install
	$(RUN) pytest -q -n 10 --dist worksteal -m "not heavy" --everywhere
	$(RUN) pytest -q -n 2 --dist worksteal -m heavy --everywhere
	$(RUN) tests.sim 0 100000
	$(RUN) tests.sim.test_nesting 0 3000
	$(RUN) tests.torture $(ARGS)

.venv/with-%: pyproject.toml
	@test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[$*]'
	@touch $@
