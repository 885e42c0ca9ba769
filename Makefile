SHELL := bash
.DEFAULT_GOAL := help
.PHONY: help run demo test test-all test-chart bench-admin bench-uploads lint tools build

export HOOKLATCH_TOOLS := $(CURDIR)/.tools
HOOKLATCH := $(or $(CARGO_TARGET_DIR),target)/debug/hooklatch
PLAYGROUND := .hooklatch
STREAM ?= nats

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' Makefile

run: tools build ## Start hooklatch on private servers, show a short story, and keep serving; also STREAM=kafka, TRACING=1
	@[ -e $(PLAYGROUND)/hooklatch.toml ] || $(HOOKLATCH) --config $(PLAYGROUND)/hooklatch.toml init >/dev/null
	@exec $(HOOKLATCH) --config $(PLAYGROUND)/hooklatch.toml dev --stream $(STREAM) $(if $(TRACING),--tracing) --data $(PLAYGROUND)/on-$(STREAM) --demo

demo: tools build ## The same story on fresh data and free ports; fails if the outcome is wrong
	@scripts/demo.sh $(HOOKLATCH) --stream $(STREAM)

test: tools ## Run the tests, which start their own servers
	cargo test --locked --workspace

test-all: test test-chart ## Also test on Kafka (Java 17, Maven), in Chromium, with Jaeger, and the chart and examples
	@scripts/tools.sh .tools kafka python chromium jaeger
	cargo test --locked --workspace --test it -- --ignored --skip benchmark
	HOOKLATCH_TEST_STREAM=kafka cargo test --locked --workspace --test it -- --include-ignored core:: streams:: operate::replays operate::traces recovery:: --skip case_51

test-chart: build ## Test the Helm chart on a real Kubernetes API server, and its alerts
	@scripts/tools.sh .tools python jaeger helm apiserver promtool
	cargo build --locked --workspace --bins --examples
	HOOKLATCH=$(HOOKLATCH) .tools/python/bin/pytest -q -p no:cacheprovider helm/tests

bench-admin: tools ## Time the admin API on a million events
	cargo test --locked --workspace --test it -- --ignored --nocapture benchmark_a_million_events

bench-uploads: build ## Measure the memory of ingress under 200 uploads of 25 MiB
	@scripts/measure-uploads.sh $(HOOKLATCH)

lint: ## Check formatting, and run the linters
	@scripts/tools.sh .tools rust shellcheck python biome
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	.tools/bin/shellcheck .ci/run scripts/*.sh helm/hooklatch/files/test.sh
	.tools/bin/biome ci --error-on-warnings services/admin/console
	.tools/python/bin/ruff check --no-cache --line-length 120 examples helm/tests
	.tools/python/bin/ruff format --no-cache --line-length 120 --check examples/python-receiver helm/tests
	.tools/python/bin/mypy --strict --cache-dir .tools/mypy examples/python-receiver

tools: ## Put PostgreSQL, NATS and Mailpit in .tools/bin, and Kafka where there is Maven
	@scripts/tools.sh .tools rust postgres nats mailpit $(if $(and $(filter tools,$(MAKECMDGOALS)),$(shell command -v mvn)),kafka)

build: tools
	cargo build --locked --workspace
