#!/usr/bin/env bash
# Peak memory of one ingress process under 200 concurrent uploads of 25 MiB: measure-uploads.sh HOOKLATCH
# Needs Linux, curl and openssl. Fails above 512 MiB.
set -euo pipefail

hooklatch=$(realpath "${1:?usage: measure-uploads.sh HOOKLATCH}")
folder=$(mktemp -d)
trap 'jobs -p | xargs -r kill; wait; rm -rf "$folder"' EXIT
cd "$folder"

# wait_for PID FILE PATTERN: prints the pattern's first match once the process has written it.
wait_for() {
  until grep -Eo -m 1 "$3" "$2"; do
    kill -0 "$1"
    sleep 0.1
  done
}

settings='environment = "measure"
ingress.listen = "127.0.0.1:0"
sources.billing = { provider = "stripe", secrets = ["secret"] }'
echo "$settings" >hooklatch.toml
"$hooklatch" dev >dev.log 2>&1 &
printf '%s\nstream.url = "%s"\n' "$settings" "$(wait_for $! dev.log 'nats://[0-9.:]+')" >ingress.toml

# Random text, so that compression saves little.
{
  printf '{"id":"evt_1","padding":"'
  head -c $(((25 * 1024 * 1024 - 28) * 3 / 4)) /dev/urandom | base64 -w 0
  printf '"}'
} >body.json

for secret in secret wrong; do
  "$hooklatch" --config ingress.toml serve ingress >"$secret.log" 2>&1 &
  ingress=$!
  address=$(wait_for $ingress "$secret.log" '127\.0\.0\.1:[0-9]+')
  time=$(date +%s)
  digest=$(printf '%s.' "$time" | cat - body.json | openssl dgst -sha256 -hmac "$secret" -r | cut -d ' ' -f 1)

  echo "Signed with \"$secret\", three rounds:"
  for _ in 1 2 3; do
    curl --silent --no-progress-meter --noproxy '*' --parallel --parallel-immediate --parallel-max 200 --max-time 120 \
      --header "Stripe-Signature: t=$time,v1=$digest" --header 'Expect:' --request POST --upload-file body.json \
      --write-out '%{http_code}\n' "http://$address/hooks/billing?[1-200]" || true
  done | sort | uniq -c
  peak=$(awk '/VmHWM/ { print int($2 / 1024) }' "/proc/$ingress/status")
  echo "  peak resident memory: $peak MiB"
  kill $ingress && wait $ingress
  [ "$peak" -lt 512 ]
done
