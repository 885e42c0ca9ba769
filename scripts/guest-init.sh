#!/bin/bash
# The first process of the guest that guest.sh makes. It runs PostgreSQL and NATS, which log to the console.
#
# The kernel passes these two from its command line as environment variables:
#   postgres_syncs=on|off   PostgreSQL's `fsync`
#   nats_syncs=on|off       `sync_interval: always`, or NATS's default of two minutes
set -eu
export PATH=/usr/local/bin:/usr/sbin:/usr/bin LC_ALL=C
: "${postgres_syncs:?}" "${nats_syncs:?}"

mount -t proc proc /proc
mount -t sysfs sys /sys
mountpoint -q /dev || mount -t devtmpfs dev /dev
mkdir -p /dev/shm
mount -t tmpfs shm /dev/shm
mount -t tmpfs run /run

# QEMU forwards its ports to this address. There is no default route.
address=10.0.2.15
modprobe -a virtio_pci virtio_net
ip link set lo up
ip address add "$address/24" dev eth0
ip link set eth0 up

interval=
[ "$nats_syncs" = off ] || interval='sync_interval: always'
cat >/run/nats.conf <<CONF
listen: $address:4222
max_payload: 32MB
jetstream {
  store_dir: /srv/nats
  $interval
}
CONF
nats-server --config /run/nats.conf &

# After a power cut, the process ID in this file may belong to another process.
rm -f /srv/postgres/postmaster.pid
setpriv --reuid=postgres --regid=postgres --clear-groups postgres -D /srv/postgres -h "$address" -k '' \
  -c "fsync=$postgres_syncs" -c jit=off -c recovery_init_sync_method=syncfs &

# If either server ends, so does this script. The kernel then panics, and QEMU exits.
wait -n
