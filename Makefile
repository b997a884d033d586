# make demo      run three models, eager and compiled
# make test      run the C++ and Python tests; PYTEST_ARGS="-k pickle" picks Python tests
# make lint      run the formatters' checks, the linters and the type checker
# make format    reformat the code
# make bench     race eager, Inductor and TorchScript; BENCH_ARGS="--group small" picks workloads
# make bench-jobs    time whole jobs on real libraries; JOBS_ARGS="serving --threads 2" picks some
# make bench-decoding  race a language model with llama.cpp; DECODING_ARGS="int8" picks a type
# make bench-sweep   time each heavy operator beside PyTorch's; SWEEP_ARGS="conv3d" picks some
# make bench-types   measure the type functions' coverage and cost
# make counts    check the workloads' correctness and counts; make counts-update accepts a change
# make build     only build; afterwards `.venv/bin/python` can import slipstream
# make debug     build with assertions and symbols; see docs/debugging.md
# make sanitize  run the guard, parity and tool tests under AddressSanitizer and UBSan
# make fuzz      compare 20,000 random programs with eager; FUZZ_ARGS="--seed 7" repeats a run
# make fuzz-files    load 100,000 changed files under the sanitizers
# make test-samples  compare with eager on all of PyTorch's samples of its operators and modules
# make test-libraries  compare with eager on real code of Pyro, diffusers and other libraries
# make test-types    compare the type functions with eager on all samples of their operators
# make test-install  install by each route into a new environment, and run the README's example
# make test-matrix   run the Python tests on every supported CPython; it needs micromamba
#
# Each target installs what it needs into a virtual environment. Another PYTHON= or TORCH= gets an
# environment and a build folder of its own. VENV= names an environment to use, or to create.

PYTHON = python3
TORCH = 2.13.0
JOBS = $(shell getconf _NPROCESSORS_ONLN)
BUILD_TYPE = Release

# Each version of CPython, and the release of PyTorch that is tested with it.
MATRIX = 3.11 3.12 3.13 3.14
TORCH_3.11 = 2.13.0
TORCH_3.12 = 2.13.0
TORCH_3.13 = 2.14.1
TORCH_3.14 = 2.14.1

ifeq ($(origin PYTHON) $(origin TORCH),file file)
VENV = .venv
else
VENV := .venv-$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')-torch-$(TORCH)
endif

SUFFIX_Debug = -debug
SUFFIX_Sanitize = -sanitize
BUILD = build/$(patsubst .%,%,$(notdir $(abspath $(VENV))))$(SUFFIX_$(BUILD_TYPE))
BIN = $(abspath $(VENV))/bin
PIP = "$(BIN)/python" -m pip install --quiet --no-compile
CONFIGURE = "$(BIN)/cmake" -S . -G Ninja -DCMAKE_MAKE_PROGRAM="$(BIN)/ninja" \
	-DPython_EXECUTABLE="$(BIN)/python" -DCMAKE_BUILD_TYPE=$(BUILD_TYPE) -DSLIPSTREAM_TESTS=ON
NINJA = "$(BIN)/ninja" -C $(BUILD) -j $(JOBS)
RUN = $(RUNTIME_$(BUILD_TYPE)) PYTHONPATH="$(abspath $(BUILD))/python" "$(BIN)/python"
CONDA_CREATE = micromamba create --yes --quiet --override-channels -c conda-forge --prefix
GDB_ENV = $(abspath $(VENV))/gdb
NATIVE_SOURCES = $(shell find benchmarks examples src tests -name '*.cpp' -o -name '*.c' -o -name '*.h')
HAS = $(VENV)/.has

# Python itself is not instrumented. So the sanitiser's library must be loaded first, with the C++
# library whose exceptions it intercepts, and objects must come from malloc. Python and PyTorch
# leave much allocated at exit, so leaks are not reported.
RUNTIME_Sanitize = PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0$(ASAN_MORE) \
	UBSAN_OPTIONS=print_stacktrace=1 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) libstdc++.so.6"
SANITIZED_TESTS = tests/cpython tests/guards tests/parity

.PHONY: demo test test-cpp test-python test-matrix lint lint-cpp lint-python format bench build
.PHONY: bench-decoding bench-jobs bench-sweep bench-types test-types test-install test-libraries test-samples fuzz fuzz-files mutate-files counts counts-update debug sanitize type-checks clean
.NOTPARALLEL:

demo: build $(HAS)-demo
	$(RUN) examples/demo.py

test: test-cpp test-python

test-cpp: $(BUILD)/build.ninja
	$(NINJA)
	$(BUILD)/tests/cpp/slipstream_tests

test-python: type-checks $(HAS)-test $(HAS)-gdb
	PATH="$$PATH:$(GDB_ENV)/bin" $(RUN) -m pytest -q $(PYTEST_ARGS)

test-samples: build $(HAS)-test
	$(RUN) tests/samples.py $(SAMPLES_ARGS)

test-libraries: build $(HAS)-test $(HAS)-libraries
	$(RUN) -m pytest -q tests/libraries.py $(PYTEST_ARGS)

test-types: type-checks $(HAS)-test
	$(RUN) tests/ops/type_samples.py --all --variations 5000

