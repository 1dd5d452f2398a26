# `make test TORCH=2.11.0` uses that release of torch, in a virtual environment of its own.
# CI runs `test` and `test-slow`. docs/architecture.md says what the other `test-` targets are for.
PYTHON ?= python3
TORCH ?=
ARGS ?=
VENV ?= .venv$(if $(TORCH),-$(TORCH))
# Tests start many interpreters, and each would compile torch's Python again.
RUN := PYTHONDONTWRITEBYTECODE= PATH="$(CURDIR)/$(VENV)/bin:$$PATH"
PYTEST := python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
READY := $(VENV)/.ready

TORCH_VERSIONS ?= 2.11.0 2.12.0 2.13.0 2.14.1
WHEELS ?= wheels

.PHONY: wheel demo test test-slow test-ptx test-recipes test-versions test-python3.10 test-python3.14 test-oldest test-asan lint bench bench-quick docs gpu-wheels gpu-check

demo: $(READY)
	$(RUN) python examples/demo.py

test: $(READY)
	$(RUN) python -m foreach_backend check --device cpu
	$(RUN) $(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(READY)
	$(RUN) $(PYTEST) -m slow $(ARGS)
	$(RUN) TYPED_DEVICE=1 $(PYTEST) -m cuda $(ARGS)

test-ptx: $(READY)
	$(RUN) RUN_PTX=1 $(PYTEST) $(ARGS)

test-recipes: $(READY)
	$(RUN) python -m pip install --quiet --requirement examples/trainers/requirements.txt
	$(RUN) python -m pytest tests/recipes $(ARGS)

test-versions:
	set -e; for version in $(TORCH_VERSIONS); do $(MAKE) test test-slow TORCH=$$version; done

test-python3.10 test-python3.14: test-%:
	$(MAKE) test test-slow PYTHON=$* VENV=.venv-$*

test-oldest: VENV := .venv-oldest
test-oldest:
	$(MAKE) $(VENV)/.ready TORCH=$(firstword $(TORCH_VERSIONS)) VENV=$(VENV)
	$(RUN) python -m pip install --quiet $$(sed -n '/^dependencies/{s/"torch[^"]*"//;s/^[^[]*//;s/>=/==/g;s/[][",]//g;p}' pyproject.toml)
	$(MAKE) test test-slow TORCH=$(firstword $(TORCH_VERSIONS)) VENV=$(VENV)

# The compiler is no part of a cache entry's name, so the instrumented runtime and kernels get a cache of their own.
# Two tests stop a kernel of the driver double midway, and ASan takes what that leaves on a fiber's stack for a fault.
test-asan: $(READY)
	CXX='g++ -fsanitize=address -fno-omit-frame-pointer' FOREACH_BACKEND_CACHE_DIR='$(CURDIR)/build/asan' \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONMALLOC=malloc \
	PYTEST_ADDOPTS='-k "not kernel_stops and not double_catches"' $(MAKE) test test-slow

lint: $(READY)
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	find csrc tests \( -name '*.h' -o -name '*.cpp' \) -print0 | $(RUN) xargs -0 clang-format --dry-run --Werror

bench: $(READY)
	$(RUN) python benchmarks/run.py $(ARGS)

bench-quick: $(READY)
	$(RUN) python benchmarks/run.py --quick $(ARGS)

docs: $(READY)
	$(RUN) python tools/op_table.py
	$(RUN) PYTHONPATH=tests python benchmarks/optimizer_table.py

# The wheel holds the runtime for the torch in $(VENV), or for each of RELEASES="2.11.0 2.14.1".
wheel: $(if $(RELEASES),,$(READY))
	set -e; for version in $(RELEASES); do $(MAKE) .venv-$$version/.ready TORCH=$$version; done
	$(PYTHON) tools/build_wheel.py $(or $(RELEASES:%=.venv-%/bin/python),$(VENV)/bin/python)

gpu-wheels:
	$(PYTHON) -m pip download --quiet --only-binary :all: --requirement tools/gpu_check.txt --dest '$(WHEELS)' $(ARGS)

gpu-check:
	$(PYTHON) tools/gpu_check.py --wheels '$(WHEELS)' $(ARGS)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(RUN) python -m pip install --quiet --no-compile 'torch$(if $(TORCH),==$(TORCH))' --editable '.[test,bench,lint]'
	touch $@
