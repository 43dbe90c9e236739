PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 '^GPU')
PYTEST := $(BIN)/python -P -m pytest
# pytest-timeout cannot end a hang in C. This ends the run with every thread's stack, after the longest test's timeout.
WATCHDOG := -o faulthandler_timeout=1260 -o faulthandler_exit_on_timeout=true
PROTOC := $(BIN)/python -m grpc_tools.protoc -Iconvserve/protos=protos --python_out=build/stubs --pyi_out=build/stubs
PACKAGES := cli client core protos server
CUDA := cuda,pinned
GPU_ROUTES := embedded-cupy,embedded-torch,cuda_ipc-cupy,cuda_ipc-torch
comma := ,

.PHONY: demo serve test lint test-slow test-embedded test-gpu test-miopen test-image soak fuzz bench protos clean

demo: $(VENV)/.base
	$(BIN)/convserve demo

serve: $(VENV)/.base
	$(BIN)/convserve serve $(ARGS)

# The tests start many servers, and each would compile the sources again where Python may not cache them.
test: lint
	$(BIN)/python -m compileall -q $(PACKAGES)
	$(PYTEST) -n 2 --dist worksteal -m "not slow and not soak" $(ARGS)

test-slow: $(VENV)/.dev
	$(PYTEST) $(WATCHDOG) -m "slow and not gpu" $(ARGS)

test-embedded: $(VENV)/.dev
	$(PYTEST) -n 2 --dist worksteal --routes embedded -m "conformance and not soak" $(ARGS)

test-gpu: $(VENV)/.networks
	$(PYTEST) --engine cudnn --every-transport -m "(gpu or conformance) and not soak" $(ARGS)
	$(PYTEST) --engine cudnn --routes $(GPU_ROUTES) -m "conformance and not soak" $(ARGS)
	$(PYTEST) --engine cudnn -m "not slow" tests/client tests/server tests/cli/test_job_* $(ARGS)
	$(PYTEST) --engine cudnn -m slow tests/client --ignore tests/client/test_dask.py tests/server/programs \
		tests/server/worker tests/server/tuning tests/server/memory tests/server/supervisor/test_faults.py \
		tests/server/supervisor/test_processes.py $(ARGS)

test-miopen: $(VENV)/.rocm
	$(BIN)/python -m tests.miopen $(ARGS)

soak: $(VENV)/.dev
	$(PYTEST) -s -m soak $(if $(HAS_GPU),--engine cudnn) $(ARGS)

fuzz: $(VENV)/.dev
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz.exchange -max_total_time=300 -artifact_prefix=build/ $(ARGS)
	$(BIN)/python -m tests.fuzz.records -max_total_time=300 -artifact_prefix=build/ $(ARGS)

# Needs root, on Debian with buildah and debootstrap.
test-image: $(VENV)/.dev
	TEST_IMAGE=1 $(PYTEST) tests/deploy/test_image.py $(ARGS)

bench: $(VENV)/$(if $(HAS_GPU),.networks,.dev)
	$(BIN)/python -m benchmarks $(ARGS)

# mypy and import-linter cannot follow an editable install that renames folders, so they get links.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing/convserve
	for package in $(PACKAGES); do ln -sfn ../../../$$package build/typing/convserve/$$package; done
	MYPYPATH=build/typing $(BIN)/mypy $(PACKAGES:%=-p convserve.%) -p benchmarks
	PYTHONPATH=build/typing $(BIN)/lint-imports

protos: $(VENV)/.dev
	mkdir -p build/stubs
	$(PROTOC) --grpc_python_out=build/stubs convserve/protos/v1/convserve.proto
	$(PROTOC) convserve/protos/v1/inference.proto
	$(PROTOC) convserve/protos/v1/triton_config.proto
	cp build/stubs/convserve/protos/v1/* protos/v1/

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".$(if $(HAS_GPU),[$(CUDA)])"
	touch $@

# The cuDNN bindings are tested against the real headers and library, which need no GPU.
$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[dev$(if $(filter Linux,$(shell uname)),$(comma)$(CUDA))]"
	touch $@ $(VENV)/.base

$(VENV)/.rocm: $(VENV)/.dev
	$(BIN)/pip install --quiet -e ".[rocm]"
	touch $@

$(VENV)/.networks: $(VENV)/.dev
	$(BIN)/pip install --quiet -e ".[dev,networks,$(CUDA)]"
	touch $@
