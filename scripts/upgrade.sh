# shellcheck shell=bash
# The test of an upgrade from the last release.

RELEASE=c5fa4d5

run_upgrade_test() {
    local released='' test=with_the_release_a_reload image runner
    while (($#)); do
        case $1 in
            --released) released=$(cd "$CALLED_FROM" && realpath -e "${2:?--released takes a file}") && shift ;;
            --write-fixtures) test=with_the_release_write_fixtures ;;
            *) usage >&2 && exit 2 ;;
        esac
        shift
    done
    install_packages "${BUILD_PACKAGES[@]}" "${RUN_PACKAGES[@]}" "${IMAGE_PACKAGES[@]}" "${TEST_PACKAGES[@]}"
    image=$(build_image)
    [[ $released ]] || released=$(build_release)
    runner=$(printf "'%s'," "${AS_ROOT[@]}" env "PORTHOLE_TEST_IMAGE=$image" "PORTHOLE_TEST_RELEASED=$released")
    cargo test --locked --workspace --test system --config "target.'cfg(unix)'.runner=[$runner]" -- --ignored "$test"
}

# Prints the program's path.
build_release() (
    set -e
    local folder=$TARGET/released-$RELEASE
    if [[ ! -x $folder/porthole ]]; then
        rm -rf "$folder"
        mkdir -p "$folder/source"
        git archive --output "$folder/source.tar" "$RELEASE"
        cd "$folder/source"
        tar -xf ../source.tar
        # It shares the target folder for the dependencies' sake. Under the same version, Cargo would take its
        # crates for those of the checkout.
        sed -i '/^\[workspace.package\]/,/^version/s/^\(version = ".*\)"/\1+released"/' Cargo.toml
        cargo update --workspace >&2
        # There are no examples, but asking for them turns on the dependencies' features that the tests have.
        cargo build --locked --workspace --bin porthole --examples --target-dir "$TARGET" >&2
        cp "$TARGET/debug/porthole" "$folder/draft"
        mv "$folder/draft" "$folder/porthole"
    fi
    echo "$folder/porthole"
)
