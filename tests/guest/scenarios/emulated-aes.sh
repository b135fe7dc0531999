# Reads and extends volumes that the host wrote, and returns them on the spare disk.
# QEMU 7.2 offers VAES, and computes it wrongly.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

# The counters are copied from the host.
OPEN+=(--counter counter)

grep -qw vaes /proc/cpuinfo
printf 'another key' >wrong
for cipher in aegis-256x aes-256-ctr aes-256-xts aes-256-gcm; do
    cp "/run/test/$cipher.img" disk.img
    cp "/run/test/$cipher.counter" counter
    assert_exit_status 2 sluicebox verify disk.img --key-file wrong --counter counter
    start_server disk.img
    run_qemu_io 'read -P 7 0 1M' 'write -P 8 1M 1M' flush
    stop_server
    mv disk.img "$cipher.img"
    mv counter "$cipher.counter"
done

tar --create --sparse --file /dev/vdb -- *.img *.counter
sync /dev/vdb
