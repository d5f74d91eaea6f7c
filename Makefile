# Each target installs what it needs into .venv first.
BIN := .venv/bin
EXTRAS ?= lerobot metaworld pusht transformers
M ?= babyai
KILLS ?= 40
SEED ?= 0
B ?= loader
# A thread that waits for work must sleep, and not spin on a core that another test could use.
SHARING_CORES := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1
OLDEST := fit checkpoints resuming stopping ranks guards method_state identity growing_data stored
OLDEST += wandb hardware reading formats lab_formats zarr depth caching converting editing hub
OLDEST += lerobot_faults malformed_data data_check data_command data_parsers scaling training_on_data babyai command compare

.PHONY: help setup demo test dev cells lint export lab learn chaos slurm-test gpu-check bench
.PHONY: browser-test manual-test wheel-test git-test test-oldest outputs site

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /make \1\t/p' Makefile | expand -t 18

setup: ## only install; add extras with EXTRAS="lab libero"
	@scripts/setup.sh $(EXTRAS)
	@scripts/system_packages.sh

demo: setup ## collect data, train BabyAI's four learning rules, and write a report
	@$(BIN)/robowb demo

test: dev ## every check that CI runs
	@scripts/system_packages.sh
	@$(BIN)/python -m compileall -q robowb
	@$(MAKE) --no-print-directory --jobs 2 --output-sync lint cells
	@# Tests often wait for a process, so three of them keep two cores busy.
	$(SHARING_CORES) $(BIN)/pytest -n 3 --dist loadgroup

test-oldest: setup ## the engine, the data layer and the demo on the lowest versions that are allowed
	$(SHARING_CORES) scripts/oldest.sh -n 3 --dist loadgroup --without-extras $(OLDEST:%=tests/test_%.py)

dev:
	@scripts/setup.sh dev imagecodecs lerobot metaworld peers peft pusht reacher transformers wan

cells: dev ## only the library notebooks' own cells
	$(SHARING_CORES) XDG_STATE_HOME="$(CURDIR)/.venv/state" $(BIN)/nbdev-test --n-workers 2

lint: dev ## only the static checks, and that robowb/ is a fresh export
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/python scripts/check_export.py
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

export: dev ## format the notebooks, and generate robowb/ from them
	$(BIN)/ruff format
	$(BIN)/python scripts/check_export.py --write

lab: ## open the welcome notebook in JupyterLab; as root, add FLAGS=--allow-root
	@scripts/setup.sh lab $(EXTRAS)
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter lab --LabApp.default_url=/lab/tree/nbs/welcome.ipynb $(FLAGS)

learn: setup ## train method M over seeds with its controls, and check its required figures
	@$(BIN)/python scripts/learn.py $(M)

chaos: setup ## kill a run KILLS times at random moments, and check that it ends on the same bits
	@$(BIN)/python scripts/chaos.py --kills $(KILLS) --seed $(SEED)

slurm-test: dev ## the tests of Slurm jobs, beside a Slurm of their own; needs root
	scripts/with_slurm.sh $(BIN)/pytest -m slurm

browser-test: dev ## JupyterLab and the reports in Chromium; leaves its pictures in screenshots/
	@scripts/setup.sh browser
	$(BIN)/pytest -m browser tests/test_browser.py tests/test_viewer.py

manual-test: dev ## run the examples of the README and the manual; PAGE=training for one page
	$(SHARING_CORES) $(BIN)/pytest -n 3 -m manual tests/test_examples.py -k "$(PAGE)"

outputs: dev ## run the tutorials and training notebooks, and store their outputs; N=babyai for one
	$(SHARING_CORES) $(BIN)/python scripts/refresh_outputs.py $(N)

wheel-test: setup ## install a built wheel outside this folder, and use it as a stranger would
	scripts/try_install.sh wheel

git-test: setup ## the same from the last commit, by its git URL
	scripts/try_install.sh git

site: dev ## build the manual and the notebooks into _docs/, with nbdev and Quarto
	scripts/with_quarto.sh $(BIN)/python scripts/build_site.py

gpu-check: dev ## the CUDA tests, each method's reference model and the loop's speed, in one table
	@$(BIN)/python scripts/gpu_check.py

bench: setup ## run benchmarks/B.py beside its peer; the last line is JSON
	@scripts/setup.sh peers
	@$(BIN)/python benchmarks/$(B).py
