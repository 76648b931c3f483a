#!/usr/bin/env bash
# From the repository's root, with torch and fr-otel in the active environment:
#   sbatch deploy/slurm/train.sbatch [SCRIPT [ARGUMENT...]]
# A hung job is ended. It is requeued if another attempt can help, and without any host that is at fault.
# Variables that are set when you submit win over the values here. See docs/deploy.md.
#SBATCH --job-name=fr-otel-example
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=16
#SBATCH --time=00:30:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export FR_OTEL=1
export FR_OTEL_ABORT_SECONDS=${FR_OTEL_ABORT_SECONDS-300}
# On a file system that the login node can read too.
export FR_OTEL_DIR=${FR_OTEL_DIR:-$SLURM_SUBMIT_DIR/fr-otel-runs}
export FR_OTEL_RUN=${FR_OTEL_RUN:-$SLURM_JOB_NAME-$SLURM_JOB_ID}

wrapper=()
if [ -n "${FR_OTEL_DISCOVERY_DIR:-}" ]; then
    # Prometheus finds each node's agent in that folder and scrapes it.
    export OTEL_METRICS_EXPORTER=${OTEL_METRICS_EXPORTER:-prometheus}
    export OTEL_EXPORTER_PROMETHEUS_HOST=${OTEL_EXPORTER_PROMETHEUS_HOST:-0.0.0.0}
    wrapper=(deploy/example/until-scraped.sh)
fi

# Verdicts then name a host as Slurm does, which need not be as the host names itself.
# shellcheck disable=SC2016
with_node_name='OTEL_RESOURCE_ATTRIBUTES=${OTEL_RESOURCE_ATTRIBUTES:+$OTEL_RESOURCE_ATTRIBUTES,}host.name=$SLURMD_NODENAME exec "$@"'
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
started=$(date -Is)
status=0
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c "$with_node_name" - "${wrapper[@]}" torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend=c10d \
    --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="${nodes%%$'\n'*}:${MASTER_PORT:-29500}" \
    "${@:-deploy/example/train.py}" || status=$?
[ "$status" -ne 0 ] || exit 0

if [ "${SLURM_RESTART_COUNT:-0}" -ge "${MAX_REQUEUES:-3}" ]; then
    echo "Not requeued: it has been restarted ${SLURM_RESTART_COUNT:-0} times already." >&2
    exit "$status"
fi
bad=$(fr-otel should-restart --since "$started") || exit "$status"
bad=$(tr , '\n' <<<"$bad" | grep -Fx -- "$nodes" | paste -sd, - || true)
excluded=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/.* ExcNodeList=\([^ (][^ ]*\).*/\1/p')
# Only a pending job's list can be changed, so the requeue comes first. It sends this script SIGTERM, and the
# job does not start again before the script has ended.
trap '' TERM
scontrol requeue "$SLURM_JOB_ID"
if [ -n "$bad" ]; then
    scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="${excluded:+$excluded,}$bad"
fi
exit "$status"
