SHELL := bash
.DEFAULT_GOAL := help
.PHONY: help run demo test test-all lint tools build

export HOOKLATCH_TOOLS := $(CURDIR)/.tools
HOOKLATCH := $(or $(CARGO_TARGET_DIR),target)/debug/hooklatch
PLAYGROUND := .hooklatch
STREAM ?= nats

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-9s %s\n", $$1, $$2 }' Makefile

run: tools build ## Start hooklatch on private servers, show a short story, and keep serving; also STREAM=kafka
	@[ -e $(PLAYGROUND)/hooklatch.toml ] || $(HOOKLATCH) --config $(PLAYGROUND)/hooklatch.toml init >/dev/null
	@exec $(HOOKLATCH) --config $(PLAYGROUND)/hooklatch.toml dev --stream $(STREAM) --data $(PLAYGROUND)/on-$(STREAM) --demo

demo: tools build ## The same story on fresh data and free ports; fails if the outcome is wrong
	@scripts/demo.sh $(HOOKLATCH) --stream $(STREAM)

test: tools ## Run the tests, which start their own servers
	cargo test --locked --workspace

test-all: test ## Also test on Kafka (Java 17, Maven), the Python example and a generated effect
	@scripts/tools.sh .tools kafka python
	cargo test --locked --workspace --test it -- --ignored
	HOOKLATCH_TEST_STREAM=kafka cargo test --locked --workspace --test it -- core:: streams::

lint: ## Check formatting, and run the linters
	@scripts/tools.sh .tools rust shellcheck python
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	.tools/bin/shellcheck .ci/run scripts/*.sh
	.tools/python/bin/ruff check --no-cache --line-length 120 examples
	.tools/python/bin/ruff format --no-cache --line-length 120 --check examples/python-receiver
	.tools/python/bin/mypy --strict --cache-dir .tools/mypy examples/python-receiver

tools: ## Put PostgreSQL, NATS and Mailpit in .tools/bin, and Kafka where there is Maven
	@scripts/tools.sh .tools rust postgres nats mailpit $(if $(and $(filter tools,$(MAKECMDGOALS)),$(shell command -v mvn)),kafka)

build: tools
	cargo build --locked --workspace
