#!/usr/bin/env bash
# What `helm test` runs. It needs only bash, so it runs in hooklatch's own image.
set -euo pipefail

# expect HOST:PORT PATH PATTERN: waits up to a minute for an answer that matches.
expect() {
  local answer deadline=$((SECONDS + 60))
  # shellcheck disable=SC2053 # The pattern is a glob.
  until answer=$(get "$1" "$2" 2>&1) && [[ $answer == $3 ]]; do
    if ((SECONDS >= deadline)); then
      printf 'FAILED %s%s\n%s\n' "$1" "$2" "$answer"
      exit 1
    fi
    sleep 1
  done
  echo "ok $1$2"
}

get() {
  exec 3<>"/dev/tcp/${1%:*}/${1##*:}" || return
  printf 'GET %s HTTP/1.0\r\nHost: %s\r\n\r\n' "$2" "$1" >&3
  cat <&3
}

for monitor in ${MONITORS:?}; do
  expect "$monitor" /readyz 'HTTP/1.? 200 *'
done

# A source that ingress lacks would give 404. A GET causes nothing, so this is safe in production.
for source in ${SOURCES:?}; do
  expect "${INGRESS:?}" "/hooks/$source" 'HTTP/1.? 405 *'
done

if [ -n "${MAILBOX:-}" ]; then
  id=$(date +%s)x$RANDOM
  hooklatch send --source billing --fresh --url "http://$INGRESS" - <<JSON
{"id": "evt_$id", "type": "invoice.paid", "created": 0, "livemode": false, "data": {"object": {"id": "in_$id",
 "customer": "cus_$id", "customer_email": "$id@example.com", "amount_paid": 1500, "currency": "usd"}}}
JSON
  expect "$MAILBOX" "/api/v1/search?query=$id" "*$id@example.com*"
fi
