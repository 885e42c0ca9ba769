#!/usr/bin/env bash
# Runs a command in a network namespace that has nothing but loopback: loopback-only.sh COMMAND...
set -euo pipefail

# Any other user needs a user namespace for that, and keeps its own ID in it, since PostgreSQL refuses root.
user=()
[ "$(id -u)" = 0 ] || user=(--map-current-user --keep-caps)
export PATH=$PATH:/usr/sbin:/sbin
exec unshare --net "${user[@]}" sh -c 'ip link set lo up && exec "$@"' sh "$@"
