# The file system that holds the image can neither allocate ahead nor punch holes.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

mount -t ramfs ramfs /run/mnt
head -c 8192 /dev/urandom >/run/mnt/probe
assert_exit_status 1 fallocate --length 1M /run/mnt/probe
assert_exit_status 1 fallocate --punch-hole --length 4096 /run/mnt/probe

format_volume /run/mnt/disk.img --size 64M
start_server /run/mnt/disk.img
run_qemu_io 'write -P 1 0 8M' flush 'discard 1M 2M' 'write -z 4M 1M' 'write -P 2 5000 100' flush
stop_server
start_server /run/mnt/disk.img
run_qemu_io 'read -P 1 0 5000' 'read -P 2 5000 100' 'read -P 0 1M 2M' 'read -P 1 3M 1M' 'read -P 0 4M 1M'
# The extents that the trim freed still hold old ciphertext.
run_qemu_io 'write -P 3 32M 4k' flush 'read -P 3 32M 4k' 'read -P 0 32772k 1M'
# FAST_ZERO with NO_HOLE would have to write the zeros, so it fails and changes nothing.
assert_exit_status 1 run_qemu_io 'write -z -n 3M 1M'
assert_output_matches 'Operation not supported'
run_qemu_io 'read -P 1 3M 1M' 'write -z -n -u 3M 1M' 'read -P 0 3M 1M'
stop_server
verify_volume /run/mnt/disk.img

rm /run/mnt/disk.img
format_volume /run/mnt/disk.img --size 16M --preallocate
assert "$(get_allocated_bytes /run/mnt/disk.img) >= 16 << 20"
