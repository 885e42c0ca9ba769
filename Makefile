SHELL := bash
.DEFAULT_GOAL := help
.PHONY: help run demo test test-all test-model test-chart test-chaos chaos power-cut fuzz bench bench-marks bench-admin bench-uploads lint tools build build-proof build-fuzz rivals

export HOOKLATCH_TOOLS := $(CURDIR)/.tools
TARGET := $(or $(CARGO_TARGET_DIR),target)
HOOKLATCH := $(TARGET)/debug/hooklatch
PLAYGROUND := .hooklatch
STREAM ?= nats
FUZZ_SECONDS ?= 3600
HOST = $(shell rustc --print host-tuple)

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' Makefile

run: tools build ## Start hooklatch on private servers, show a short story, and keep serving; also STREAM=kafka, TRACING=1
	@[ -e $(PLAYGROUND)/hooklatch.toml ] || $(HOOKLATCH) --config $(PLAYGROUND)/hooklatch.toml init >/dev/null
	@exec $(HOOKLATCH) --config $(PLAYGROUND)/hooklatch.toml dev --stream $(STREAM) $(if $(TRACING),--tracing) --data $(PLAYGROUND)/on-$(STREAM) --demo

demo: tools build ## The same story on fresh data and free ports; fails if the outcome is wrong
	@scripts/demo.sh $(HOOKLATCH) --stream $(STREAM)

test: tools ## Run the tests, which start their own servers
	cargo test --locked --workspace

test-all: test test-chart test-chaos ## Also test on Kafka, in Chromium, with Jaeger, the chart, the examples and a short crash campaign
	@scripts/tools.sh .tools kafka python chromium jaeger pgbouncer
	cargo test --locked --workspace --test it -- --ignored --skip benchmark
	HOOKLATCH_TEST_STREAM=kafka cargo test --locked --workspace --test it -- --include-ignored core:: streams:: operate::replays operate::traces recovery:: production::restores workflows::chains workflows::publish workflows::waits --skip benchmark --skip case_51 --skip streams::managed --skip a_slow_consumer

test-model: tools ## The model test at length: ten million commands in memory, and a thousand lives on PostgreSQL; also MODEL_SEED=2
	MODEL_STEPS=10000000 MODEL_LIVES=1000 cargo test --locked --release -p hooklatch-model -- --nocapture

test-chart: build ## Test the Helm chart on a real Kubernetes API server, and its alerts
	@scripts/tools.sh .tools python jaeger helm apiserver promtool
	cargo build --locked --workspace --bins --examples
	HOOKLATCH=$(HOOKLATCH) .tools/python/bin/pytest -q -p no:cacheprovider helm/tests

test-chaos: tools ## A short crash campaign on each broker, and five with a guard turned off, which must be noticed
	@scripts/tools.sh .tools kafka
	cargo build --locked --workspace --bins --examples
	$(TARGET)/debug/examples/chaos $(HOOKLATCH) --under $(TARGET) --runs 1 --deliveries 10000 --faults 62 --rate 300
	$(TARGET)/debug/examples/chaos $(HOOKLATCH) --under $(TARGET) --streams nats --disable claim,fence,position,sending,marks

chaos: build-proof ## The crash campaign: 3 million deliveries and 1,500 faults on each broker; also ARGS='--help'
	$(TARGET)/release/examples/chaos $(TARGET)/release/hooklatch --under $(TARGET) $(ARGS)

power-cut: tools ## Cut the power of PostgreSQL and NATS in a guest, with syncs on and off; needs Debian and root; also ARGS='--help'
	@scripts/guest.sh .tools
	cargo build --locked --workspace --bins --example power-cut
	$(TARGET)/debug/examples/power-cut $(HOOKLATCH) --under $(TARGET) $(ARGS)

fuzz: build-fuzz ## Fuzz the parsers for an hour in all; also FUZZ_SECONDS=60, FUZZ_TARGETS='json form'
	@proof/fuzz/run.sh $(TARGET)/fuzz/$(HOST)/release/examples/fuzz $(TARGET)/fuzz/runs $(FUZZ_SECONDS) $(FUZZ_TARGETS)

bench: build-proof rivals ## Compare speed with a Node inbox, Restate and DBOS; also ARGS='--help'
	@scripts/tools.sh .tools node
	PATH="$(HOOKLATCH_TOOLS)/bin:$$PATH" scripts/loopback-only.sh $(TARGET)/release/examples/bench $(TARGET)/release/hooklatch --under $(TARGET) $(ARGS)

# Only a build with the machine's debug assertions can turn marks off. It is moved, so that nobody takes it for a release.
bench-marks: tools ## Measure what marks cost an unrepeatable effect
	cargo build --locked --release -p hooklatch -p hooklatch-proof --bin hooklatch --example bench \
		--config profile.release.package.hooklatch-machine.debug-assertions=true
	mv $(TARGET)/release/hooklatch $(TARGET)/release/hooklatch-with-switches
	$(TARGET)/release/examples/bench $(TARGET)/release/hooklatch-with-switches --under $(TARGET) --trials marks $(ARGS)

bench-admin: tools ## Time the admin API on a million events
	cargo test --locked --workspace --test it -- --ignored --nocapture benchmark_a_million_events

bench-uploads: build ## Measure the memory of ingress under 200 uploads of 25 MiB
	@scripts/measure-uploads.sh $(HOOKLATCH)

lint: rivals ## Check formatting, and run the linters
	@scripts/tools.sh .tools rust shellcheck python biome
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	.tools/bin/shellcheck .ci/run scripts/*.sh proof/fuzz/run.sh helm/hooklatch/files/test.sh
	.tools/bin/biome ci --error-on-warnings services/admin/console proof/rivals/src
	.tools/python/bin/ruff check --no-cache --line-length 120 examples helm/tests services/cli/tests/fixtures
	.tools/python/bin/ruff format --no-cache --line-length 120 --check examples/python-receiver helm/tests services/cli/tests/fixtures
	.tools/python/bin/mypy --strict --cache-dir .tools/mypy examples/python-receiver services/cli/tests/fixtures/format-1/record.py

tools: ## Put PostgreSQL, NATS and Mailpit in .tools/bin, and Kafka where there is Maven
	@scripts/tools.sh .tools rust postgres nats mailpit $(if $(and $(filter tools,$(MAKECMDGOALS)),$(shell command -v mvn)),kafka)

build: tools
	cargo build --locked --workspace

build-proof: tools
	@scripts/tools.sh .tools kafka
	cargo build --locked --release -p hooklatch -p hooklatch-proof --bin hooklatch --example bench --example chaos

# These are cargo-fuzz's flags for coverage, which the stable compiler has. `--target` keeps them from build scripts.
build-fuzz:
	RUSTFLAGS="-Copt-level=2 -Cdebug-assertions -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
	-Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
	-Cllvm-args=-sanitizer-coverage-trace-compares" \
	cargo build --locked --release -p hooklatch-fuzz --example fuzz --features libfuzzer --target $(HOST) --target-dir $(TARGET)/fuzz

# Compiling them is also their type check.
rivals:
	@scripts/tools.sh .tools npm
	cd proof/rivals && npm ci --silent && npx tsc
