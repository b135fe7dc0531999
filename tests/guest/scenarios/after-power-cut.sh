# The volumes of power-cut.sh open without `adopt`, pass fsck, and contain every file that was fsynced.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

mkdir /run/store
mount -o noinit_itable /dev/vdb /run/store
cd /run/store || exit
declare -A device_of
for type in f2fs ext4; do
    device_of[$type]=$(sluicebox attach "$type.img" --key-file /run/key --counter "$type.counter")
    sluicebox verify "${device_of[$type]}"
    mkdir "/run/mnt/$type"
    # Mounting replays the file system's own journal, and repairs nothing else.
    mount -t "$type" "${device_of[$type]}" "/run/mnt/$type"
done
sha256sum --check --strict /run/test/fsynced
umount /run/mnt/{f2fs,ext4}

e2fsck -fn "${device_of[ext4]}"
check_f2fs "${device_of[f2fs]}"
for device in "${device_of[@]}"; do
    sluicebox detach "$device"
done
