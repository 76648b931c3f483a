#!/usr/bin/env bash
# Usage: until-scraped.sh COMMAND [ARGUMENT...]
#
# Runs a launcher, then stays until the node's agent has served the job's last state to Prometheus. A pod or
# a Slurm step ends with its command and takes the agent along, so without this a scrape may never see how
# the job ended. It exits with the command's status, at most 20 s after it. Jobs that push do not need it.
set -u

if [ $# -eq 0 ]; then
    echo "usage: $0 COMMAND [ARGUMENT...]" >&2
    exit 2
fi

"$@" <&0 &
launcher=$!
trap 'kill -TERM "$launcher" 2>/dev/null' TERM INT

# A signal ends `wait` early, with the launcher still clearing up.
while kill -0 "$launcher" 2>/dev/null; do
    wait "$launcher"
done
wait "$launcher"
status=$?

# The agent closes its port after that scrape, and at once if nobody scrapes it.
host=${OTEL_EXPORTER_PROMETHEUS_HOST:-127.0.0.1}
deadline=$((SECONDS + 20))
while [ "$SECONDS" -lt "$deadline" ] &&
    (: <"/dev/tcp/${host/#0.0.0.0/127.0.0.1}/${OTEL_EXPORTER_PROMETHEUS_PORT:-9464}") 2>/dev/null; do
    sleep 0.5
done
exit "$status"
