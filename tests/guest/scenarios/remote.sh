# A mounted volume survives a crash of its remote storage, and the printed nbd-client line works with TLS.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

readonly IMAGE='nbd+unix:///?socket=back.sock'

# nbdkit caches writes in memory until a flush.
start_storage() {
    rm -f back.sock back.pid
    nbdkit -f -U back.sock -P back.pid --filter=cache file disk.img cache=writeback &
    storage=$!
    wait_until test -s back.pid
}

create_tree
truncate --size 96M disk.img
start_storage
format_volume "$IMAGE"
device=$(sluicebox attach "$IMAGE" "${OPEN[@]}")
mkfs.ext4 -q "$device"
mount -t ext4 "$device" /run/mnt
cp -a tree /run/mnt
kill -KILL "$storage"
assert_exit_status 137 wait "$storage"
umount /run/mnt &
unmounting=$!
start_storage
wait "$unmounting"
sluicebox detach "$IMAGE"
kill -KILL "$storage"

busybox ip link set lo up
sluicebox serve disk.img "${OPEN[@]}" --listen 127.0.0.1:0 --tls-certificates /run/test/pki >printed &
server=$!
wait_until grep -q nbd-client printed
eval "$(tail -n 1 printed)"
wait_until is_connected /dev/nbd0
mount -t ext4 /dev/nbd0 /run/mnt
assert_tree_matches_mount
umount /run/mnt
disconnect_nbd_device
stop_server
