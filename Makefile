PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml $(shell find CMakeLists.txt ops service -name CMakeLists.txt -o -name '*.cpp' -o -name '*.h')

export ORT_DISABLE_TELEMETRY := 1
# The tests start hundreds of servers, and each would compile the whole source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-firefox test-providers test-nodes test-slow test-deploy race race-optimized benchmarks lint docs dev clean

# Serves models/. Give flags in ARGS, as in `make run ARGS="--port 9000"`.
run: $(VENV)/.installed
	$(BIN)/opserve serve --models models --ops models/ops/cube.py $(ARGS)

# Three at once fit on two cores, because many tests wait for a server.
test: dev
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

# Later releases of Playwright send commands that Debian's Firefox does not know.
test-firefox: dev
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --upgrade --target build/firefox 'playwright==1.62.*'
	PYTHONPATH=build/firefox OPSERVE_TEST_BROWSER=firefox $(BIN)/pytest -n 2 -k 'not in_chromium' tests/console $(ARGS)

# Installs the runtime's builds for CUDA and OpenVINO into a temporary folder. They need no device.
test-providers: dev
	$(BIN)/pytest -m slow tests/worker/test_providers.py $(ARGS)

# Every ONNX node test case that the bare runtime passes, through upload, HTTP and gRPC.
test-nodes: dev
	$(BIN)/pytest -m slow -s tests/http/test_node_cases.py $(ARGS)

test-slow: dev
	$(BIN)/pytest -m 'slow and not deploy' --timeout 3600 $(ARGS)

# Containers, a Kubernetes API server and Ray. It installs them, and needs root on Debian 12.
# With CI set, a missing program fails its tests instead of skipping them.
test-deploy: dev
	PYTHON=$(PYTHON) .ci/deploy-tools
	CI=true $(BIN)/pytest -m deploy --timeout 3600 $(ARGS)

# Give flags in ARGS, as in `make race ARGS="--workloads mlp"`.
race: dev
	$(BIN)/python benchmarks/race.py $(ARGS)

# Needs RACE_TRITON_BACKEND, and PyTorch for one export.
race-optimized: dev
	$(BIN)/python benchmarks/optimized.py $(ARGS)

# Runs them all, and fails if any missed a target.
benchmarks: dev
	status=0; for name in batching overload stalls side_work footprint memory gzip_cost timings_overhead ops specs; do $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual's lists of ops and of error codes come from their declarations.
docs: dev
	$(BIN)/python ops/op_list.py > docs/op-list.md
	$(BIN)/python service/error_list.py > docs/errors.md

dev: $(VENV)/.installed-dev

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[hub]'
	touch $@

$(VENV)/.installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@ $(VENV)/.installed

clean:
	rm -rf $(VENV) build dist
