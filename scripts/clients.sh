# shellcheck shell=bash
# Generates the API's clients from its OpenAPI description, and lints their examples.

# Generates the clients, and prints their folder.
generate_clients() (
    set -e
    local tools clients=$TARGET/clients
    tools=$(install_tools)
    PATH=$tools/venv/bin:$tools/node/bin:$tools/node_modules/.bin:$PATH
    rm -rf "$clients"
    mkdir -p "$clients/typescript"

    python clients/streams_as_text.py <control/openapi.json >"$clients/for-python.json"
    # A warning means that the generator has skipped a route or a type.
    openapi-python-client generate --fail-on-warning --path "$clients/for-python.json" --config clients/python.yaml \
        --output-path "$clients/python" >&2
    cp clients/day.py "$clients/python"

    # Without the flag, fields that have defaults would be required. The output is a .ts, since tsc would not check a .d.ts.
    openapi-typescript control/openapi.json --default-non-nullable=false --output "$clients/typescript/porthole.ts" >&2
    cp clients/{day.ts,eslint.config.js,tsconfig.json} "$clients/typescript"
    echo '{ "type": "module" }' >"$clients/typescript/package.json"
    ln -s "$tools/node_modules" "$clients/typescript"
    tsc --project "$clients/typescript" >&2
    echo "$clients"
)

lint_clients() (
    set -e
    local tools clients
    tools=$(install_tools)
    clients=$(generate_clients)
    "$tools/venv/bin/ruff" check --no-cache clients
    "$tools/venv/bin/ruff" format --no-cache --check clients
    MYPYPATH=$clients/python "$tools/venv/bin/mypy" --strict --follow-imports silent --cache-dir /dev/null clients/*.py
    cd "$clients/typescript"
    "$tools/node/bin/node" "$tools/node_modules/.bin/eslint" --max-warnings 0 day.ts
)
