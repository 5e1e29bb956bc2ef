PYTHON ?= python3
# Stages call plain `python`, so the environment goes first on the path.
IN_VENV = PATH="$$PWD/.venv/bin:$$PATH"

.PHONY: repro test test-unit bench

# Planning again detects what DVC cannot, such as an upgraded optimizer package.
# DVC runs one stage at a time, so the runs of all stages are first computed in parallel.
repro: .venv/installed | .git
	$(IN_VENV) python -c 'from sgdlab.pipeline.workspace import prepare_dvc_workspace; prepare_dvc_workspace()'
	$(IN_VENV) dvc repro --force --single-item plan
	$(IN_VENV) dvc status --quiet || $(IN_VENV) python -m stages run --store-only
	$(IN_VENV) dvc repro

test: .venv/installed-dev
	$(IN_VENV) ruff check .
	$(IN_VENV) ruff format --check .
	$(IN_VENV) mypy
	$(IN_VENV) lint-imports
	$(IN_VENV) pytest -n 2 --dist loadfile

test-unit: .venv/installed-dev
	$(IN_VENV) pytest -n 2 --dist loadfile tests/unit

bench: .venv/installed-dev
	$(IN_VENV) python -m benchmarks $(ONLY)

.venv/installed: requirements.txt pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(IN_VENV) python -m pip install -r requirements.txt -e .
	touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(IN_VENV) python -m pip install -r requirements-dev.txt
	touch $@

# A ZIP download has no repository, and DVC needs one.
.git: | .venv/installed
	$(IN_VENV) python -c 'from sgdlab.pipeline.scaffold import initialize_repository; initialize_repository(".")'
