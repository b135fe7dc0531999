# Writes to f2fs and ext4 until the machine is killed. after-power-cut.sh checks the result.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

# Writes files to /run/mnt/$1, and prints the checksum and path of each after its fsync.
write_and_fsync() {
    local index file sum
    for ((index = 0; ; index++)); do
        file=/run/mnt/$1/$index
        sum=$(head -c $((1 + RANDOM * 16)) /dev/urandom | tee "$file" | sha256sum)
        sync "$file" "/run/mnt/$1"
        echo "fsynced ${sum%% *}  $file"
    done
}

# Keeps overwrites in flight, so that the kill comes in the middle of a write.
overwrite_repeatedly() {
    while true; do
        dd if=/dev/urandom of="/run/mnt/$1/busy" bs=20K count=200 oflag=direct conv=notrunc status=none
    done
}

mkdir /run/store
mkfs.ext4 -q -E nodiscard,lazy_journal_init /dev/vdb
mount -o noinit_itable /dev/vdb /run/store
cd /run/store || exit
for type in f2fs ext4; do
    volume=("$type.img" --key-file /run/key --counter "$type.counter")
    sluicebox format "${volume[@]}" --size 128M "${KDF[@]}"
    device=$(sluicebox attach "${volume[@]}")
    "mkfs.$type" -q "$device"
    mkdir "/run/mnt/$type"
    mount -t "$type" "$device" "/run/mnt/$type"
done

for type in f2fs ext4; do
    write_and_fsync "$type" &
    overwrite_repeatedly "$type" &
done
# A background job exits only if it fails.
wait -n
