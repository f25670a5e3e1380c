#!/bin/sh
# Never starts the service: whether to profile a whole host is the operator's choice.
set -e

# The unit gets CAP_SYS_ADMIN only where it cannot work without. `check` probes only itself.
capabilities=$(sed -n 's/^CapabilityBoundingSet=CAP_/,+/p' /usr/lib/systemd/system/allocprof.service | tr -d '\n' | tr 'A-Z' 'a-z')
dropin=/etc/systemd/system/allocprof.service.d/sys-admin.conf
if [ ! -e "$dropin" ] && ! /usr/bin/setpriv --bounding-set "-all$capabilities" /usr/bin/allocprof check >/dev/null 2>&1; then
	mkdir -p "${dropin%/*}"
	ln -sf /usr/share/allocprof/systemd/sys-admin.conf "$dropin"
	echo "allocprof: its check fails here without CAP_SYS_ADMIN, so $dropin grants that to the service"
fi

if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
	systemctl try-restart allocprof.service || true
fi
