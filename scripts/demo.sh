#!/usr/bin/env bash
# Tells the story of `make run` in a temporary folder and on free ports, so it can run beside anything else.
set -euo pipefail

hooklatch=${1:?usage: demo.sh HOOKLATCH [ARGUMENT...]}
shift
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

"$hooklatch" --config "$folder/starter.toml" init >/dev/null
sed -E '/listen =/s/:[0-9]+"/:0"/' "$folder/starter.toml" >"$folder/hooklatch.toml"
"$hooklatch" --config "$folder/hooklatch.toml" dev --demo --exit "$@"
