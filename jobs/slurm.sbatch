#!/usr/bin/env bash
# Any pulmo command as a SLURM job, on one node or many. From the environment in which pulmo is installed:
#
#     sbatch --gpus-per-node=1 jobs/slurm.sbatch run study.yaml
#
# Flags of sbatch override these. See docs/clusters.md.
#SBATCH --job-name=pulmo
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=48G
#SBATCH --time=12:00:00
#SBATCH --output=pulmo-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --signal=B:USR1@300

# A job that has been requeued this often is probably not getting anywhere.
MOST_RESTARTS=20

python -m pulmo_ray.pipelines.runtime.slurm "$@" &
work=$!

# SLURM does not requeue a job that runs out of time. So at its warning, pulmo is stopped and the job requeues itself.
out_of_time=
trap 'out_of_time=1; kill -TERM "$work" 2>/dev/null' USR1
trap 'kill -TERM "$work" 2>/dev/null' TERM

# A signal ends `wait`, whether or not the work has ended.
wait "$work"
status=$?
while kill -0 "$work" 2>/dev/null; do
    wait "$work"
    status=$?
done

if [ -n "$out_of_time" ] && [ "$status" -gt 128 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "$MOST_RESTARTS" ]; then
    echo "The time limit is near. Job $SLURM_JOB_ID is requeued, and will resume."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
