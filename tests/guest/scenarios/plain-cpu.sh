# Volumes that the host wrote open on a CPU without AES or AVX instructions.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

# The counters are copied from the host.
OPEN+=(--counter counter)

assert_exit_status 1 grep -wE 'aes|avx' /proc/cpuinfo
for cipher in aegis-256x chacha20-poly1305; do
    cp "/run/test/$cipher.img" disk.img
    cp "/run/test/$cipher.counter" counter
    start_server disk.img
    run_qemu_io 'read -P 7 0 1M' 'write -P 8 1M 1M' flush 'read -P 8 1M 1M'
    stop_server
done

format_volume new.img --size 8M --force | tee /run/output
assert_output_matches chacha20-poly1305
