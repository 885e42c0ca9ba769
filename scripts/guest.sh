#!/usr/bin/env bash
# Makes the guest for `make power-cut` in DIR/guest: a kernel, and a Debian disk that has PostgreSQL and
# DIR/bin/nats-server. It does nothing if they are there, and neither nats-server nor these scripts have changed.
set -euo pipefail

dir=$(cd "${1:?usage: guest.sh DIR}" && pwd)
guest=$dir/guest
init=$(dirname "$0")/guest-init.sh
nats=$dir/bin/nats-server

say() { echo "guest: $*" >&2; }
have() { command -v "$1" >/dev/null; }
fail() {
  say "$@"
  exit 1
}

[ -x "$nats" ] || fail "$nats is missing. Run: scripts/tools.sh $1 nats"
recipe=$(cat "$0" "$init" "$nats" | sha256sum)
if have qemu-system-x86_64 && [ "$(cat "$guest/recipe" 2>/dev/null)" = "$recipe" ]; then
  exit 0
fi

# shellcheck source=/dev/null
release=$(. /etc/os-release && [ "$ID" = debian ] && echo "$VERSION_CODENAME") || fail "Making the guest needs Debian."
[ "$(uname -m)" = x86_64 ] || fail "Making the guest needs an x86-64 machine, as it runs this machine's nats-server."
[ "$(id -u)" = 0 ] || fail "Making the guest needs root. Run this once: sudo $0 $1"

apt-get update -qq
if ! { have qemu-system-x86_64 && have debootstrap && have mke2fs; }; then
  say "installing QEMU and debootstrap from the system's packages"
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends qemu-system-x86 debootstrap e2fsprogs >&2
fi

say "making a Debian $release guest (a few minutes, once)"
root=$guest/root
rm -rf --one-file-system "$guest" && mkdir -p "$root" "$guest/kernel"
# Its mounts are in a namespace of their own, so none is left behind if it is interrupted.
unshare --mount debootstrap --variant=minbase --include=postgresql,iproute2,kmod "$release" "$root" \
  >"$guest/debootstrap.log" 2>&1 || fail "debootstrap failed. See $guest/debootstrap.log"

# The cloud kernel has NVMe and ext4 built in, so it needs no initrd. Installing its package would make one.
package=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2 }')
(cd "$guest/kernel" && apt-get download -qq -o APT::Sandbox::User=root "$package" && dpkg-deb --extract ./*.deb .)
mv "$guest"/kernel/boot/vmlinuz-* "$guest/vmlinuz"
mv "$(find "$guest/kernel" -type d -path '*/lib/modules')" "$root/usr/lib/"
chroot "$root" depmod "${package#linux-image-}"

install "$nats" "$root/usr/local/bin/nats-server"
install "$init" "$root/init"
# This is many times quicker here than under emulation.
chroot "$root" /bin/sh -ec '
  ln -s /usr/lib/postgresql/*/bin/postgres /usr/local/bin/
  install -d -o postgres /srv/postgres
  cd / && LC_ALL=C setpriv --reuid=postgres --regid=postgres --clear-groups /usr/lib/postgresql/*/bin/initdb \
    --username=hooklatch --auth=trust --encoding=UTF8 --no-locale --no-sync /srv/postgres >/dev/null'
# QEMU's forwarded connections come from this address.
echo 'host all hooklatch 10.0.2.2/32 trust' >>"$root/srv/postgres/pg_hba.conf"

rm -rf "$root"/var/{cache/apt,lib/apt,lib/postgresql/*} "$root"/usr/share/{doc,locale,man}
mke2fs -q -t ext4 -E lazy_itable_init=0 -d "$root" "$guest/disk" 2G >/dev/null
rm -rf --one-file-system "$root" "$guest/kernel"
echo "$recipe" >"$guest/recipe"
