# Every target does its own set-up, inside this folder, and never uses your kubeconfig or cluster.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo demo-down test test-oldest e2e kind bench lint generate clean bytecode

demo: $(READY)
	@$(BIN)/python -m devtools.demo up $(if $(filter-out 0,$(KEEP)),--keep)

demo-down: $(READY)
	@$(BIN)/python -m devtools.demo down

# First the tests that need all the cores (pytest exits with 5 if ARGS picks none). The rest often wait, so they get
# more workers than there are cores.
define run_tests
$(BIN)/pytest -m alone $(1); alone=$$?; \
$(BIN)/pytest -m 'not alone' -n 4 --dist loadfile --no-loadscope-reorder $(1); rest=$$?; \
case $$alone$$rest in 00 | 05 | 50) ;; *) exit 1 ;; esac
endef

test: bytecode
	$(call run_tests,$(ARGS))

# The same, on the oldest Kubernetes that gpufence supports.
test-oldest: export KUBERNETES_VERSION = 1.30.3
test-oldest: bytecode
	$(call run_tests,tests/integration $(ARGS))

bench: $(READY)
	@$(BIN)/python -m devtools.bench $(ARGS)

e2e: $(READY)
	$(BIN)/python -m devtools.e2e $(ARGS)

kind: $(READY)
	deploy/kind/up.sh

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: $(READY)
	$(BIN)/python -m devtools.generate
	$(BIN)/python -m grpc_tools.protoc -Iagent --python_out=agent --pyi_out=agent \
		agent/gpufence_agent/sources/kubelet/pod_resources.proto
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. devtools/device_plugin/device_plugin.proto

clean: demo-down
	rm -rf .venv .cache

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile the source again.
bytecode: $(READY)
	@$(BIN)/python -m compileall -q core webhook agent pipelines cli devtools

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	@touch $@
