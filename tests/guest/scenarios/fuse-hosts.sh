# The image, an export or a backup is on a FUSE file system.
# shellcheck shell=bash source-path=SCRIPTDIR
source "${BASH_SOURCE[0]%/*}/storage-common.sh"

load_modules fuse

# nbdkit keeps every write in its cache until a flush, so killing it loses what was not fsynced.
echo '== direct_io'
format_volume disk.img --size 16M
nbdkit -f -U back.sock -P back.pid --filter=cache file disk.img cache=writeback &
storage=$!
wait_until test -s back.pid
mkdir branch
nbdfuse -P fuse.pid branch/disk.img --unix back.sock &
wait_until test -s fuse.pid
# mergerfs adds direct_io, so Linux rejects a shared mapping.
mergerfs -o cache.files=off "$PWD/branch" /run/mnt
assert_exit_status 1 xfs_io -c 'mmap 0 4096' /run/mnt/disk.img
assert_output_matches 'No such device'

# The server keeps the image open, so that no close flushes it in place of the fsync.
start_server /run/mnt/disk.img
run_qemu_io 'write -P 1 0 1M' flush
printf 'a second key' >second.key
sluicebox key add /run/mnt/disk.img --new-key-file second.key "${OPEN[@]}" "${KDF[@]}"
kill -KILL "$storage"
assert_exit_status 137 wait "$storage"
kill_server
umount /run/mnt
OPEN=(--key-file second.key)
start_server disk.img
run_qemu_io 'read -P 1 0 1M'
stop_server
OPEN=(--key-file /run/key)

echo '== exFAT'
device=$(create_loop_device exfat.raw 1G)
mkfs.exfat "$device" >/dev/null
mount.exfat-fuse "$device" /run/mnt
head -c 2M /dev/urandom >source.raw
format_volume /run/mnt/empty.img --size 4M
verify_volume /run/mnt/empty.img
sluicebox import source.raw /run/mnt/disk.img "${OPEN[@]}" "${KDF[@]}"
sluicebox export /run/mnt/disk.img /run/mnt/plain.raw "${OPEN[@]}"
cmp source.raw /run/mnt/plain.raw

# check_backup KIND [OPTION...]
check_backup() {
    assert_exit_status 0 sluicebox backup /run/mnt/disk.img /run/mnt/disk.bak "${OPEN[@]}" "${@:2}"
    assert_output_matches "\($1\)"
}
check_backup full
check_backup incremental
check_backup full --full
check_backup full --full --force
sluicebox export /run/mnt/disk.bak /run/mnt/plain.raw --force --no-counter "${OPEN[@]}"
cmp source.raw /run/mnt/plain.raw
diff <(ls -A /run/mnt) <(printf '%s\n' disk.bak disk.img empty.img plain.raw)
umount /run/mnt
fsck.exfat -n "$device"
