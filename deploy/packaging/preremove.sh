#!/bin/sh
set -e

# For a removal, as against an upgrade, dpkg passes "remove" and rpm passes 0.
case "$1" in remove | 0) ;; *) exit 0 ;; esac

if [ -d /run/systemd/system ]; then
	systemctl disable --now allocprof.service || true
fi
dropin=/etc/systemd/system/allocprof.service.d/sys-admin.conf
if [ -L "$dropin" ]; then
	rm "$dropin"
	rmdir "${dropin%/*}" 2>/dev/null || true
fi
