# PYTHON only installs uv. uv then finds or downloads the interpreter that .python-version names.
PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
MLSERVER_PYTHON ?= >=3.11,<3.13
BIN := .venv/bin
UV := .uv/bin/uv
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --compile-bytecode \
	--constraints constraints.txt --build-constraints constraints.txt
STUBS_OUT ?= .
FOGWARD_CHECKS ?= build/checks

# Trust the system's certificate authorities, as pip does. A company's proxy may need them.
export UV_SYSTEM_CERTS ?= true

.PHONY: demo test soak bench evaluate evaluate-gray-failures diagnoser node-recording lint stubs constraints check-images check-arm check-installs check-kubernetes

demo: .venv/installed
	$(BIN)/fogward demo

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

soak: .venv/installed
	$(BIN)/python -m experiments.soak runs/soak-$$(date +%Y%m%d-%H%M%S)

bench: .venv/installed
	@$(MAKE) --keep-going .venv/peers .venv/mlserver/installed || \
		echo "A peer could not be installed. The benchmarks run without it." >&2
	for name in dispatch failover footprint scale placement features; do \
		PATH="$$PATH:$(CURDIR)/.venv/mlserver/bin" $(BIN)/fogward bench $$name --out runs/bench/$$name || exit; \
	done

evaluate: .venv/installed
	$(BIN)/python -m experiments.evaluation.guard "$${FOGWARD_DATA:?name the directory of public data sets}" runs/evaluation

evaluate-gray-failures: .venv/installed
	$(BIN)/python -m experiments.evaluation.gray_failures "$${FOGWARD_DATA:?name the directory of public data sets}" runs/evaluation

diagnoser: .venv/installed
	$(BIN)/python -m pipelines.training.guard.default_diagnoser

node-recording: .venv/installed
	$(BIN)/python -m experiments.evaluation.gray_failures.record

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(MAKE) -s stubs STUBS_OUT="$$fresh" && \
	diff -r -x __init__.py -x __pycache__ "$$fresh/fognode/wire/v1" fognode/wire/v1 || \
	{ echo "The gRPC stubs are stale: run make stubs." >&2; exit 1; }

stubs: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -I proto \
		--python_out="$(STUBS_OUT)" --grpc_python_out="$(STUBS_OUT)" \
		--mypy_out="quiet:$(STUBS_OUT)" --mypy_grpc_out="quiet:$(STUBS_OUT)" \
		proto/fognode/wire/v1/fogward.proto

# Upgrades every pin. The second pass fails if a pinned version has no aarch64 wheel.
RESOLVE := $(UV) pip compile --quiet pyproject.toml --all-extras --group installers --only-binary :all: \
	--no-header --no-annotate --python-version $(PYTHON_VERSION)

constraints: $(UV)
	$(RESOLVE) --python-platform x86_64-manylinux_2_34 >.uv/x86_64.txt
	$(RESOLVE) --python-platform aarch64-manylinux_2_34 --constraints .uv/x86_64.txt >.uv/aarch64.txt
	LC_ALL=C sort -u -t = -k 1,1 .uv/x86_64.txt .uv/aarch64.txt >constraints.txt

# These need root, and run in a network namespace that has only loopback. See docs/deploy.md.
CHECK = FOGWARD_CHECKS="$(FOGWARD_CHECKS)" unshare --net sh -c 'ip link set lo up && exec "$$@"' sh $(BIN)/pytest -s

check-images: .venv/installed
	deploy/checks/build-images "$(FOGWARD_CHECKS)/images"
	$(CHECK) tests/packaging/check_images.py

check-arm: .venv/installed
	deploy/checks/build-arm-root "$(FOGWARD_CHECKS)/arm"
	$(CHECK) tests/packaging/check_arm.py

check-installs: .venv/installed
	deploy/checks/build-installs "$(FOGWARD_CHECKS)/installs"
	$(CHECK) tests/docs/check_installs.py

# docs/results/deployment.md lists the programs that it needs on PATH.
check-kubernetes: .venv/installed
	$(CHECK) tests/packaging/check_kubernetes.py

.venv/peers: .venv/installed
	$(INSTALL) --editable '.[bench]'
	touch $@

# MLServer 1.7 supports Python 3.12 at most, so it has its own interpreter and dependencies.
.venv/mlserver/installed: | .venv/installed
	$(UV) venv --quiet --clear --no-project --python '$(MLSERVER_PYTHON)' .venv/mlserver
	$(UV) pip install --quiet --python .venv/mlserver/bin/python mlserver==1.7.0 'uvloop<0.22'
	touch $@

# A .venv that is missing, or whose interpreter is broken or of another version, is replaced.
ifeq ($(filter $(PYTHON_VERSION).%,$(shell $(BIN)/python --version 2>/dev/null)),)
.PHONY: .venv/installed
CREATE_VENV := $(UV) venv --quiet --clear --python $(PYTHON_VERSION) .venv
endif

# Bytecode is compiled here, so that the first command does not compile it on import.
.venv/installed: pyproject.toml constraints.txt | $(UV)
	$(CREATE_VENV)
	$(INSTALL) --editable '.[cloud,dev]' pip
	$(BIN)/python -m compileall -q fogward experiments orchestrator fognode pipelines
	touch $@

# Run outside the checkout, where a version manager's python3 does not follow .python-version.
$(UV): constraints.txt
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
	touch $@
