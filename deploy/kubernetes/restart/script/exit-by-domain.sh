#!/usr/bin/env bash
# Usage: exit-by-domain.sh COMMAND [ARGUMENT...]
#
# Runs a launcher. If that fails, and `fr-otel should-restart` says that another attempt helps, it exits with 75,
# on which a podFailurePolicy can restart the job. Any other failure keeps its status. torchrun's own is always 1.
set -u
: "${1:?give the command to run}" "${FR_OTEL_DIR:?}" "${FR_OTEL_RUN:?}"
RESTART=75

started=$(date -Is)
launcher=
trap 'kill -TERM "$launcher" 2>/dev/null' TERM INT
"$@" <&0 &
launcher=$!
# A signal ends `wait` early, with the launcher still clearing up.
while kill -0 "$launcher" 2>/dev/null; do
    wait "$launcher"
done
wait "$launcher"
status=$?
[ "$status" -ne 0 ] || exit 0

bad=$(fr-otel should-restart --since "$started" --wait "${VERDICT_WAIT_SECONDS:-15}") ||
    exit $((status == RESTART ? 1 : status))
[ -z "$bad" ] || python "$(dirname "$0")/mark-nodes.py" "$bad"
exit "$RESTART"
