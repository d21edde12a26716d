#!/usr/bin/env bash
# Runs on an emulated host: installs the package, and runs the system tests on the installed program.
set -euo pipefail
cd /mnt/exchange
{ read -r checkout && read -r target && read -r suite && mapfile -t filters; } <arguments

# The test program has the checkout's paths built in.
mount --mkdir -t 9p -o trans=virtio,ro checkout "$checkout"
mount --mkdir -t tmpfs target "$target"
install -D -t /usr/local/bin tests
find bin -type f -exec install -t /usr/local/bin {} +
cp porthole.deb /var/cache/apt/archives/
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq /var/cache/apt/archives/porthole.deb >/dev/null
porthole status --wait 5m
systemctl stop porthole-sandboxes
mkdir "$target/debug"
ln -s /usr/bin/porthole "$target/debug/porthole"
export PORTHOLE_TEST_IMAGE=/usr/share/porthole/image PORTHOLE_TEST_HOST=emulated

for_every_vmm=(drivers::vm hosts::service::the_main_job lifecycle::a_vm_that_reboots)
[[ $suite != full ]] || for_every_vmm+=(::vm:: forks:: sleep::hibernation sleep::writes cluster::migration cluster::archive)
once=(hosts:: drivers::process drivers::external isolation::resources the_accelerator_is_shown)
failed=0

run_tests() {
    tests --include-ignored --skip ::slow_ --skip with_the_release --skip s3 --test-threads 1 "$@" || failed=1
}

(source /etc/os-release && echo "== $PRETTY_NAME, Linux $(uname -r)")
((${#filters[@]})) || run_tests "${once[@]}" --skip the_main_job
for vmm in qemu firecracker cloud-hypervisor; do
    program=${vmm/qemu/qemu-system-x86_64}
    if command -v "$program" >/dev/null; then
        echo "== $("$program" --version | sed -n 1p)"
        PORTHOLE_TEST_VMM=$vmm run_tests "${filters[@]:-${for_every_vmm[@]}}"
    else
        echo "SKIPPED: the tests on $vmm, since it is not on the PATH"
    fi
done
((failed)) || touch passed
