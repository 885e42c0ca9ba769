#!/usr/bin/env bash
# Puts the programs that hooklatch is developed against in DIR/bin: tools.sh DIR NAME...
#
# A suitable program on PATH is linked; otherwise a pinned version comes from its makers, through the system's
# packages, conda-forge or its Go module. `hooklatch dev` carries a copy of this file, so it must stand alone.
set -euo pipefail

RUST_OLDEST=1.94
NATS_VERSION=2.14.8
NATS_OLDEST=2.10.23 # Earlier servers can lose a whole stream in a crash.
POSTGRES_VERSION=17
POSTGRES_OLDEST=14
PGBOUNCER_OLDEST=1.21 # Earlier ones cannot carry prepared statements.
PGBOUNCER_SUITE=trixie
MAILPIT_VERSION=1.29.5
MAILPIT_OLDEST=1.22
KAFKA_VERSION=4.1.1
RUFF_VERSION=0.17.8
MYPY_VERSION=2.5.0
JAEGER_VERSION=1.75.0
NODE_VERSION=24
NODE_OLDEST=22 # For Restate's SDK.
BIOME_VERSION=2.6.12
SHELLCHECK_VERSION=0.11.0
HELM_VERSION=4.2.0
KUBERNETES_VERSION=1.34.3
ETCD_VERSION=3.4.16
PROMTOOL_OLDEST=2.42

mkdir -p "${1:?usage: tools.sh DIR NAME...}/bin"
dir=$(cd "$1" && pwd)
bin=$dir/bin
shift

say() { echo "tools: $*" >&2; }
have() { command -v "$1" >/dev/null; }
fail() {
  say "$@"
  exit 1
}

# recent OLDEST COMMAND...: does the command run and print a version of at least OLDEST?
recent() {
  local oldest=$1 found
  shift
  found=$("$@" 2>/dev/null | grep -Eo '[0-9]+\.[0-9]+(\.[0-9]+)?' | sed -n 1p) || return 1
  [ "$(printf '%s\n' "$oldest" "$found" | sort -V | sed -n 1p)" = "$oldest" ]
}

# adopt NAME OLDEST ARGUMENT...: keeps the program in DIR/bin, or links the one on PATH, if it is recent enough.
adopt() {
  local name=$1 oldest=$2
  shift 2
  recent "$oldest" "$bin/$name" "$@" && return
  recent "$oldest" "$name" "$@" && ln -sf "$(command -v "$name")" "$bin/$name"
}

from_apt() {
  have apt-get && [ "$(id -u)" = 0 ] || return 1
  say "installing $* from the system's packages"
  apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >&2
}

# from_conda NAME VERSION: installs into DIR/NAME.
from_conda() {
  local conda
  for conda in micromamba mamba conda; do
    have "$conda" || continue
    say "installing $1 $2 from conda-forge"
    "$conda" create --quiet --yes --prefix "$dir/$1" --override-channels --channel conda-forge "$1=$2" >&2
    return
  done
  return 1
}

from_go() {
  say "building $1 (a few minutes, once)"
  GOBIN=$bin go install "$1"
}

# from_archive URL MEMBER: takes one program out of its makers' release archive.
from_archive() {
  have curl || return 1
  say "downloading $1"
  local unpacked
  unpacked=$(mktemp -d)
  curl --fail --silent --show-error --location "$1" | tar -xz -C "$unpacked" && mv "$unpacked/$2" "$bin/"
}

platform() {
  echo "$(uname -s | tr '[:upper:]' '[:lower:]')-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')"
}

link_postgres() {
  local folder
  for folder in "$bin" "$(dirname "$(command -v postgres || echo /)")" "$dir/postgresql/bin" \
    /usr/lib/postgresql/*/bin /usr/pgsql-*/bin /opt/homebrew/opt/postgresql*/bin; do
    if [ -x "$folder/initdb" ] && recent "$POSTGRES_OLDEST" "$folder/postgres" --version; then
      [ "$folder" = "$bin" ] || ln -sf "$folder/postgres" "$folder/initdb" "$bin/"
      return
    fi
  done
  return 1
}

# Only a check: a compiler is too large and too personal to install unasked.
get_rust() {
  have cc || fail "A C compiler is missing. Install it: sudo apt-get install build-essential, or xcode-select --install."
  pkg-config --exists openssl 2>/dev/null || have brew || from_apt pkg-config libssl-dev ||
    fail "OpenSSL's headers are missing. Install them: sudo apt-get install pkg-config libssl-dev."
  recent "$RUST_OLDEST" cargo --version ||
    fail "Rust $RUST_OLDEST or later is missing. Install it from https://rustup.rs, or run: rustup update stable"
}

get_postgres() {
  link_postgres && return
  from_conda postgresql "$POSTGRES_VERSION" && link_postgres && return
  from_apt postgresql && link_postgres && return
  fail "PostgreSQL $POSTGRES_OLDEST or later is missing. Install it (sudo apt-get install postgresql," \
    "sudo dnf install postgresql-server, or brew install postgresql@$POSTGRES_VERSION), or install micromamba."
}

