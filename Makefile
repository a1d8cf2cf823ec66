PYTHON ?= python3
BIN := .venv/bin
LIGHT_EXTRAS := atari,box2d,cloud,offline,pandas,pettingzoo,plot,sb3,tensorboard,video,viewer
# The tests that lean most on other libraries.
ON_LOWEST := tests/format_1 --ignore tests/format_1/test_programs.py tests/tools tests/store/offline tests/store/environments \
	tests/store/format \
	$(addprefix tests/store/,test_opening.py test_record.py test_values.py writing/test_writers.py) \
	$(addprefix tests/sampler/,gather priorities selections test_contract.py test_hindsight.py test_mix.py) \
	$(addprefix tests/trainers/,config run/test_reporting.py) \
	$(addprefix tests/trainers/adapters/,test_pettingzoo.py test_sb3.py test_sb3_hindsight.py test_sb3_priorities.py test_turns.py)

.PHONY: install demo docs test test-docs test-slow test-durability test-ray test-viewer test-lowest test-install lint bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[all,dev]'
	touch $@ .venv/installed-core .venv/installed-docs

.venv/installed-core: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/installed-docs: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[docs]'
	touch $@ .venv/installed-core

demo: .venv/installed-core
	$(BIN)/replaystore train examples/cartpole_dqn.yaml run_dir=runs/demo
	$(BIN)/replaystore info runs/demo/store

docs: .venv/installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# Where Python is told to write no bytecode, each process that a test starts would compile the source again.
test: install
	$(BIN)/python -m compileall -q store sampler trainers tools
	$(BIN)/pytest -q -n 2 --dist worksteal

test-slow: install
	$(BIN)/pytest -q -m slow

test-docs: install
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow tests/test_manual.py tests/test_typed_pages.py tests/test_site.py

test-durability: install
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow tests/store --ignore tests/store/offline tests/test_together.py \
		$(addprefix tests/sampler/,test_machine.py feeding/test_shared_epochs.py) \
		$(addprefix tests/trainers/,collection/test_processes.py distributed/test_serving.py) \
		$(addprefix tests/trainers/run/,recovery test_dead_ends.py test_resume.py)

test-ray: install
	$(BIN)/pytest -q -m slow $(addprefix tests/trainers/,adapters/test_rllib.py::test_rllib distributed/test_ray.py::test_shards_on_two_nodes)

test-viewer: install
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow tests/tools/viewer

.venv-lowest/installed: pyproject.toml constraints.txt .ci/lowest.py
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) .ci/lowest.py > .venv-lowest/lowest.txt
	.venv-lowest/bin/pip install -q -c constraints.txt -c .venv-lowest/lowest.txt -e '.[$(LIGHT_EXTRAS),test]'
	touch $@

# Two versions of Numba would overwrite each other's compiled kernels, so this one keeps its own.
test-lowest: .venv-lowest/installed
	NUMBA_CACHE_DIR='$(CURDIR)/.venv-lowest/kernels' .venv-lowest/bin/pytest -q -n 2 --dist worksteal $(ON_LOWEST)

# With no extras, from a wheel that is built from the sdist, and then from the last commit's git URL.
test-install:
	rm -rf build/dist
	$(PYTHON) -m venv --clear .venv-bare
	.venv-bare/bin/pip install -q build
	.venv-bare/bin/python -m build --quiet --outdir build/dist .
	.venv-bare/bin/pip install -q -c constraints.txt build/dist/*.whl
	.venv-bare/bin/python -I tests/installed.py
	.venv-bare/bin/pip install -q --no-deps --force-reinstall 'git+file://$(CURDIR)'
	.venv-bare/bin/python -I tests/installed.py

.venv-peers/installed: benchmarks/peer-requirements.txt
	test -x .venv-peers/bin/python || $(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -r $<
	touch $@

bench: install .venv-peers/installed
	$(BIN)/python benchmarks/peers.py --peer-python .venv-peers/bin/python

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff check --preview --select PLC2701 store sampler trainers tools
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy -p replaystore
