#!/usr/bin/env bash
# Four nodes of eight GPUs, with a process for each GPU:
#
#   sbatch --partition=PARTITION slurm.sbatch CONFIG run.dir=SHARED_FOLDER [key=value ...]
#
# For one process a node, add --ntasks-per-node=1 --cpus-per-task=64 before the script's name.

#SBATCH --job-name=nybble
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
# Ten minutes before the time limit, this script gets SIGUSR1. That must be time enough for three steps and a save.
#SBATCH --signal=B:USR1@600
# A job that is requeued resumes from its newest checkpoint.
#SBATCH --requeue
#SBATCH --open-mode=append

set -uo pipefail

# scancel passes the signal to the tasks, which save and exit. Sent to srun itself, SIGTERM would kill them.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# Every task sees all of its node's GPUs, so that NCCL can link them directly, and nybble picks each task's own.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit nybble train "$@" &

# Bash runs a trap only between commands, so the signal cuts the first wait short.
wait $!
status=$?
if $out_of_time; then
    wait $!
    status=$?
    ((status == 0)) || scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
