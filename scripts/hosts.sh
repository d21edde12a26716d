# shellcheck shell=bash
# Tests the Debian package on other distributions, each booted as an emulated machine. QEMU emulates AMD's
# virtualisation extensions, so such a host has systemd, cgroup v2 and a working KVM even where this machine has not.

HOSTS=(debian-12 debian-13 debian-13-backports ubuntu-26.04)
DEBIAN_MIRROR=${DEBIAN_MIRROR:-http://deb.debian.org/debian}
UBUNTU_MIRROR=${UBUNTU_MIRROR:-http://archive.ubuntu.com/ubuntu}

# What a server has before Porthole is installed, and what the tests use.
HOST_SYSTEM=(apparmor ca-certificates dbus dbus-user-session initramfs-tools kmod libpam-systemd systemd-sysv udev)
HOST_TOOLS=(busybox curl e2fsprogs git iproute2 jq nftables openssl podman postgresql python3 qemu-system-x86 umoci)

run_hosts() {
    local hosts=() filters=() package=() suite=main host deb tests failed=()
    while (($#)); do
        case $1 in
            --full) suite=full ;;
            --binary) package=(--binary "${2:?--binary takes a file}") && shift ;;
            --) filters=("${@:2}") && break ;;
            *)
                [[ " ${HOSTS[*]} " == *" $1 "* ]] || fail "$1 is none of the hosts: ${HOSTS[*]}"
                hosts+=("$1")
                ;;
        esac
        shift
    done
    ((${#hosts[@]})) || hosts=("${HOSTS[@]}")
    install_packages "${BUILD_PACKAGES[@]}" e2fsprogs jq mmdebstrap qemu-system-x86
    tests=$(cargo test --locked --workspace --test system --no-run --message-format json |
        jq -r 'select(.target.name == "system").executable')
    deb=$(build_package "${package[@]}")
    for host in "${hosts[@]}"; do
        build_host "$host"
        boot_host "$host" "$deb" "$tests" "$suite" "${filters[@]}" || failed+=("$host")
    done
    ((${#failed[@]} == 0)) || fail "tests failed on: ${failed[*]}"
}

# Makes a host's disk, kernel and initrd, unless this file has not changed since they were made.
build_host() (
    set -e
    local host=$1 folder=$TARGET/hosts/$1 recipe source kernel=linux-image-amd64 options=()
    recipe=$(declare -f build_host && echo "${HOST_SYSTEM[*]} ${HOST_TOOLS[*]}" && cat tests/hosts/tests.service)
    [[ $(cat "$folder/recipe" 2>/dev/null) != "$recipe" ]] || return 0
    echo "Building the host $host" >&2
    "${AS_ROOT[@]}" rm -rf --one-file-system "$folder"
    mkdir -p "$folder"
    # shellcheck disable=SC2016
    case $host in
        debian-12) source=(bookworm "$DEBIAN_MIRROR") ;;
        debian-13) source=(trixie "$DEBIAN_MIRROR") ;;
        debian-13-backports)
            source=(trixie "$DEBIAN_MIRROR" "deb $DEBIAN_MIRROR trixie-backports main")
            options=(--customize-hook 'chroot "$1" apt-get install -y -qq -t trixie-backports qemu-system-x86')
            ;;
        ubuntu-26.04)
            # Debian 12 has no package of Ubuntu's keys, so they come from Debian 13.
            "${AS_ROOT[@]}" mmdebstrap --quiet --variant extract --include ubuntu-archive-keyring trixie "$folder/keys" "$DEBIAN_MIRROR"
            source=(resolute "deb $UBUNTU_MIRROR resolute main universe") kernel=linux-image-virtual
            options=(--keyring "$folder/keys/usr/share/keyrings/ubuntu-archive-keyring.gpg")
            ;;
    esac
    # The host has no network. apt installs bubblewrap, which only Porthole depends on, from its cache.
    # shellcheck disable=SC2016
    "${AS_ROOT[@]}" mmdebstrap --quiet --variant apt --skip cleanup/apt --include "$kernel ${HOST_SYSTEM[*]} ${HOST_TOOLS[*]}" \
        --aptopt 'APT::Install-Recommends "false"' "${options[@]}" \
        --customize-hook 'chroot "$1" sh -ec "apt-get clean; apt-get install -y -qq --download-only bubblewrap"' \
        --customize-hook 'upload tests/hosts/tests.service /etc/systemd/system/tests.service' \
        --customize-hook 'chroot "$1" sh -ec "systemctl enable tests; systemctl mask postgresql timers.target"' \
        --customize-hook 'echo emulated >"$1/etc/hostname"; echo 127.0.0.1 localhost emulated >"$1/etc/hosts"' \
        "${source[0]}" "$folder/root" "${source[@]:1}" >&2
    "${AS_ROOT[@]}" install -m 644 "$folder"/root/boot/vmlinuz-* "$folder/kernel"
    "${AS_ROOT[@]}" install -m 644 "$folder"/root/boot/initrd.img-* "$folder/initrd"
    "${AS_ROOT[@]}" mkfs.ext4 -q -d "$folder/root" "$folder/root.img" 30G >&2
    "${AS_ROOT[@]}" rm -rf --one-file-system "$folder/root" "$folder/keys"
    echo "$recipe" >"$folder/recipe"
)

# Boots a host, which runs tests/hosts/run.sh and powers off. The host's disk is not changed.
boot_host() {
    local folder=$TARGET/hosts/$1 deb=$2 tests=$3 program
    local exchange=$folder/exchange
    rm -rf "$exchange"
    mkdir -p "$exchange/bin"
    cp "$deb" "$exchange/porthole.deb"
    cp "$tests" "$exchange/tests"
    cp tests/hosts/run.sh "$exchange"
    printf '%s\n' "$PWD" "$TARGET" "${@:4}" >"$exchange/arguments"
    for program in firecracker jailer cloud-hypervisor; do
        if program=$(command -v $program); then cp "$program" "$exchange/bin"; fi
    done
    echo "Booting $1, whose kernel logs to $folder/console" >&2
    # With two CPUs, QEMU's emulation sometimes crashes a kernel that patches its own code, as starting a VM makes it do.
    # So `maxcpus` leaves the second CPU offline, except during the test of CPU limits.
    qemu-system-x86_64 -accel tcg -cpu max -machine q35 -smp 2 -m 6G -nodefaults -display none -no-reboot \
        -kernel "$folder/kernel" -initrd "$folder/initrd" -append 'root=/dev/vda rw console=ttyS0 panic=-1 mitigations=off maxcpus=1' \
        -drive "file=$folder/root.img,format=raw,if=virtio,snapshot=on" \
        -virtfs "local,path=$exchange,mount_tag=exchange,security_model=none" \
        -virtfs "local,path=$PWD,mount_tag=checkout,security_model=none,readonly=on,multidevs=remap" \
        -serial "file:$folder/console" -serial stdio </dev/null
    [[ -e $exchange/passed ]]
}
