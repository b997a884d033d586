# make demo      run three models, eager and compiled
# make test      run the C++ and Python tests; PYTEST_ARGS="-k pickle" picks Python tests
# make lint      run the formatters' checks, the linters and the type checker
# make format    reformat the code
# make bench     race eager, Inductor and TorchScript; BENCH_ARGS="--group small" picks workloads
# make build     only build; afterwards `.venv/bin/python` can import slipstream
#
# Each target installs what it needs into a virtual environment. Another PYTHON= or TORCH= gets an
# environment and a build folder of its own. VENV= names an environment to use, or to create.

PYTHON = python3
TORCH = 2.13.0
JOBS = $(shell getconf _NPROCESSORS_ONLN)

ifeq ($(origin PYTHON) $(origin TORCH),file file)
VENV = .venv
else
VENV := .venv-$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')-torch-$(TORCH)
endif

BUILD = build/$(patsubst .%,%,$(notdir $(abspath $(VENV))))
BIN = $(abspath $(VENV))/bin
PIP = "$(BIN)/python" -m pip install --quiet --no-compile
CONFIGURE = "$(BIN)/cmake" -S . -G Ninja -DCMAKE_MAKE_PROGRAM="$(BIN)/ninja" \
	-DPython_EXECUTABLE="$(BIN)/python" -DSLIPSTREAM_TESTS=ON
NINJA = "$(BIN)/ninja" -C $(BUILD) -j $(JOBS)
RUN = PYTHONPATH="$(abspath $(BUILD))/python" "$(BIN)/python"
NATIVE_SOURCES = $(shell find src tests -name '*.cpp' -o -name '*.c' -o -name '*.h')
HAS = $(VENV)/.has

.PHONY: demo test test-cpp test-python lint lint-cpp lint-python format bench build clean
.NOTPARALLEL:

demo: build $(HAS)-demo
	$(RUN) examples/demo.py

test: test-cpp test-python

test-cpp: $(BUILD)/build.ninja
	$(NINJA)
	$(BUILD)/tests/cpp/slipstream_tests

test-python: build $(HAS)-test
	$(RUN) -m pytest -q $(PYTEST_ARGS)

bench: build $(HAS)-demo
	$(RUN) benchmarks/race.py $(BENCH_ARGS)

lint: lint-python lint-cpp

lint-python: $(HAS)-lint
	"$(BIN)/ruff" format --check .
	"$(BIN)/ruff" check .
	"$(BIN)/mypy"

# clang-tidy cannot read GCC's precompiled headers, so it gets compile commands without them.
# It has no omp.h of its own, and borrows the compiler's.
lint-cpp: $(HAS)-lint $(HAS)-build
	@"$(BIN)/clang-format" --dry-run --Werror $(NATIVE_SOURCES)
	$(CONFIGURE) -B $(BUILD)-tidy -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON --log-level=WARNING
	"$(BIN)/python" "$(BIN)/run-clang-tidy.py" -clang-tidy-binary "$(BIN)/clang-tidy" \
		-p $(BUILD)-tidy -j $(JOBS) -quiet -hide-progress \
		-extra-arg=-idirafter$$($(CXX) -print-file-name=include)

format: $(HAS)-lint
	"$(BIN)/ruff" check --select I --fix .
	"$(BIN)/ruff" format .
	@"$(BIN)/clang-format" -i $(NATIVE_SOURCES)

build: $(BUILD)/build.ninja
	$(NINJA) _core

clean:
	rm -rf build

$(BUILD)/build.ninja: $(HAS)-torch-$(TORCH) | $(HAS)-build
	$(CONFIGURE) -B $(BUILD)
	echo "$(abspath $(BUILD))/python" > \
		"$$("$(BIN)/python" -c 'import site; print(site.getsitepackages()[0])')/slipstream-dev.pth"

$(HAS)-torch-$(TORCH):
	test -x "$(BIN)/python" || $(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1' torch==$(TORCH)
	rm -f $(HAS)-torch-*
	touch $@

# One of the dependency groups in pyproject.toml.
$(addprefix $(HAS)-,build demo test lint): $(HAS)-%: pyproject.toml | $(HAS)-torch-$(TORCH)
	$(PIP) --group $*
	touch $@
