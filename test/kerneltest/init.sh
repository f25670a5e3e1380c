#!/bin/busybox sh
# The guest's first process. verdict.go reads the lines that start with "guest:".
set -e
/bin/busybox mkdir -p /busybox /proc /sys /tmp /run /var/tmp
/bin/busybox --install -s /busybox
export PATH=/guest:/usr/bin:/usr/sbin:/busybox HOME=/tmp
export CI=1 ALLOCPROF=/guest/allocprof
chmod 1777 /tmp /var/tmp
# Tests name some programs by their usual paths.
for applet in /busybox/*; do [ -e "/usr/bin/${applet##*/}" ] || echo "$applet"; done | xargs sh -c 'cp -d "$@" /usr/bin' -
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup /sys/fs/cgroup
ip link set lo up
for module in /modules/*; do insmod "$module"; done
until [ -e /dev/vport0p1 ] || [ -e /dev/vport1p1 ]; do sleep 0.1; done
ln -s /dev/vport?p1 /dev/compiler

suite() {
  cd "$1"
  "$2" -test.v -test.timeout=0 -test.run "$3" </dev/null 2>&1 | cat || failed=1
}

set +e -o pipefail
trap 'reboot -f' EXIT
failed=0
allocprof check </dev/null | cat || failed=1
. /suites.sh
echo "guest: finished with status $failed"
