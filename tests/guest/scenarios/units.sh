# systemd boots with the packaged units and the manual's fstab line, and powers off while the volume
# is mounted, and a second one that was mounted by hand. after-shutdown.sh checks the result.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

check_after_boot() {
    journalctl --no-pager --unit 'sluicebox*'
    [[ $(journalctl) != *'ordering cycle'* && $(findmnt -no SOURCE /run/mnt) == /dev/nbd* ]]
    local server
    server=$(systemctl show --property MainPID --value sluicebox@run-store-disk.img)
    grep -xP 'CapEff:\t0*1004000' "/proc/$server/status"
    grep -xP 'Seccomp:\t2' "/proc/$server/status"
    # PF_MEMALLOC_NOIO, which PR_SET_IO_FLUSHER sets.
    (($(cut -d ' ' -f 9 "/proc/$server/stat") & 0x80000))
    [[ ! -e /proc/$server/root/etc/sluicebox/run-store-disk.img.key ]]
    # The server can neither open the backup nor resize the device: the commands do that.
    sluicebox backup /run/store/disk.img /run/backup.img
    sluicebox grow /run/store/disk.img --size 512M
    (($(blockdev --getsize64 /dev/disk/by-label/data) == 512 << 20))

    systemctl stop sluicebox@run-store-disk.img
    [[ -z $(findmnt /run/mnt) && -z $(sluicebox status) ]]
    systemctl start /run/mnt

    # The first client starts the server of a block device.
    systemctl start sluicebox@dev-vda.socket
    (($(nbdinfo --size 'nbd+unix:///?socket=/run/sluicebox/dev-vda.sock') == 8 << 20))

    cd /run/store || exit
    create_tree
    cp -a tree /run/mnt

    attach_long_path_with_tpm
}

# The instance name has the maximum length that fits in the unit name sluicebox-attach@.service.
attach_long_path_with_tpm() {
    local image instance volume tpm_fd socket
    image=/run/store/extra/$(printf 'x%.0s' {1..210}).img
    instance=$(systemd-escape --path "$image")
    ((${#instance} == 230))
    mkdir /run/store/extra
    cp /run/key "/etc/sluicebox/$instance.key"
    volume=("$image" --key-file /run/key --counter "/var/lib/sluicebox/$instance.rpmb")

    # /dev/tpm0 is busy until the command sleeps before its next attempt.
    exec {tpm_fd}<>/dev/tpm0
    sluicebox format "${volume[@]}" --size 32M --kdf-memory 1M --kdf-iterations 1 \
        --tpm device:/dev/tpm0 {tpm_fd}<&- &
    until grep -qs nanosleep "/proc/$!/task/"*/wchan; do
        kill -0 $!
        sleep 0.1
    done
    exec {tpm_fd}<&-
    wait $!

    mkdir "/run/systemd/system/sluicebox@$instance.service.d"
    print_example ini 2 | sed 's|/usr/bin/sluicebox|/run/test/bin/sluicebox|' \
        >"/run/systemd/system/sluicebox@$instance.service.d/tpm.conf"

    # The server starts even before the generator has run with the new key file.
    systemctl start "sluicebox@$instance.service"
    [[ $(stat --format %U:%G:%a /dev/tpmrm0) == tss:tss:660 ]]
    sluicebox status "$image" --json | grep -F '"device:/dev/tpmrm0"'
    systemctl stop "sluicebox@$instance.service"

    systemctl daemon-reload
    systemctl start "sluicebox@$instance.socket"
    socket=$(realpath "/run/sluicebox/$instance.sock")
    (($(nbdinfo --size "nbd+unix:///?socket=$socket") == 32 << 20))

    systemctl start "sluicebox-attach@$instance.service" || {
        journalctl --no-pager --output cat --lines 30
        false
    }
    local device
    device=$(sluicebox status "$image" | grep -oE '/dev/nbd[0-9]+')
    mkfs.ext4 -q "$device"
    mount --mkdir "$device" /run/second
    cp -a tree /run/second
}

# print_example LANGUAGE [NUMBER]: prints a code block of the manual, by default the first in LANGUAGE.
print_example() {
    awk -v fence="\`\`\`$1" -v number="${2:-1}" \
        '/^```/ { is_selected = $0 == fence && ++count == number; next } is_selected' \
        /run/test/systemd.md
}

cd /
umount /run/work
mkdir /run/etc /run/store
mount --bind /etc /run/etc
mount -t tmpfs -o mode=755 tmpfs /etc
cp --no-dereference --symbolic-link /run/etc/{passwd,group,nsswitch.conf,ld.so.cache,machine-id} /etc
ln -s /run/etc/{alternatives,dbus-1,udev} /usr/lib/os-release /etc
mkdir -p /etc/{systemd,sluicebox} /var/lib/sluicebox /run/systemd/system/sluicebox@dev-vda.service.d
cp /run/key /etc/sluicebox/run-store-disk.img.key
cp /run/key /etc/sluicebox/dev-vda.key
cp /run/test/systemd/* /run/systemd/system
install -D -t /run/systemd/system-generators /run/test/sluicebox-generator
sed -i 's|/usr/bin/sluicebox|/run/test/bin/sluicebox|' /run/systemd/system/sluicebox*@.service
print_example ini | sed 's/sdb/vda/g' >/run/systemd/system/sluicebox@dev-vda.service.d/device.conf

mkfs.ext4 -q -E nodiscard,lazy_journal_init /dev/vdb
mount -o noinit_itable /dev/vdb /run/store
mkdir /run/store/state
volume=(/run/store/disk.img --key-file /run/key --counter /run/store/counter)
sluicebox format "${volume[@]}" --size 256M "${KDF[@]}"
ln /run/store/counter /run/store/state/run-store-disk.img.rpmb
sluicebox format /dev/vda --force --size 8M --key-file /run/key "${KDF[@]}" \
    --counter /run/store/state/dev-vda.rpmb
device=$(sluicebox attach "${volume[@]}")
mkfs.ext4 -q -L data "$device"
sluicebox detach "$device"
umount /run/store

{
    print_example fstab | sed 's|/srv/data |/run/mnt |; s|srv-data.img|run-store-disk.img|'
    echo '/dev/vdb /run/store ext4 noinit_itable 0 0'
    echo '/run/store/state /var/lib/sluicebox none bind 0 0'
} >/etc/fstab
start_systemd create_tree print_example attach_long_path_with_tpm check_after_boot