# Each run has a new seed, which it prints. A program may ask for more memory than there is.
fuzz: ASAN_MORE = :allocator_may_return_null=1:max_allocation_size_mb=1024
fuzz: build $(HAS)-test
	cd tests && $(RUN) -m fuzz --seed $$(date +%s) --count 20000 --threads 1,1,1,2 $(FUZZ_ARGS)

fuzz-files:
	$(MAKE) mutate-files BUILD_TYPE=Sanitize

mutate-files: ASAN_MORE = :allocator_may_return_null=1:max_allocation_size_mb=1024
mutate-files: build $(HAS)-test
	cd tests && $(RUN) -m saved.mutate --seed $$(date +%s) --count 100000 $(FUZZ_ARGS)

test-install:
	$(PYTHON) tests/installs.py --torch $(TORCH) $(INSTALL_ARGS)

test-matrix:
	$(MAKE) --keep-going $(addprefix test-python-,$(MATRIX))

# VENV_3.12= and its like name an environment to use. Where conda-forge has no CPU build of that
# PyTorch for that Python, it comes from PyPI.
test-python-3.%: MATRIX_VENV = $(or $(VENV_3.$*),.venv-conda-3.$*-torch-$(TORCH_3.$*))
test-python-3.%:
	test -x "$(MATRIX_VENV)/bin/python" || \
		$(CONDA_CREATE) "$(abspath $(MATRIX_VENV))" python=3.$* pip 'pytorch=$(TORCH_3.$*)=cpu*' || \
		$(CONDA_CREATE) "$(abspath $(MATRIX_VENV))" python=3.$* pip
	$(MAKE) test-python VENV="$(MATRIX_VENV)" TORCH=$(TORCH_3.$*)

# A report ends the process, and pytest would lose what it had captured of that.
sanitize:
	$(MAKE) test-python BUILD_TYPE=Sanitize PYTEST_ARGS='--capture=sys $(SANITIZED_TESTS) $(PYTEST_ARGS)'

debug:
	$(MAKE) build BUILD_TYPE=Debug
	@echo 'To use it: PYTHONPATH=$(BUILD)$(SUFFIX_Debug)/python gdb --args $(VENV)/bin/python SCRIPT'

bench: build $(HAS)-bench
	$(RUN) benchmarks/race.py --csv build/race.csv --chart build/race.svg $(BENCH_ARGS)

bench-jobs: build $(HAS)-jobs $(if $(findstring --vs,$(JOBS_ARGS)),$(HAS)-peers)
	$(RUN) benchmarks/jobs/run.py --csv build/jobs.csv $(JOBS_ARGS)
	$(RUN) benchmarks/chart.py build/jobs.csv build/jobs.svg

bench-decoding: build $(HAS)-llama
	$(RUN) benchmarks/decoding.py $(DECODING_ARGS)

bench-sweep: build
	$(RUN) benchmarks/sweep.py $(SWEEP_ARGS)

bench-types: type-checks $(HAS)-jobs
	$(RUN) benchmarks/type_functions.py

counts: build $(HAS)-demo
	$(RUN) benchmarks/counts.py

counts-update: build $(HAS)-demo
	$(RUN) benchmarks/counts.py --update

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
	ln -sf "$$($(CXX) -print-file-name=include/omp.h)" $(BUILD)-tidy/omp.h
	"$(BIN)/python" "$(BIN)/run-clang-tidy.py" -clang-tidy-binary "$(BIN)/clang-tidy" \
		-config-file .clang-tidy -p $(BUILD)-tidy -j $(JOBS) -quiet -hide-progress \
		-extra-arg=-idirafter"$(abspath $(BUILD))-tidy"

format: $(HAS)-lint
	"$(BIN)/ruff" check --select I --fix .
	"$(BIN)/ruff" format .
	@"$(BIN)/clang-format" -i $(NATIVE_SOURCES)

build: $(BUILD)/build.ninja
	$(NINJA) _core

type-checks: $(BUILD)/build.ninja
	$(NINJA) _core type_checks

clean:
	rm -rf build

$(BUILD)/build.ninja: $(HAS)-torch-$(TORCH) | $(HAS)-build
	$(CONFIGURE) -B $(BUILD)
ifeq ($(BUILD_TYPE),Release)
	echo "$(abspath $(BUILD))/python" > \
		"$$("$(BIN)/python" -c 'import site; print(site.getsitepackages()[0])')/slipstream-dev.pth"
endif

$(HAS)-torch-$(TORCH):
	test -x "$(BIN)/python" || $(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1' torch==$(TORCH)
	rm -f $(HAS)-torch-*
	touch $@

# PyPI has no gdb. With neither it nor micromamba, the tests that drive it are skipped.
$(HAS)-gdb: | $(HAS)-torch-$(TORCH)
	if command -v gdb >/dev/null; then touch $@; \
	elif command -v micromamba >/dev/null; then $(CONDA_CREATE) "$(GDB_ENV)" gdb && touch $@; fi

# One of the dependency groups in pyproject.toml.
$(addprefix $(HAS)-,bench build demo jobs libraries llama peers test lint): $(HAS)-%: pyproject.toml | $(HAS)-torch-$(TORCH)
	$(PIP) --group $*
	touch $@
