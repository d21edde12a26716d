# shellcheck shell=bash
# Runs the fuzz targets in fuzz/, one after another. The corpus is kept in target/fuzz for the next run.

CARGO_FUZZ=0.13.2

run_fuzzers() {
    local seconds=600 known name targets=() folder=$TARGET/fuzz
    known=$(basename --suffix .rs fuzz/targets/*.rs)
    while (($#)); do
        if [[ $1 == --seconds ]]; then
            [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || fail "--seconds takes a number above 0"
            seconds=$2
            shift
        else
            grep --quiet --line-regexp --fixed-strings -- "$1" <<<"$known" ||
                fail "there is no fuzz target named $1; there are: ${known//$'\n'/ }"
            targets+=("$1")
        fi
        shift
    done
    ((${#targets[@]})) || mapfile -t targets <<<"$known"

    install_packages "${BUILD_PACKAGES[@]}" g++
    cargo install --quiet --locked --debug --root "$TARGET/tools/fuzz" "cargo-fuzz@$CARGO_FUZZ"
    for name in "${targets[@]}"; do
        mkdir -p "$folder/corpus/$name"
        # No sanitizer: the parsers are safe Rust, and a sanitizer needs a nightly compiler.
        "$TARGET/tools/fuzz/bin/cargo-fuzz" run --sanitizer none --codegen-units 16 --target-dir "$folder" \
            "$name" "$folder/corpus/$name" "fuzz/seeds/$name" -- \
            -max_total_time="$seconds" -timeout=10 -print_final_stats=1
    done
}
