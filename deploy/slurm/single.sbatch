#!/bin/bash
# All replicas in one job: sbatch single.sbatch --job.config_file train.toml [--hosts-per-replica K] [--section.key VALUE]...
# There are nodes / K replicas. Add your partition, account and GPUs.
# With --spares N, the last N of them stand by.
#SBATCH --job-name=titan-elastic
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# --exclusive alone does not grant the memory.
#SBATCH --mem=0
# A dead node then costs only its own replica, unless it runs this script: then the job is requeued.
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
# Seconds before the time limit. They must cover a step and a save, and Slurm may be a minute early.
#SBATCH --signal=B:USR1@300

# With exec, Slurm's signals reach it.
exec titan-elastic slurm "$@"
