# systemd powers off while two volumes on network storage are mounted by hand, without _netdev: one
# on an NBD server, and one on a file system that systemd orders as it does NFS.
# after-network-shutdown.sh checks the result.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

# start_service NAME PROPERTY...: starts a service whose commands run when it stops.
start_service() {
    local properties=("${@:2}")
    systemd-run --unit "$1" --service-type oneshot --remain-after-exit --setenv PATH \
        "${properties[@]/#/--property=}" true
}

# attach_and_mount IMAGE COUNTER MOUNT_POINT
attach_and_mount() {
    local volume=("$1" --key-file /run/key --counter "$2") device
    sluicebox format "${volume[@]}" --size 32M --kdf-memory 1M --kdf-iterations 1
    device=$(sluicebox attach "${volume[@]}")
    mkfs.ext4 -q "$device"
    mount --mkdir "$device" "$3"
}

start_storage() {
    systemd-run --unit storage --service-type forking --property DefaultDependencies=no \
        --property Conflicts=umount.target --property 'Before=umount.target network.service' \
        --property RequiresMountsFor=/run/store \
        nbdkit --ipaddr 127.0.0.1 file /run/store/disk.img
}

mount_volumes() {
    mkfs.ext4 -q -E nodiscard,lazy_journal_init /dev/vdb
    mount --mkdir -o noinit_itable /dev/vdb /run/store
    cd /run/store || exit
    create_tree

    # Like NetworkManager, this has default dependencies, so it stops before the local mounts.
    busybox ip link set lo up
    start_service network Wants=network.target Before=network.target \
        StandardOutput=file:/run/store/servers-at-network-stop \
        "ExecStop=$(command -v sluicebox) status" "ExecStop=$(command -v busybox) ip link set lo down"

    truncate --size 96M disk.img
    start_storage
    attach_and_mount nbd://127.0.0.1 /run/store/counter /run/mnt

    mkdir extra
    mount --mkdir --bind -o _netdev extra /run/share
    attach_and_mount /run/share/shared.img /run/store/shared.counter /run/second
    cp -a tree /run/second

    # This service has no file open on the volume until well after the server's SIGTERM.
    start_service writer 'ExecStop=/bin/sleep 5' 'ExecStop=/bin/cp -a /run/store/tree /run/mnt'
}

start_systemd create_tree start_service attach_and_mount start_storage mount_volumes
