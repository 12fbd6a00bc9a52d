# Every target sets up what it needs in .venv. PYTHON, 3.11 or later, is used only to make that.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SHARED ?= ../shared
MACHINE ?= $(SHARED)/gpu-machine.txt
REPORT ?= build/gpu-check

# The prompt reaches the script through the environment, unexpanded, so that no character in it means anything
# to make or to the shell.
PROMPT ?= The quickest way to learn a language is
unexport PROMPT
export GPT2_PROMPT := $(value PROMPT)

.PHONY: demo test lint fuzz fuzz-inputs gpt2 gpt2-jax bench-compile gpu-kit gpu-check clean

demo: $(VENV)/.with-base
	$(BIN)/hlocc compile samples/softmax.hlo --emit hlo
	$(BIN)/hlocc run samples/softmax.hlo --device reference -o $(VENV)/softmax.npz
	$(BIN)/hlocc run samples/softmax.hlo --expect $(VENV)/softmax.npz
	$(BIN)/hlocc run samples/dense_relu.hlo --profile

test: $(VENV)/.with-dev
	$(BIN)/pytest -q -n auto

lint: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

fuzz: $(VENV)/.with-dev
	$(BIN)/python -m tests.fuzz.modules --minutes 20

fuzz-inputs: $(VENV)/.with-dev
	$(BIN)/python -m tests.fuzz.inputs --count 100000

# XLA_PYTHON, if given, is a Python with JAX for CUDA: see docs/internals/compile-time.md.
bench-compile: $(VENV)/.with-sass
	$(BIN)/python -m benchmarks.compile_time --shared "$(SHARED)" $(if $(XLA_PYTHON),--xla-python "$(XLA_PYTHON)")

gpt2: $(VENV)/.with-gpt2
	@$(BIN)/python -m samples.gpt2.generate -- "$$GPT2_PROMPT"

gpt2-jax: $(VENV)/.with-gpt2 $(VENV)/.with-jax
	@$(BIN)/python -m samples.gpt2.generate --jax -- "$$GPT2_PROMPT"

# docs/internals/gpu-kit.md has the FLAGS of both.
gpu-kit: $(VENV)/.with-dev
	$(BIN)/python -m scripts.gpu_kit.build build/gpu-kit --shared "$(SHARED)" --machine "$(MACHINE)" $(FLAGS)

gpu-check: $(VENV)/.with-dev $(VENV)/.with-libraries $(VENV)/.with-nccl
	$(BIN)/python -m scripts.gpu_kit --shared "$(SHARED)" --report "$(REPORT)" $(FLAGS)

clean:
	rm -rf $(VENV) build dist

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.exit('hlocc needs Python 3.11 or later: make PYTHON=...' if sys.version_info < (3, 11) else 0)"
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".$(if $(filter-out base,$*),[$*])"
	@touch $@
