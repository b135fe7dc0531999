# The image is on an NFS server that fills up. The guest's own kernel is that server.
# shellcheck shell=bash source-path=SCRIPTDIR
source "${BASH_SOURCE[0]%/*}/storage-common.sh"

readonly EXPORT=/run/export

# Exports $EXPORT as the NFSv4 root. The cache entries are those that rpc.mountd would write.
start_nfs_server() {
    # NFSEXP_FSID, NFSEXP_NOSUBTREECHECK and NFSEXP_INSECURE_PORT.
    local flags=$((0x2000 | 0x400 | 0x2)) expiry=$((EPOCHSECONDS + 86400))
    mount -t nfsd nfsd /proc/fs/nfsd
    echo "nfsd 127.0.0.1 $expiry guest" >/proc/net/rpc/auth.unix.ip/channel
    echo "guest $EXPORT $expiry $flags 65534 65534 0" >/proc/net/rpc/nfsd.export/channel
    printf 'guest 1 \\x00000000 %s %s\n' "$expiry" "$EXPORT" >/proc/net/rpc/nfsd.fh/channel
    echo '-3 +4' >/proc/fs/nfsd/versions
    # The minimum. No file can be opened during the grace period.
    echo 10 | tee /proc/fs/nfsd/nfsv4{lease,grace}time >/dev/null
    echo 2 >/proc/fs/nfsd/threads
}

mount_nfs() {
    mount --internal-only -t nfs4 -o vers=4.1,addr=127.0.0.1,clientaddr=127.0.0.1 127.0.0.1:/ /run/mnt
}

# NFS reports the first write's write-back error to the second write, and not to the next fdatasync.
check_full_nfs_server() {
    start_server /run/mnt/disk.img
    run_qemu_io 'write -P 1 0 1M' flush
    connect_nbd_device -block-size 4096
    fill_file_system "$EXPORT"
    write_unflushed 8M 64k
    sync
    assert_exit_status 1 write_unflushed 9M 64k
    assert_exit_status 1 sync /dev/nbd0
    assert_exit_status 1 sync /dev/nbd0
    disconnect_nbd_device
    kill -TERM "$server"
    assert_exit_status 1 wait "$server"

    rm "$EXPORT/filler"
    umount /run/mnt
    mount_nfs
    start_server /run/mnt/disk.img
    run_qemu_io 'read -P 1 0 1M' 'write -P 4 8M 2M' flush
    kill_server
    umount /run/mnt
    mount_nfs
    start_server /run/mnt/disk.img
    run_qemu_io 'read -P 1 0 1M' 'read -P 4 8M 2M'
    stop_server
}

busybox ip link set lo up
mkdir "$EXPORT"
mount -t tmpfs -o size=128M tmpfs "$EXPORT"

echo '== NFS'
load_modules nfsd nfsv4
start_nfs_server
mount_nfs
format_volume /run/mnt/disk.img --size 16M
check_full_nfs_server
verify_volume /run/mnt/disk.img
rm /run/mnt/disk.img

echo '== LUKS on NFS'
truncate --size 18M /run/mnt/disk.img
cryptsetup luksFormat /run/mnt/disk.img /run/key --batch-mode --type luks1 --pbkdf-force-iterations 1000
OPEN=(--luks --key-file /run/key)
check_full_nfs_server
