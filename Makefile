# Every target sets up what it needs in .venv, with real SGLang on a CPU build of torch.
PYTHON ?= python3
BIN := .venv/bin

# Without cached bytecode, every process that imports SGLang takes twice as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: selftest test lint amd-compiler

selftest: .venv/.runtime
	$(BIN)/hisparse-rocm selftest

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(wildcard kernels/*.* kernels/cpu/*)

# Needs Debian, root and micromamba. Without it, `make test` skips the gfx942 and gfx950 builds.
amd-compiler: .venv/rocm/bin/hipcc

.venv/.runtime: pyproject.toml requirements/sglang-imports.txt requirements/sglang.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-warn-conflicts -r requirements/sglang-imports.txt --editable .
	$(BIN)/pip install --quiet --no-deps -r requirements/sglang.txt
	touch $@

.venv/.dev: .venv/.runtime requirements/dev.txt
	$(BIN)/pip install --quiet --no-warn-conflicts -r requirements/dev.txt
	touch $@

.venv/rocm/bin/hipcc: .ci/install-amd-compiler | .venv/.runtime
	.ci/install-amd-compiler .venv/rocm $(BIN)/python