# conda-forge has none, Debian 12's is too old, and Debian 13's needs a newer C library. So this builds Debian 13's source,
# with package lists of its own that leave the system's as they are.
get_pgbouncer() {
  PATH=$PATH:/usr/sbin adopt pgbouncer "$PGBOUNCER_OLDEST" --version && return
  local work=$dir/pgbouncer keys=/usr/share/keyrings/debian-archive-keyring.gpg
  { [ -e "$keys" ] && { { have dpkg-source && pkg-config --exists libevent; } ||
    from_apt dpkg-dev libevent-dev; }; } ||
    fail "PgBouncer $PGBOUNCER_OLDEST or later is missing. Install it (brew install pgbouncer), or what building it needs:" \
      "sudo apt-get install debian-archive-keyring dpkg-dev libevent-dev."
  say "building PgBouncer from the source in Debian $PGBOUNCER_SUITE"
  rm -rf "$work" && mkdir -p "$work/lists/partial"
  echo "deb-src [signed-by=$keys] http://deb.debian.org/debian $PGBOUNCER_SUITE main" >"$work/sources.list"
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work")
  (cd "$work" && "${apt[@]}" update && "${apt[@]}" source pgbouncer && cd pgbouncer-*/ &&
    ./configure --without-cares CFLAGS=-O0 && make -j2 pgbouncer && mv pgbouncer "$bin/") >"$work/log" 2>&1 ||
    fail "PgBouncer did not build: $(tail -n 20 "$work/log")"
  rm -rf "$work"
}

get_nats() {
  adopt nats-server "$NATS_OLDEST" --version && return
  if have go; then
    from_go "github.com/nats-io/nats-server/v2@v$NATS_VERSION" && return
    fail "nats-server did not build. It needs Go 1.26 or later (https://go.dev/dl), or GOTOOLCHAIN=auto."
  fi
  local name
  name=nats-server-v$NATS_VERSION-$(platform)
  from_archive "https://github.com/nats-io/nats-server/releases/download/v$NATS_VERSION/$name.tar.gz" \
    "$name/nats-server" && return
  fail "nats-server $NATS_OLDEST or later is missing. Install Go (https://go.dev/dl) or curl, and try again."
}

get_mailpit() {
  adopt mailpit "$MAILPIT_OLDEST" version --no-release-check && return
  from_conda mailpit "$MAILPIT_VERSION" && ln -sf "$dir/mailpit/bin/mailpit" "$bin/" && return
  # Not its Go module: the web interface needs a separate build with Node.
  from_archive "https://github.com/axllent/mailpit/releases/download/v$MAILPIT_VERSION/mailpit-$(platform).tar.gz" \
    mailpit && return
  fail "Mailpit is missing. Install micromamba or curl and try again, or see https://mailpit.axllent.org/docs/install."
}

# Apache publishes the broker on Maven Central. `kafka-java CLASS ARGUMENT...` runs one of its programs.
get_kafka() {
  [ -x "$bin/kafka-java" ] && [ -e "$dir/kafka/kafka_2.13-$KAFKA_VERSION.jar" ] && return
  if ! { have mvn && recent 17 java --version; } && ! from_apt default-jre-headless maven; then
    fail "Kafka needs Java 17 or later and Maven. Install them: sudo apt-get install default-jre-headless maven."
  fi
  say "resolving Apache Kafka $KAFKA_VERSION with Maven"
  rm -rf "$dir/kafka" && mkdir "$dir/kafka"
  cat >"$dir/kafka/pom.xml" <<POM
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>hooklatch</groupId><artifactId>kafka-broker</artifactId><version>1</version>
  <dependencies>
    <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>$KAFKA_VERSION</version></dependency>
    <dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version></dependency>
    <dependency><groupId>org.apache.logging.log4j</groupId><artifactId>log4j-core</artifactId><version>2.24.3</version></dependency>
  </dependencies>
</project>
POM
  mvn --batch-mode --quiet --file "$dir/kafka/pom.xml" dependency:copy-dependencies \
    -DincludeScope=runtime -DoutputDirectory=. >&2
  # These options favour a quick start over peak speed.
  printf '#!/bin/sh\nexec java -Xmx512m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -cp "%s/kafka/*" "$@"\n' "$dir" >"$bin/kafka-java"
  chmod +x "$bin/kafka-java"
}

# For the example receiver, the chart's tests, and checking both.
get_python() {
  local root packages=("ruff==$RUFF_VERSION" "mypy==$MYPY_VERSION")
  root=$(dirname "$0")/..
  packages+=(-r "$root/examples/python-receiver/requirements.txt" -r "$root/helm/tests/requirements.txt")
  [ -x "$dir/python/bin/pip" ] || python3 -m venv "$dir/python" || { from_apt python3-venv && python3 -m venv "$dir/python"; } ||
    fail "Python 3 is missing. Install it: sudo apt-get install python3-venv."
  "$dir/python/bin/pip" install --quiet --disable-pip-version-check "${packages[@]}" >&2
}

