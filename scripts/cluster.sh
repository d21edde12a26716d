#!/usr/bin/env bash
# The cluster demo: runs a whole cluster on this machine's loopback, and checks each result before printing it.
# `./dev demo --cluster` runs this script as root.
set -euo pipefail

if (($# < 2 || $# > 3)) || [[ ${3:---once} != --once ]]; then
    echo "usage: cluster.sh PORTHOLE IMAGE [--once]" >&2
    exit 2
fi
PORTHOLE=$(realpath "$1") IMAGE=$(realpath "$2") ONCE=${3:-}
POSTGRES=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -1)
unset PORTHOLE_URL PORTHOLE_API_KEY PORTHOLE_TENANT "${!PG@}"

MACHINES=(first second edge1 edge2 host1 host2 host3)
EDGES=(edge1 edge2)
declare -A ROLE=([first]=control [second]=control [edge1]=edge [edge2]=edge [host1]=host [host2]=host [host3]=host)
# Each machine's address is 127.0.0.N. Browsers resolve .localhost to 127.0.0.1, so an edge gets that address.
declare -A NUMBER=([edge1]=1 [edge2]=2 [first]=3 [second]=4 [host1]=5 [host2]=6 [host3]=7 [primary]=8 [standby]=9)
declare -A SUPERVISOR=()

# The count is a shell variable, so it survives a migration only if the VM's memory does.
# shellcheck disable=SC2016
COUNTER='mkdir /tmp/www; cd /tmp/www; echo 0 >index.html; httpd -p 3000
while sleep 0.2; do count=$((count + 1)); echo $count >next; mv next index.html; done'

main() {
    FOLDER=$(mktemp --directory --tmpdir porthole-cluster-XXXXXX)
    trap clean_up EXIT
    trap 'exit 130' INT TERM HUP
    FOLDER=$(realpath "$FOLDER")
    cd "$FOLDER"
    chmod 711 .
    umask 077
    choose_ports

    start_postgres
    start_machines
    boot_counter
    move_under_requests
    kill_leader
    [[ $ONCE ]] || print_next_steps_and_wait
}

start_postgres() {
    heading "1. PostgreSQL, with a synchronous standby"
    PASSWORD=$(head -c 16 /dev/urandom | od -An -tx1 | tr -d ' ')
    mkdir postgres
    echo "$PASSWORD" >postgres/password
    chown -R nobody postgres
    pg initdb --no-sync --username porthole --auth scram-sha-256 --pwfile password --encoding UTF8 --locale C primary >/dev/null
    serve_postgres primary -c "synchronous_standby_names='*'"
    pg pg_basebackup --no-sync --checkpoint fast --write-recovery-conf --pgdata standby
    serve_postgres standby
    eventually "the standby is synchronous" is_standby_synchronous
    print_row primary "$(address primary):$POSTGRES_PORT"
    print_row standby "$(address standby):$POSTGRES_PORT, and every commit waits for it"
}

start_machines() {
    heading "2. Two controls, two edges and three hosts; all but the first join with a one-time token"
    local machine
    mkdir archive
    for machine in "${MACHINES[@]}"; do
        settings "$machine" >"$machine.toml"
        if [[ $machine != first ]]; then
            on first host invite "$machine" --roles "${ROLE[$machine]}" | on "$machine" join --config "$machine.toml" >/dev/null
        fi
        start "$machine"
        print_row "$machine" "${ROLE[$machine]} at $(address "$machine"), ready"
    done
}

boot_counter() {
    heading "3. A VM counts in its memory, and either edge serves it"
    on first sandbox create counter --driver qemu --image "$IMAGE" -- sh -c "$COUNTER" >/dev/null
    print_row "create it" "running on $(host_of_counter)"
    on first ca >root.pem
    make_link first
    visit_each_edge
}

move_under_requests() {
    local source destination edge visitors=() before
    source=$(host_of_counter)
    heading "4. The running VM migrates to another host, while serving requests"
    before=$(visit edge1)
    for edge in "${EDGES[@]}"; do
        keep_visiting "$edge" >"$edge.counts" &
        visitors+=($!)
    done
    on first sandbox move counter >/dev/null
    destination=$(host_of_counter)
    expect "move it" "from $source to $destination" test "$destination" != "$source"
    sleep 1
    touch stop-visits
    wait "${visitors[@]}"
    for edge in "${EDGES[@]}"; do
        ! grep --quiet --invert-match --line-regexp '[0-9]\+' "$edge.counts" || fail "a request through $edge failed"
        expect "through $edge" "$(wc -l <"$edge.counts") requests, none failed; it counted on from $before to $(tail -1 "$edge.counts")" \
            counts_increase "$before" "$edge.counts"
    done
}

kill_leader() {
    heading "5. The leader control is killed, and the standby takes over"
    expect "leader" first is_leader first
    local control
    control=$(on first status --json | jq '.roles[] | select(.role == "control" and .host == "first").pid')
    { kill -KILL "${SUPERVISOR[first]}" "$control" && wait "${SUPERVISOR[first]}"; } 2>/dev/null || true
    unset 'SUPERVISOR[first]'
    visit_each_edge
    eventually "the second control becomes the leader" is_leader second
    print_row "the API" "responds, with second as the leader"
    make_link second
    expect "a new link" "opens the same VM" visit edge2
    start first second
    expect "start first again" "it relays the API to second" is_leader second first
}

print_next_steps_and_wait() {
    trap 'exit 0' INT TERM HUP
    cat <<END

Open this in a browser, and reload it to see the count:

  $HTTP_LINK

Try next, in another terminal:

  alias porthole='${SUDO_UID:+sudo }env PORTHOLE_DIR=$FOLDER/second $PORTHOLE'
  porthole host list
  porthole host drain $(host_of_counter second)
  porthole sandbox archive counter     # then reload the page
  porthole dashboard

Ctrl-C ends the demo and removes everything that it created.
END
    wait
}

clean_up() {
    local status=$? machine server
    trap '' INT TERM HUP PIPE
    set +e
    if ((status != 0 && status != 130)); then
        tail --lines 8 "$FOLDER"/*.log "$FOLDER"/postgres/*.log >&2 2>/dev/null
    fi
    jobs -p | xargs --no-run-if-empty kill 2>/dev/null
    wait
    for machine in "${MACHINES[@]}"; do
        [[ ! -d $FOLDER/$machine/host ]] || on "$machine" down >/dev/null || status=1
    done
    for server in primary standby; do
        [[ ! -f $FOLDER/postgres/$server/postmaster.pid ]] || pg pg_ctl stop --silent --mode immediate --pgdata $server
    done
    rm -rf --one-file-system "$FOLDER" || status=1
    exit "$status"
}

# The machines

address() {
    echo "127.0.0.${NUMBER[$1]}"
}

# Finds seven consecutive free ports. All machines use the same ports, each on its own address.
choose_ports() {
    local base=17070
    while grep --quiet --no-messages --fixed-strings "$(printf ':%04X \n' $(seq $base $((base + 6))))" /proc/net/{tcp,udp}{,6}; do
        base=$((base + 10))
    done
    read -r API_PORT CONTROL_PORT TUNNEL_PORT HTTPS_PORT HTTP_PORT SSH_PORT POSTGRES_PORT < <(seq -s ' ' $base $((base + 6)))
}

settings() {
    local machine=$1 number=${NUMBER[$1]} edge=edge1
    [[ ${ROLE[$machine]} != edge ]] || edge=$machine
    cat <<END
[cluster]
roles = ["${ROLE[$machine]}"]
address = "$(address "$machine")"
control_port = $CONTROL_PORT
tunnel_port = $TUNNEL_PORT

[edge]
https = "$(address "$edge"):$HTTPS_PORT"
http = "$(address "$edge"):$HTTP_PORT"
ssh = "$(address "$edge"):$SSH_PORT"

[host]
first_uid = $((0x72000000 + number * 0x200000))
END
    case ${ROLE[$machine]} in
        host) printf '\n[archive]\nfolder = "%s"\n' "$FOLDER/archive" ;;
        control) cat <<END ;;

[api]
listen = "$(address "$machine"):$API_PORT"

[store]
url = "postgres://porthole:$PASSWORD@$(address primary):$POSTGRES_PORT,$(address standby):$POSTGRES_PORT/postgres"
END
    esac
}

# on MACHINE ARGUMENT...: runs a porthole command on a machine.
on() {
    PORTHOLE_DIR=$FOLDER/$1 "$PORTHOLE" "${@:2}"
}

# start MACHINE [CONTROL TO ASK]: starts a machine in its own session, so that Ctrl-C reaches only this script.
start() {
    PORTHOLE_DIR=$FOLDER/$1 setsid "$PORTHOLE" up --config "$1.toml" >>"$1.log" 2>&1 &
    SUPERVISOR[$1]=$!
    on "${2:-first}" status --wait 60s >/dev/null || fail "$1 has not become ready"
}

# is_leader NAME [CONTROL TO ASK]
is_leader() {
    [[ $(on "${2:-$1}" host list --json | jq --raw-output '.[] | select(.in_office).name') == "$1" ]]
}

# PostgreSQL

# Runs a PostgreSQL program as nobody, since those programs refuse to run as root.
pg() (
    cd "$FOLDER/postgres"
    PGHOST=$(address primary) PGPORT=$POSTGRES_PORT PGUSER=porthole PGPASSWORD=$PASSWORD HOME=$PWD \
        exec setpriv --reuid nobody --regid nogroup --clear-groups "$POSTGRES/$1" "${@:2}"
)

serve_postgres() {
    pg pg_ctl start --silent --pgdata "$1" --log "$1.log" --options "-h $(address "$1") -k '' ${*:2}"
}

is_standby_synchronous() {
    [[ $(pg psql --no-align --tuples-only --command 'SELECT sync_state FROM pg_stat_replication' postgres) == sync ]]
}

# The VM

host_of_counter() {
    on "${1:-first}" sandbox show counter --json | jq --raw-output --exit-status 'select(.state == "running").host'
}

make_link() {
    local link
    link=$(on "$1" url counter 3000 --json | jq --raw-output '[.url, .token, .http_link] | @tsv')
    read -r URL TOKEN HTTP_LINK <<<"$link"
}

# Prints the VM's count. The token goes through standard input, since other users can read a command line.
visit() {
    curl --disable --silent --show-error --fail --max-time 60 --noproxy '*' --cacert root.pem \
        --connect-to "::$(address "$1"):" --header @- "$URL" <<<"X-Porthole-Token: $TOKEN"
}

visit_each_edge() {
    local edge count
    for edge in "${EDGES[@]}"; do
        count=$(visit "$edge") || fail "$edge does not serve the VM"
        print_row "through $edge" "200, count: $count"
    done
}

keep_visiting() {
    until [[ -e stop-visits ]]; do
        visit "$1" || echo failed
        sleep 0.1
    done
}

# counts_increase START FILE: checks that the counts in FILE never decrease, and end above START.
counts_increase() {
    { echo "$1" && cat "$2"; } | sort --check=quiet --numeric-sort && (($(tail -1 "$2") > $1))
}

# Checks and output

heading() {
    printf '\n%s\n' "$1"
}

print_row() {
    printf '   %-20s %s\n' "$1" "$2"
}

fail() {
    echo "cluster.sh: $1" >&2
    exit 1
}

# expect ACTION RESULT CHECK...
expect() {
    "${@:3}" >/dev/null || fail "the demo failed at \"$1\": $2"
    print_row "$1" "$2"
}

# eventually WHAT CHECK...
eventually() {
    local deadline=$((SECONDS + 60))
    until "${@:2}" 2>/dev/null; do
        ((SECONDS < deadline)) || "${@:2}" || fail "timed out after a minute, waiting until $1"
        sleep 0.2
    done
}

main
