PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test lint types docs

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
