# shellcheck shell=bash
# Other people's programs that the tests run: real apps, real clients, and the linters of the tests' scripts.

NODE=26
CONDA_MINIO=2025.01.20.14.49.07
CONDA_GH=2.102.0
CONDA_OPENSSH=10.5p1
CONDA_GECKODRIVER=0.37.1
CONDA_RUNTIMES=(bun=1.3.11 deno=2.8.0 go-nocgo=1.26.3 uv=0.12.21)
AGENTS=(@anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.4)
CARGO_DENY=0.19.0

# Prints the tools' folder. Each part is installed again when its manifest or this file changes.
install_tools() (
    set -e
    # Sandboxes read them, each as a user of its own.
    umask 022
    local tools=$TARGET/tools
    mkdir -p "$tools"
    refresh_tools "$tools" python tests/requirements.txt >&2
    refresh_tools "$tools" node tests/browser/package{,-lock}.json >&2
    refresh_tools "$tools" agents >&2
    if command -v micromamba >/dev/null; then
        refresh_tools "$tools" minio >&2
        refresh_tools "$tools" gh >&2
        refresh_tools "$tools" openssh >&2
    fi
    echo "$tools"
)

lint_scripts() (
    set -e
    local tools
    tools=$(install_tools)
    "$tools/venv/bin/ruff" check --no-cache scripts tests plugins/templates
    "$tools/venv/bin/ruff" format --no-cache --check scripts tests plugins/templates
    "$tools/venv/bin/mypy" --strict --cache-dir /dev/null scripts/*.py
    check_python_template "$tools"
    PORTHOLE_TEST_TOOLS=$tools "$tools/node/bin/node" "$tools/node_modules/.bin/eslint" --max-warnings 0 \
        --config tests/browser/eslint.config.js tests/browser control/dashboard
    "$tools/node/bin/node" "$tools/node_modules/.bin/tsc" --allowJs --checkJs --strict --noEmit \
        --target es2024 --module preserve control/dashboard/*.js
)

check_python_template() (
    local bindings=$1/python-bindings
    rm -rf "$bindings"
    "$1/venv/bin/componentize-py" -d plugins/wit -w plugin bindings "$bindings"
    MYPYPATH=$bindings "$1/venv/bin/mypy" --strict --follow-imports silent --cache-dir /dev/null plugins/templates/python/app.py
)

refresh_tools() {
    local tools=$1 kind=$2 recipe
    shift 2
    recipe=$(cat scripts/tools.sh "$@" | sha256sum)
    [[ $(cat "$tools/$kind.recipe" 2>/dev/null) != "$recipe" ]] || return 0
    echo "Installing the tests' $kind tools"
    rm -f "$tools/$kind.recipe"
    "install_${kind}_tools" "$tools"
    echo "$recipe" >"$tools/$kind.recipe"
}

install_python_tools() {
    local venv=$1/venv
    # A sandbox sees /usr, and no other Python.
    /usr/bin/python3 -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --requirement tests/requirements.txt
}

# Installed as their makers advise, in a prefix of their own.
install_agents_tools() {
    local agents=$1/agents
    local -x PATH=$1/node/bin:$PATH
    rm -rf "$agents"
    npm install --global --prefix "$agents" --ignore-scripts --no-audit --no-fund --loglevel error "${AGENTS[@]}"
    node "$agents/lib/node_modules/@anthropic-ai/claude-code/install.cjs"
}

install_minio_tools() {
    rm -rf "$1/minio"
    micromamba create -y -q -p "$1/minio" -c conda-forge "minio-server=$CONDA_MINIO"
}

install_gh_tools() {
    rm -rf "$1/gh"
    micromamba create -y -q -p "$1/gh" -c conda-forge "gh=$CONDA_GH"
}

# Debian's package would start a server on the developer's machine.
install_openssh_tools() {
    rm -rf "$1/openssh"
    micromamba create -y -q -p "$1/openssh" -c conda-forge "openssh=$CONDA_OPENSSH"
}

# For the slow tests. These apps have an environment of their own, since their dependencies conflict with the SDKs'.
install_apps_tools() {
    /usr/bin/python3 -m venv "$1/apps"
    "$1/apps/bin/python" -m pip install --quiet --disable-pip-version-check --requirement tests/requirements-apps.txt
}

# For the slow tests. Debian 12 has Firefox, but not its driver.
install_geckodriver_tools() {
    rm -rf "$1/geckodriver"
    micromamba create -y -q -p "$1/geckodriver" -c conda-forge "geckodriver=$CONDA_GECKODRIVER"
}

# For the slow tests. Cargo is copied, since a sandbox cannot see rustup's folder.
install_runtimes_tools() {
    rm -rf "$1/runtimes"
    micromamba create -y -q -p "$1/runtimes" -c conda-forge "${CONDA_RUNTIMES[@]}"
    install "$(rustc --print sysroot)/bin/cargo" "$1/runtimes/bin"
}

# For the slow tests: an OCI image of Debian with PostgreSQL and Redis, and a repository with a package that it lacks.
install_debian_tools() (
    local folder=$1/debian
    install_packages debootstrap dpkg-dev
    "${AS_ROOT[@]}" rm -rf --one-file-system "$folder"
    mkdir -p "$folder/packages"
    cd "$folder" || exit
    "${AS_ROOT[@]}" unshare --mount sh -ec "
        debootstrap --variant=minbase bookworm tree '$DEBIAN_MIRROR'
        printf '#!/bin/sh\nexit 101\n' >tree/usr/sbin/policy-rc.d; chmod 755 tree/usr/sbin/policy-rc.d
        chroot tree apt-get update
        DEBIAN_FRONTEND=noninteractive chroot tree apt-get install -y --no-install-recommends postgresql redis-server
        chroot tree sh -c 'apt-get clean; apt-get install -y --download-only plocate'
        mv tree/var/cache/apt/archives/*.deb packages
        umoci init --layout layout; umoci new --image layout:debian; umoci insert --image layout:debian tree /
        rm -rf --one-file-system tree" >/dev/null
    cd packages && dpkg-scanpackages . >Packages
)

# conda-forge's build spares minutes of compiling.
install_deny_tools() {
    if command -v micromamba >/dev/null; then
        rm -rf "$1/deny"
        micromamba create -y -q -p "$1/deny" -c conda-forge "cargo-deny=$CARGO_DENY"
    else
        cargo install --locked --root "$1/deny" "cargo-deny@$CARGO_DENY"
    fi
}

install_node_tools() (
    local tools=$1
    rm -rf "$tools"/{node,templates}
    add_node "$tools/node"
    PATH=$tools/node/bin:$PATH
    cp tests/browser/package{,-lock}.json "$tools"
    cd "$tools" || exit
    npm ci --include dev --ignore-scripts --no-audit --no-fund --loglevel error

    mkdir templates
    cd templates || exit
    ../node_modules/.bin/create-vite vite --template react --no-interactive >/dev/null
    # With settings of its own, or it would take the answers that this user last gave it.
    CI=1 XDG_CONFIG_HOME=$PWD/.settings ../node_modules/.bin/create-next-app next \
        --yes --skip-install --disable-git >/dev/null
)

# Puts Node.js where a sandbox can be shown it: a copy of the one on the PATH, else conda-forge's.
add_node() {
    local prefix=$1
    if command -v npm >/dev/null && (($(node --print 'parseInt(process.versions.node)') >= NODE)); then
        install -D "$(node --print process.execPath)" "$prefix/bin/node"
    elif command -v micromamba >/dev/null; then
        micromamba create -y -q -p "$prefix" -c conda-forge "nodejs=$NODE"
    else
        fail "the tests need Node.js $NODE or later: install it, or micromamba"
    fi
}
