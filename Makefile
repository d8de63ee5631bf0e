PYTHON ?= python3
# Test data that is not in this repository: see CONTRIBUTING.md. The default applies if it exists.
CORPORA ?= $(wildcard ../shared/corpora)
RIGS ?= $(wildcard ../shared/rigs)
ENGINE ?= docker
SOAK_SECONDS ?= 600
BIN := .venv/bin
PYTEST := $(BIN)/pytest
RULES := runtime/toolcell_runtime/policy/rules
IMAGES := sandbox_images/toolcell_images
TOOLS := $(sort $(dir $(wildcard $(addsuffix *.py,$(dir $(wildcard sandbox_images/toolcell_images/*/*/*.proto))))))
# The real servers that the tests run against.
TEST_PACKAGES := chromium curl docker-registry gcc jq libc6-dev mmdebstrap nodejs postgresql prometheus runsc \
	strace systemd
GO_PACKAGES := golang-github-golang-protobuf-1-5-dev golang-go golang-google-grpc-dev \
	golang-google-protobuf-dev protoc-gen-go protoc-gen-go-grpc

.PHONY: run install test test-quick test-interop test-integrations test-model test-cluster conformance soak bench lint stubs \
	docs lock wheel deploy-images docker prerequisites corpora rigs

run: install
	@$(BIN)/python examples/first_run.py

install: docker .venv/installed
	@scripts/build_images.sh $(BIN)/toolcell tests/prerequisites.sh

docker:
	@command -v docker >/dev/null || [ -n "$$DOCKER_HOST" ] || [ -S /var/run/docker.sock ] || { \
		echo "Docker is missing: install it from https://docs.docker.com/engine/install/"; exit 1; }

.venv/installed: pyproject.toml requirements.lock
	@command -v $(PYTHON) >/dev/null || { \
		echo "Python is missing: get 3.11 to 3.14 from https://www.python.org/downloads/ and set PYTHON to it"; exit 1; }
	@[ -n "$(ANY_PLATFORM)" ] || $(PYTHON) scripts/check_platform.py
	@echo "Installing Toolcell and its locked dependencies in .venv"
	@[ -x $(BIN)/pip ] || $(PYTHON) -m venv .venv || { \
		echo "Python's venv module is missing: on Debian or Ubuntu, apt install python3-venv"; exit 1; }
	@$(BIN)/pip install --quiet --constraint requirements.lock uv
	@$(BIN)/uv pip install --quiet --python .venv --compile-bytecode --requirement requirements.lock --editable .
	@$(BIN)/python -m compileall -q cli client orchestrator runtime sandbox_images/toolcell_images/guest
	@touch $@

test: prerequisites install
	$(PYTEST) --numprocesses 3 --dist loadscope

# Needs no Docker, no root and no system package. tests/needs.py chooses the tests.
test-quick: .venv/installed
	$(PYTEST) --quick --quiet --numprocesses 2 --dist loadfile

prerequisites:
	@tests/prerequisites.sh $(TEST_PACKAGES)

corpora:
	@[ -d "$(CORPORA)" ] || { echo "These tests replay public recordings, which are not in this repository." \
		"Name their folder with CORPORA=DIR. See CONTRIBUTING.md."; exit 1; }

rigs:
	@[ -d "$(RIGS)" ] || { echo "These tests start llama.cpp or Kubernetes with scripts that are not in this repository." \
		"Name their folder with RIGS=DIR. See CONTRIBUTING.md."; exit 1; }

# grpcurl is not in Debian.
test-interop: install
	@tests/prerequisites.sh $(GO_PACKAGES)
	@command -v grpcurl >/dev/null || [ -d .cache/grpcurl ] || \
		micromamba create -qy -p $(abspath .cache/grpcurl) -c conda-forge grpcurl >/dev/null
	PATH="$$PATH:$(abspath .cache/grpcurl/bin)" $(PYTEST) -m interop

test-integrations: prerequisites install
	$(PYTEST) -m integration

test-model: $(if $(TOOLCELL_TEST_MODEL_URL),,rigs) install
	RIGS=$(abspath $(RIGS)) $(PYTEST) -m model

test-cluster: rigs prerequisites install
	@tests/prerequisites.sh docker-compose iproute2 socat
	RIGS=$(abspath $(RIGS)) $(PYTEST) -m cluster

conformance: corpora install
	CORPORA=$(abspath $(CORPORA)) $(PYTEST) -m conformance

soak: prerequisites install
	$(BIN)/python -m tests.soak --engine $(ENGINE) --seconds $(SOAK_SECONDS)

bench: install
	@tests/prerequisites.sh bubblewrap
	$(BIN)/python -m bench $(ROWS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy
	@# The client also ships alone, for older Pythons and for Windows.
	$(BIN)/mypy --python-version 3.10 --platform win32 --cache-dir .mypy_cache/client \
		--exclude 'toolcell/(configuration.py|integrations)' client
	@# A tool's modules import each other by bare name, so each folder is checked by itself,
	@# with the two folders whose modules other tools are also sent.
	for tool in $(TOOLS); do MYPYPATH=$$tool:$(IMAGES)/tools/files:$(IMAGES)/tools/run_python \
		$(BIN)/mypy $$tool*.py || exit 1; done
	MYPYPATH=$(IMAGES)/openapi:$(IMAGES)/tools/call_api $(BIN)/mypy $(IMAGES)/openapi/*.py

stubs:
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=client --grpc_python_out=client \
		--plugin=$(BIN)/protoc-gen-mypy --mypy_out=quiet:client \
		--plugin=$(BIN)/protoc-gen-mypy_grpc --mypy_grpc_out=quiet:client proto/toolcell/v1/*.proto
	$(BIN)/python scripts/remove_version_checks.py client/toolcell/v1
	$(BIN)/python -m grpc_tools.protoc -I$(RULES) -o$(RULES)/syntax_tree.binpb syntax_tree.proto
	$(BIN)/python scripts/generate_validate.py runtime/toolcell_runtime/contracts/protos/generated

docs: .venv/installed
	$(BIN)/python docs/generate.py

lock: .venv/installed
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --group dev --universal \
		--python-version 3.11 --no-header --no-annotate --output-file requirements.lock

wheel: .venv/installed
	$(BIN)/uv build --wheel
	$(BIN)/uv build --wheel --out-dir dist client

deploy-images: install
	$(BIN)/python deploy/build_images.py
