PYTHON ?= python3
LEROBOT_PYTHON ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test lint types docs compat bench gpu

install: $(VENV)/installed

$(VENV)/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps -e .
	touch $@

demo: install
	$(BIN)/python train.py recipe=demo

test: install
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -q

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy follows neither __path__ nor the wheel's layout, so it checks a tree of links shaped like the wheel.
types: install
	rm -rf .typing && mkdir -p .typing/canter
	cd .typing/canter && ln -s ../../canter/* ../../cfgs ../../agents ../../envs ../../buffers ../../utils .
	cd .typing && $(abspath $(BIN))/mypy --config-file ../pyproject.toml --cache-dir ../.mypy_cache \
		canter ../train.py $(addprefix ../,$(wildcard hydra_plugins/*))

docs: install
	$(BIN)/python -c "from canter.cfgs.help import reference_page; print(reference_page(), end='')" > docs/configuration.md

# Every extra in a new environment, then the tests on the oldest torch. ARGS=--help lists its parts.
compat:
	$(PYTHON) .ci/compat.py $(ARGS)

# About 40 minutes, on cores that do nothing else.
bench: install .venv-peers/installed .venv-lerobot/installed
	$(BIN)/python benchmarks/race.py .venv-peers/bin/python
	$(BIN)/python benchmarks/sac_loop.py .venv-peers/bin/python
	$(BIN)/python benchmarks/iqrl_update.py walker-walk
	$(BIN)/python benchmarks/iqrl_update.py dog-run
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/collecting.py
	$(BIN)/python benchmarks/imitation_speed.py .venv-lerobot/bin/python

.venv-peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet -r $<
	touch $@

.venv-lerobot/installed:
	$(LEROBOT_PYTHON) -m venv .venv-lerobot
	.venv-lerobot/bin/pip install --quiet 'lerobot[dataset,diffusion]==0.7.1'
	touch $@

# Under ten minutes. It goes on past a failure, and fails at the end.
gpu: install
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'This needs a GPU.'"
	status=0; \
	timeout 330 $(BIN)/python -m pytest -q -n 8 tests/test_graphs.py tests/test_gpu.py || status=1; \
	timeout 130 $(BIN)/python benchmarks/gpu.py || status=1; \
	timeout 130 $(BIN)/python benchmarks/iqrl_update.py walker-walk device=cuda || status=1; \
	exit $$status
