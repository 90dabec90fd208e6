VERSION := $(shell cat .python-version)
# The interpreter that .python-version names, else python3. The second is looked up from /, because
# inside this directory pyenv's python3 fails if the named version is missing.
PRINT_PATH := -c "import sys; print(sys.executable)"
PYTHON ?= $(shell python$(VERSION) $(PRINT_PATH) 2>/dev/null || (cd / && python3 $(PRINT_PATH)))
BIN := .venv/bin
SYSTEM := $(shell uname -sm)
TORCH_CPU := $(shell grep '^torch==' constraints.txt)+cpu
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
PINS ?= -c constraints.txt

HAS_EXTRAS := $(BIN)/python -c "import sys; sys.exit(sys.version_info >= (3, 15))"
REPORT_EXTRAS := $(HAS_EXTRAS) || echo "Left out the extras phiflow, record and ray, and the tests \
that need them: h5py and ray have no wheel for Python 3.15. Python $(VERSION) has all of them."

.PHONY: install demo test constraints

install: .venv/installed
	@$(REPORT_EXTRAS)

demo: .venv/installed-core
	$(BIN)/burgers-rl demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist worksteal
	@$(REPORT_EXTRAS)

# PyPI's torch for Linux brings gigabytes of CUDA, which is of no use without NVIDIA's driver. So
# look for the CPU build first: among pip's own sources, then on PyTorch's index.
.venv/installed-core: pyproject.toml constraints.txt .python-version
ifeq ($(SYSTEM),Darwin x86_64)
	$(error PyTorch publishes no current wheel for Intel Macs; see docs/installing.md)
endif
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 14) or sys.exit('burgers-rl needs Python \
	$(VERSION) or later, not ' + sys.version.split()[0] + '; choose one with PYTHON=PATH')"
	@# A .venv of another interpreter cannot be updated in place.
	@[ "$$($(BIN)/python -V 2>/dev/null)" = "$$($(PYTHON) -V)" ] || $(PYTHON) -m venv --clear .venv
ifeq ($(firstword $(SYSTEM))$(shell command -v nvidia-smi),Linux)
	$(BIN)/pip install -q --no-deps $(TORCH_CPU) 2>/dev/null \
	  || $(BIN)/pip install --no-deps --retries 1 --index-url $(TORCH_INDEX) $(PINS) torch 2>/dev/null \
	  || echo "Found no CPU build of torch, so taking PyPI's, with CUDA." >&2
endif
	$(BIN)/pip install -q $(PINS) -e .
	touch $@

.venv/installed: .venv/installed-core
	if $(HAS_EXTRAS); then $(BIN)/pip install -q $(PINS) -e ".[phiflow,record]"; fi
	touch $@

.venv/installed-dev: .venv/installed-core
	$(BIN)/pip install -q $(PINS) -e ".[dev]"
	touch $@

# Pin what .venv holds now. Each platform picks its own build of torch, with its CUDA libraries.
constraints:
	$(BIN)/pip freeze --exclude-editable | grep -Ev '^(cuda-|nvidia-|triton=)' | sed 's/+.*//' \
	  > constraints.txt
