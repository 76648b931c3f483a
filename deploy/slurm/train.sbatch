#!/usr/bin/env bash
# From the repository's root, with torch and fr-otel in the active environment:
#   sbatch deploy/slurm/train.sbatch
# Variables that are set when you submit win over the values here. See docs/slurm.md.
#SBATCH --job-name=fr-otel-example
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=16
#SBATCH --time=00:30:00
set -euo pipefail

export FR_OTEL=1
export FR_OTEL_RUN=${FR_OTEL_RUN:-$SLURM_JOB_NAME-$SLURM_JOB_ID}
# On a file system that all nodes share, so that the verdict in the job's log spans them.
export FR_OTEL_DIR=${FR_OTEL_DIR:-$SLURM_SUBMIT_DIR/fr-otel-runs}

wrapper=()
if [ -n "${FR_OTEL_DISCOVERY_DIR:-}" ]; then
    # Prometheus finds each node's agent in that folder and scrapes it.
    export OTEL_METRICS_EXPORTER=${OTEL_METRICS_EXPORTER:-prometheus}
    export OTEL_EXPORTER_PROMETHEUS_HOST=${OTEL_EXPORTER_PROMETHEUS_HOST:-0.0.0.0}
    wrapper=(deploy/example/until-scraped.sh)
fi

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "${wrapper[@]}" torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend=c10d \
    --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$first_node:${MASTER_PORT:-29500}" \
    deploy/example/train.py
