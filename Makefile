PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint install-check gpu-report gpu-kit

demo: $(VENV)/.demo
	$(BIN)/metafit-export build -o out/bundle
	$(BIN)/python -m tools.demo out

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile -m 'not slow'

# Full-size networks, the pose networks, Ray, Triton, and most builds of engines and in 8 bits.
test-slow: $(VENV)/.dev
	-$(MAKE) $(VENV)/.triton
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs the last commit outside the checkout, as a user would, and runs the main job.
install-check:
	PYTHON=$(PYTHON) bash tools/check_install.sh

# In the environment that you deploy with: it tests whatever is installed there.
# ARGS='--only job' runs one part.
gpu-report:
	$(PYTHON) -m tools.gpu_report $(ARGS)

# For a GPU machine with no network: packs small wheels and the pose networks into out/gpu-kit.
gpu-kit: $(VENV)/.demo
	$(BIN)/python -m tools.gpu_kit $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@

# NVIDIA's wheel holds a Triton that starts without a GPU. It pins NumPy 1, so it is only unpacked.
$(VENV)/.triton: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --upgrade --target $(VENV)/triton nvidia-pytriton==0.7.0
	touch $@
