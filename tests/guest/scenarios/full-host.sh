# The file system that holds the image fills up.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

truncate --size 256M host.raw
mkfs.ext4 -q -b 4096 -m 0 host.raw
mount -o loop host.raw /run/mnt
format_volume /run/mnt/disk.img --size 1G
start_server /run/mnt/disk.img
run_qemu_io 'write -P 1 0 8M' flush

fill_host() {
    fallocate --length 1G "/run/mnt/$1" 2>/dev/null || true
    assert_exit_status 1 dd if=/dev/zero of="/run/mnt/$1.rest" bs=4k status=none
}

# Leave 3 MiB free, so that the space runs out in the middle of a write.
fallocate --length 3M /run/mnt/spare
fill_host filler
rm /run/mnt/spare
sync -f /run/mnt
assert_exit_status 1 sluicebox mirror add /run/mnt/disk.img hc-256
assert_output_matches 'second copy takes 8.00 MiB'
assert_exit_status 1 run_qemu_io 'write -P 2 100M 64M'
assert_output_matches 'No space left'
run_qemu_io flush 'read -P 1 0 8M' 'discard 0 1M' flush 'read -P 0 0 1M'

# A restart needs no free space either.
fill_host more
stop_server
start_server /run/mnt/disk.img
run_qemu_io 'read -P 0 0 1M' 'read -P 1 1M 7M'

rm /run/mnt/{filler,more}*
sync -f /run/mnt
run_qemu_io 'write -P 3 100M 32M' flush
stop_server
start_server /run/mnt/disk.img
run_qemu_io 'read -P 1 1M 7M' 'read -P 3 100M 32M'
stop_server
verify_volume /run/mnt/disk.img
