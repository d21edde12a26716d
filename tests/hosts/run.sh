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

for_every_vmm=(drivers::vm hosts::service::the_main_job lifecycle::a_vm_that_reboots images::running::vm mounts::vm::a_private)
[[ $suite != full ]] || for_every_vmm+=(lifecycle::vm forks:: sleep::hibernation sleep::writes cluster::migration archives_a_vm
    a_vm_shares_its_image)
# These tests are about disk layers, or about copying a VM while it runs.
for_qemu_only=(repeated_snapshots a_vm_responds_during_a_fork a_failed_migration between_prepare_and_commit)
once=(hosts:: drivers::process drivers::external isolation::resources the_accelerator_is_shown)
failed=0

for filter in "${once[@]}" "${for_every_vmm[@]}" "${filters[@]}"; do
    [[ $(tests --list "$filter") == *': test'* ]] || { echo "No test is named $filter" && exit 1; }
done

run_tests() {
    tests --include-ignored --skip ::slow_ --skip with_the_release --skip lacks_live_migration --test-threads 1 "$@" || failed=1
}

(source /etc/os-release && echo "== $PRETTY_NAME, Linux $(uname -r)")
((${#filters[@]})) || run_tests "${once[@]}" --skip the_main_job
for vmm in qemu firecracker cloud-hypervisor; do
    program=${vmm/qemu/qemu-system-x86_64}
    if command -v "$program" >/dev/null; then
        echo "== $("$program" --version | sed -n 1p)"
        skips=()
        [[ $vmm == qemu ]] || for name in "${for_qemu_only[@]}"; do skips+=(--skip "$name"); done
        PORTHOLE_TEST_VMM=$vmm run_tests "${filters[@]:-${for_every_vmm[@]}}" "${skips[@]}"
    else
        echo "SKIPPED: the tests on $vmm, since it is not on the PATH"
    fi
done
((failed)) || touch passed