# Jaeger 2, built from its module. That has no web interface but a placeholder, so a release on PATH comes first.
get_jaeger() {
  [ -x "$bin/jaeger" ] && return
  have jaeger && ln -sf "$(command -v jaeger)" "$bin/" && return
  have go || fail "Jaeger is missing. Install Go (https://go.dev/dl), or put Jaeger 2 on PATH."
  say "building Jaeger $JAEGER_VERSION (several minutes, once)"
  rm -rf "$dir/jaeger" && mkdir "$dir/jaeger"
  # Its go.mod has a `replace`, which `go install` refuses.
  (cd "$dir/jaeger" && go mod init tools && go get -tool "github.com/jaegertracing/jaeger/cmd/jaeger@v$JAEGER_VERSION" &&
    go build -gcflags=all='-N -l' -ldflags=-w -o "$bin/jaeger" github.com/jaegertracing/jaeger/cmd/jaeger) 2>&1 | sed '/^go: /d' >&2
}

get_chromium() {
  { have chromium && have chromedriver; } || from_apt chromium chromium-driver ||
    fail "Chromium and its driver are missing. Install them: sudo apt-get install chromium chromium-driver."
  ln -sf "$(command -v chromium)" "$(command -v chromedriver)" "$bin/"
}

# For the console's linter and the benchmark's rivals. Building hooklatch needs no Node.
get_npm() {
  have npm || from_apt npm || fail "npm is missing. Install it: sudo apt-get install npm."
}

get_node() {
  adopt node "$NODE_OLDEST" --version && return
  from_conda nodejs "$NODE_VERSION" && ln -sf "$dir/nodejs/bin/node" "$bin/" && return
  fail "Node $NODE_OLDEST or later is missing. Install micromamba and try again, or see https://nodejs.org/en/download."
}

get_biome() {
  recent "$BIOME_VERSION" "$bin/biome" --version && return
  get_npm
  npm install --silent --no-audit --no-fund --no-update-notifier --prefix "$dir/biome" "@biomejs/biome@$BIOME_VERSION" >&2
  ln -sf "$dir/biome/node_modules/.bin/biome" "$bin/"
}

get_shellcheck() {
  adopt shellcheck 0.9 --version && return
  from_conda shellcheck "$SHELLCHECK_VERSION" && ln -sf "$dir/shellcheck/bin/shellcheck" "$bin/" && return
  from_apt shellcheck && adopt shellcheck 0.9 --version && return
  fail "ShellCheck is missing. Install it: sudo apt-get install shellcheck, or brew install shellcheck."
}

get_helm() {
  adopt helm 4.0 version --short && return
  from_conda kubernetes-helm "$HELM_VERSION" && ln -sf "$dir/kubernetes-helm/bin/helm" "$bin/" && return
  fail "Helm 4 is missing. Install micromamba and try again, or see https://helm.sh/docs/intro/install."
}

# The API server and its store. The chart's tests need no more of Kubernetes.
get_apiserver() {
  adopt etcd 3.4 --version || { from_conda etcd "$ETCD_VERSION" && ln -sf "$dir/etcd/bin/etcd" "$bin/"; } ||
    fail "etcd is missing. Install micromamba and try again, or: sudo apt-get install etcd-server."
  adopt kube-apiserver 1.31 --version && return
  from_conda kubernetes-server "$KUBERNETES_VERSION" && ln -sf "$dir/kubernetes-server/bin/kube-apiserver" "$bin/" && return
  fail "kube-apiserver is missing. Install micromamba and try again, or see https://kubernetes.io/releases/download."
}

# Unpacked from Debian's package, as installing that would start a server.
get_promtool() {
  adopt promtool "$PROMTOOL_OLDEST" --version && return
  have apt-get || fail "promtool is missing. It comes with Prometheus: https://prometheus.io/download."
  say "taking promtool from the system's package of Prometheus"
  local unpacked
  unpacked=$(mktemp -d)
  (cd "$unpacked" && { apt-get download -qq prometheus || { apt-get update -qq && apt-get download -qq prometheus; }; })
  dpkg-deb --extract "$unpacked"/*.deb "$unpacked"
  [ ! -e "$unpacked/usr/bin/promtool" ] || mv "$unpacked/usr/bin/promtool" "$bin/"
  rm -rf "$unpacked"
  # Later releases of Debian package it apart.
  adopt promtool "$PROMTOOL_OLDEST" --version || { from_apt promtool && adopt promtool "$PROMTOOL_OLDEST" --version; } ||
    fail "promtool is missing. Install it: sudo apt-get install promtool."
}

for name in "$@"; do
  "get_$name"
done
