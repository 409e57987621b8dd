#!/bin/bash
# One array task a replica, so that each is queued and requeued on its own:
# sbatch array.sbatch --job.config_file train.toml [--section.key VALUE]...
# Add your partition, account and GPUs.
# With --spares K, the last K tasks stand by. To add tasks to a running job, see docs/slurm.md.
#SBATCH --job-name=titan-elastic
#SBATCH --array=0-3
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# --exclusive alone does not grant the memory.
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
# Seconds before the time limit. They must cover a step and a save, and Slurm may be a minute early.
#SBATCH --signal=B:USR1@300

# With exec, Slurm's signals reach it.
exec titan-elastic slurm --hosts-per-replica "$SLURM_JOB_NUM_NODES" "$@"
