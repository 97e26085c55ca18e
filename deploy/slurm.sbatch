#!/bin/bash
# Train under Slurm through time limits and preemption:  sbatch --nodes=4 deploy/slurm.sbatch train.py ARGUMENTS...
#
# Each task is one rank. On a signal the ranks save, and end by it. The job is then queued again, and resumes.
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time limit, send SIGUSR1 to this script. Leave time for three steps and for one save.
#SBATCH --signal=B:USR1@120

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# This reaches the tasks, and not this script.
trap 'is_out_of_time=1; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
# On preemption Slurm sends SIGTERM to every process, and requeues the job itself. Outlast the ranks until then.
trap : TERM

srun --kill-on-bad-exit bash -c \
    'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID exec python "$@"' - "$@" &
ranks=$!
# A trapped signal ends the wait early.
while kill -0 $ranks 2>/dev/null; do wait $ranks; done
wait $ranks
status=$?

if [ -n "${is_out_of_time:-}" ] && [ "$status" != 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
