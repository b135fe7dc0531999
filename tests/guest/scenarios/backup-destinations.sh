# A backup's destination is on the volume itself, or is frozen.
# shellcheck shell=bash source-path=SCRIPTDIR
source "${BASH_SOURCE[0]%/*}/storage-common.sh"

assert_backup_rejected() {
    assert_exit_status 1 sluicebox backup disk.img "$1"
    assert_output_matches "is stored on $device"
}

echo '== the volume itself'
format_volume disk.img --size 64M
device=$(sluicebox attach disk.img "${OPEN[@]}")
assert_backup_rejected "$device"
dmsetup create linear --table "0 $(blockdev --getsz "$device") linear $device 0"
assert_backup_rejected /dev/mapper/linear
dmsetup remove linear
mkfs.ext4 -q "$device"
mount "$device" /run/mnt
assert_backup_rejected /run/mnt/disk.bak
loop=$(create_loop_device /run/mnt/loop.raw 256M)
assert_backup_rejected "$loop"
losetup --detach "$loop"
assert "$(get_allocated_bytes /run/mnt/loop.raw) == 0"
diff <(ls -A /run/mnt) <(printf '%s\n' loop.raw lost+found)
umount /run/mnt
sluicebox detach "$device"

# A write to a frozen file system waits for the superblock's per-CPU semaphore.
is_blocked_by_freeze() {
    grep -qs percpu_rwsem /proc/"$1"/task/*/wchan
}

echo '== a frozen file system'
mkfs.ext4 -q -E nodiscard,lazy_journal_init /dev/vdb 1G
mount -o noinit_itable /dev/vdb /run/mnt
start_server disk.img
run_qemu_io 'write -P 1 0 1M' flush
sluicebox backup disk.img /run/mnt/disk.bak
run_qemu_io 'write -P 2 0 1M'
fsfreeze --freeze /run/mnt
sluicebox backup disk.img /run/mnt/disk.bak &
backup=$! blocked_server=$server
wait_until is_blocked_by_freeze "$blocked_server"
run_qemu_io 'write -P 3 1M 1M'
kill -TERM "$blocked_server"
wait_until flock --nonblock disk.img true
verify_volume disk.img
start_server disk.img
run_qemu_io 'read -P 2 0 1M' 'read -P 3 1M 1M'
is_blocked_by_freeze "$blocked_server"

fsfreeze --unfreeze /run/mnt
wait "$blocked_server"
assert_exit_status 1 wait "$backup"
sluicebox verify /run/mnt/disk.bak --no-counter "${OPEN[@]}"
sluicebox backup disk.img /run/mnt/disk.bak
stop_server
OPEN+=(--no-counter --read-only)
start_server /run/mnt/disk.bak
qemu-io -f raw --read-only -c 'read -P 2 0 1M' -c 'read -P 3 1M 1M' "$URI"
stop_server
