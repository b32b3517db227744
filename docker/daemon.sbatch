#!/bin/bash
#SBATCH --job-name=tilepick
#SBATCH --array=1-4
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --time=02:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@60

# Four daemons of one GPU each work until the queue is empty. Slurm sets the visible devices, and sends SIGTERM a
# minute before the time limit, on which a daemon reports what it has and hands its job back.
#   TILEPICK_URL=http://HOST:8000 TILEPICK_TOKEN=... sbatch docker/daemon.sbatch
set -euo pipefail
: "${TILEPICK_URL:?names the service}" "${TILEPICK_TOKEN:?is a token with the worker scope}"
exec tilepick daemon --device gpu --exit-when-empty
