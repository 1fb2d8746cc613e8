#!/usr/bin/env bash
# check-layers.sh OBJECT_FOLDER SOURCE...: fails if libmanxflow's files depend on one another in a
# cycle, or if a folder depends on a later one in this list.
set -euo pipefail
layers=(
    base    # Errors, buffers, settings, keys, and the state that a fork must renew.
    message # Structured values, paths into them, and JSON, protobuf and HTTP.
    stages  # Each stage, as the CPU runs it.
    trace   # Reading, checking and storing traces.
    jobs    # A running request, its tenant, and the queues that it waits in.
    devices # Offloading stages to DSA, IAA, DPDK and the kernel module.
    run     # The interpreter, which takes a job through its steps.
    net     # Sockets and ports.
    api     # The public calls on a flow, and its start and end.
)

# Each of these prints "USER USED" for every dependency, as paths under accel/src.
includes() {
    cd "$(dirname "$0")/src"
    grep -ro '^#include "[^"]*' . | while IFS='"' read -r user used; do
        user=${user%%:*}
        [[ $used == */* ]] || used=$(basename "${user%/*}")/$used
        echo "${user#./} $used"
    done
}

calls() {
    cd "$1"
    shift
    nm --print-file-name --extern-only --portability -- "${@/%/.o}" | sed 's/\.o:/ /' |
        awk '$3 == "U" { users[$2] = users[$2] " " $1; next }
             $3 ~ /[TDBR]/ { owner[$2] = $1 }
             END { for (name in owner) for (i = split(users[name], each); i; i--) print each[i], owner[name] }'
}

# A source file and its header count as one. tsort names the members of any cycle, and fails.
edges=$( (includes) && (calls "$@"))
sed -E 's/\.(cpp|c|h)\b//g' <<<"$edges" | tsort >/dev/null
{
    sed -E 's|/[^ ]*||g' <<<"$edges"
    for ((i = 1; i < ${#layers[@]}; i++)); do echo "${layers[i]} ${layers[i - 1]}"; done
} | tsort >/dev/null
