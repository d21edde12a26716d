# shellcheck shell=bash
# Builds the small guest image: Debian's cloud kernel, and a root disk with busybox and curl.

# Kernel modules, in load order. A module that is built into the kernel is skipped.
IMAGE_MODULES=(virtio_ring virtio virtio_mmio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci failover
    net_failover virtio_net virtio_blk overlay fuse)
# The image's file `sources` names the source package of each file in the image, in this format.
# shellcheck disable=SC2016
SOURCE_FORMAT='${source:Package} (= ${source:Version})\n'

# Prints the image's folder, after rebuilding the image if this file has changed.
build_image() (
    set -e
    local image=$TARGET/image recipe
    recipe=$(sha256sum <scripts/image.sh)
    if [[ $(cat "$image/recipe" 2>/dev/null) != "$recipe" ]]; then
        echo "Building the guest image" >&2
        local work=$TARGET/image.work
        rm -rf "$work"
        mkdir -p "$work/image"
        download_image_packages "$work"
        add_kernel "$work/unpacked" "$work/image"
        make_root_disk "$work/unpacked" "$work/root" "$work/image/root.img"
        add_elf_variant "$work/image"
        echo "$recipe" >"$work/image/recipe"
        rm -rf "$image"
        mv "$work/image" "$image"
        rm -rf "$work"
    fi
    echo "$image"
)

# Downloads and unpacks the kernel's and busybox's packages, without installing them.
download_image_packages() (
    cd "$1" || exit
    update_package_lists
    local kernel package
    kernel=$(apt-cache depends linux-image-cloud-amd64 | awk '$1 == "Depends:" && /linux-image/ { print $2; exit }' || true)
    [[ $kernel ]] || fail "the guest image is built from Debian's kernel; run ./dev image on Debian, and copy its folder to $TARGET/image"
    echo "Downloading, for the image only: $kernel busybox-static" >&2
    apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$kernel" busybox-static >&2
    for package in *.deb; do
        dpkg-deb --extract "$package" unpacked
        dpkg-deb --show --showformat "$SOURCE_FORMAT" "$package" >>image/sources
    done
)

add_kernel() {
    local unpacked=$1 image=$2 position=10 name file
    cp "$unpacked"/boot/vmlinuz-* "$image/kernel"
    mkdir "$image/modules"
    for name in "${IMAGE_MODULES[@]}"; do
        file=$(find "$unpacked" -name "$name.ko" -o -name "$name.ko.xz")
        if [[ $file ]]; then
            xz --decompress --force --stdout "$file" >"$image/modules/$position-$name.ko"
            position=$((position + 1))
        fi
    done
}

# Adds a variant of the image with an uncompressed ELF kernel, for Firecracker. The boot header locates the compressed kernel.
add_elf_variant() {
    local image=$1 sectors offset length decompressor
    sectors=$(od -An -tu1 -j 0x1f1 -N 1 "$image/kernel")
    read -r offset length < <(od -An -tu4 -j 0x248 -N 8 "$image/kernel")
    mkdir "$image/elf"
    cp -al "$image"/{modules,root.img} "$image/elf"
    offset=$(((sectors + 1) * 512 + offset))
    # Debian 12 compresses its kernel with LZ4, and Debian 13 with zstd.
    case $(od -An -tx4 -j $offset -N 4 "$image/kernel" | tr -d ' ') in
        184c2102) decompressor=lz4 ;;
        fd2fb528) decompressor=zstd ;;
        *) fail "the kernel is compressed with neither LZ4 nor zstd" ;;
    esac
    # The last four bytes are the uncompressed size, and not part of the compressed stream.
    dd if="$image/kernel" iflag=skip_bytes,count_bytes skip=$offset count=$((length - 4)) status=none |
        $decompressor --decompress >"$image/elf/kernel"
}

make_root_disk() {
    local unpacked=$1 root=$2 disk=$3 applet library files=(/usr/bin/curl)
    umask 022
    mkdir -p "$root"/{bin,etc/ssl/certs,root,usr/bin,var}
    cp "$(find "$unpacked" -path '*/bin/busybox' -type f)" "$root/bin/busybox"
    for applet in $("$root/bin/busybox" --list); do
        [[ $applet == busybox ]] || ln -s busybox "$root/bin/$applet"
    done
    ln -s /bin/env "$root/usr/bin/env"

    cp /usr/bin/curl "$root/usr/bin/curl"
    for library in $(ldd /usr/bin/curl | grep -o '/[^ ]*'); do
        cp --dereference --parents "$library" "$root"
        files+=("*/$(basename "$(realpath "$library")")")
    done
    dpkg-query --search "${files[@]}" | sed '/diversion /d; s/: .*//; s/,//g' |
        xargs dpkg-query --show --showformat "$SOURCE_FORMAT" >>"${disk%/*}/sources"
    ln -s /run/porthole/ca-bundle.pem "$root/etc/ssl/certs/ca-certificates.crt"
    echo 'root:x:0:0::/root:/bin/sh' >"$root/etc/passwd"
    echo 'root:x:0:' >"$root/etc/group"
    echo 'hosts: files dns' >"$root/etc/nsswitch.conf"

    mkfs.ext4 -q -E root_owner=0:0 -d "$root" "$disk" 512M >&2
}
