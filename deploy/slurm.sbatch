#!/bin/bash
# Train under Slurm through time limits and preemption:  sbatch --nodes=4 deploy/slurm.sbatch train.py ARGUMENTS...
#
# Each task is one rank. On a signal the ranks save, and end by it. The job is then queued again, and resumes.
#SBATCH --requeue
#SBATCH --open-mode=append
# Slurm's default is one core for a rank, its loader's workers and its keeper together.
#SBATCH --cpus-per-task=4
# Two minutes before the time limit, send SIGUSR1 to this script. Leave time for three steps and for one save.
#SBATCH --signal=B:USR1@120

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# This reaches the tasks, and not this script.
trap 'is_out_of_time=1; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
# On preemption Slurm sends SIGTERM to every process, and requeues the job itself. Outlast the ranks until then.
trap : TERM

# Give the status of a command in the background. A trapped signal ends a plain wait early.
wait_for() {
    while kill -0 "$1" 2>/dev/null; do wait "$1"; done
    wait "$1"
}

# Slurm kills all that a step has started once one of its tasks has failed. So a task lasts until `cat` has seen the end
# of its rank's standard error, which the service holds open until the saves in host memory are committed.
rank() {
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID
    exec 3> >(trap '' TERM USR1 USR2 HUP INT; exec cat >&2)
    copier=$!
    (trap - INT QUIT; exec python "$@" 2>&3 3>&-) &
    trainer=$!
    exec 3>&-
    # Slurm may signal only the task itself.
    for name in TERM USR1 USR2 HUP INT; do
        trap "kill -$name $trainer 2>/dev/null" $name
    done
    wait_for $trainer
    status=$?
    # Another child of the rank may hold it open for good. A save has timeout_s, and one that ends well leaves none.
    deadline=$((SECONDS + (status ? 630 : 2)))
    while kill -0 $copier 2>/dev/null && [ $SECONDS -lt $deadline ]; do sleep 0.2; done
    return $status
}
export -f wait_for rank

# Some releases of srun do not take the number of cores from the job.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c 'rank "$@"' - "$@" &
wait_for $!
status=$?

if [ -n "${is_out_of_time:-}" ] && [ "$status" != 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
