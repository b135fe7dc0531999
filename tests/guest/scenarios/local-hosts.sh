# The image is on XFS or btrfs and its server is killed, or it is on thin storage that fills up.
# shellcheck shell=bash source-path=SCRIPTDIR
source "${BASH_SOURCE[0]%/*}/storage-common.sh"

load_modules xfs btrfs
for file_system in xfs btrfs; do
    echo "== $file_system"
    host=$(create_loop_device "$file_system.raw" 320M)
    "mkfs.$file_system" -q "$host"
    mount "$host" /run/mnt
    format_volume /run/mnt/disk.img --size 16M
    start_server /run/mnt/disk.img
    run_qemu_io 'write -P 1 0 2M' flush 'write -P 2 4k 4k' flush
    kill_server
    umount /run/mnt
    mount "$host" /run/mnt
    start_server /run/mnt/disk.img
    run_qemu_io 'read -P 1 0 4k' 'read -P 2 4k 4k' 'read -P 1 8k 2040k'
    stop_server
    verify_volume /run/mnt/disk.img
    umount /run/mnt
done

# A loop device over a full tmpfs accepts a write into the page cache, and fails its write-back.
# The first sync after that is a client's flush in one round, and the server's own in the other.
# Exit status 6 would report the lost write as tampering.
mount -t tmpfs -o size=64M tmpfs /run/mnt
for first_sync in client server; do
    echo "== thin storage, synced first by the $first_sync"
    thin=$(create_loop_device "/run/mnt/$first_sync.raw" 128M)
    format_volume "$thin" --size 16M
    start_server "$thin"
    run_qemu_io 'write -P 1 0 1M' flush
    connect_nbd_device -block-size 4096
    fill_file_system /run/mnt
    write_unflushed 8M 1M
    [[ $first_sync == server ]] || assert_exit_status 1 sync /dev/nbd0
    blockdev --flushbufs "$thin"
    assert_exit_status 1 verify_volume "$thin"
    assert_output_matches 'syncing the image failed'
    assert_exit_status 1 sync /dev/nbd0
    disconnect_nbd_device
    kill_server

    rm /run/mnt/filler
    start_server "$thin"
    run_qemu_io 'read -P 1 0 1M' 'write -P 3 8M 1M' flush
    stop_server
    verify_volume "$thin"
done
