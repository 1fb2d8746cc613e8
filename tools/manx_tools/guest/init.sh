#!/bin/sh
# The guest's first process. It serves a shell on one port and the rig on the other.
/bin/busybox --install -s /bin
export PATH=/bin
mkdir -p /proc /sys /dev /tmp /run /host /etc
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t tracefs tracefs /sys/kernel/tracing
ip link set lo up
for driver in /drivers/*.ko; do
    [ ! -e "$driver" ] || insmod "$driver"
done

port() {
    until name=$(grep -lsx "$1" /sys/class/virtio-ports/*/name); do sleep 0.1; done
    echo "/dev/$(basename "$(dirname "$name")")"
}

# A port can be open only once.
exec 3<>"$(port shell)" 4<>"$(port rig)"
# The rig polls, which on any other core would count as its Primary's work.
while :; do taskset 1 rig <&4 >&4 2>&4 3>&- 4>&-; done &
sh <&3 >&3 3>&- 4>&-
# A test may have left another system to boot.
[ ! -x /next-init ] || exec /next-init
poweroff -f
