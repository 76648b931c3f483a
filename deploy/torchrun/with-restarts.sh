#!/usr/bin/env bash
# Usage, on each node: FR_OTEL_RUN=NAME with-restarts.sh torchrun [ARGUMENT...]
#
# Ends a hung job, and runs the launcher again for as long as `fr-otel should-restart` says that it helps.
# A node that is at fault leaves, so give torchrun --nnodes=MIN:MAX, or have a spare node join.
set -u
: "${1:?give the command to run}" "${FR_OTEL_RUN:?}"
export FR_OTEL=1 FR_OTEL_ABORT_SECONDS=${FR_OTEL_ABORT_SECONDS-300}
host=${NODE_NAME:-$(hostname)}
export OTEL_RESOURCE_ATTRIBUTES=${OTEL_RESOURCE_ATTRIBUTES:+$OTEL_RESOURCE_ATTRIBUTES,}host.name=$host

launcher=
trap 'kill -TERM "$launcher" 2>/dev/null; wait; exit 143' TERM INT
for ((restarts = 0; ; restarts++)); do
    started=$(date -Is)
    "$@" <&0 &
    launcher=$!
    wait "$launcher" && exit
    status=$?
    [ "$restarts" -lt "${MAX_RESTARTS:-3}" ] || exit "$status"
    bad=$(fr-otel should-restart --since "$started" --wait "${VERDICT_WAIT_SECONDS:-15}") || exit "$status"
    [[ ,$bad, != *,"$host",* ]] || exit "$status"
done
