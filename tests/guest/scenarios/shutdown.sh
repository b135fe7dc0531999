# systemd powers off while a volume is mounted. after-shutdown.sh checks the result.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

attach_and_mount() {
    mkdir /run/store
    mkfs.ext4 -q -E nodiscard,lazy_journal_init /dev/vdb
    mount -o noinit_itable /dev/vdb /run/store
    cd /run/store || exit
    volume=(/run/store/disk.img --key-file /run/key --counter /run/store/counter)
    sluicebox format "${volume[@]}" --size 1G --kdf-memory 1M --kdf-iterations 1

    # As at the end of a login session, systemd kills whatever is left in the service.
    systemd-run --wait --quiet --property=StandardOutput=file:/run/device \
        --setenv=PATH="$PATH" "$(command -v sluicebox)" attach "${volume[@]}"
    mkfs.ext4 -q "$(</run/device)"
    mount "$(</run/device)" /run/mnt
    create_tree
    cp -a tree /run/mnt
}

start_systemd create_tree attach_and_mount
