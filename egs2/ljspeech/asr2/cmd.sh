# shellcheck shell=bash
# How jobs are launched: $cmd [--gpu N] JOB=1:N LOG COMMAND...
# Kaldi's run.pl, slurm.pl and queue.pl work here too, as in: export train_cmd="queue.pl --mem 8G"
cmd_backend=${CMD_BACKEND:-local}

case $cmd_backend in
    local) export train_cmd="espnet-ext launch" ;; # A GPU runs one job at a time, or --jobs-per-gpu N
    slurm) export train_cmd="espnet-ext launch --slurm" ;; # Add --num-threads 8 --mem 16G --time 4:00:00 --sbatch partition=NAME
    *) echo "cmd.sh: cmd_backend is local or slurm, not '$cmd_backend'" >&2 && exit 2 ;;
esac
export cuda_cmd=$train_cmd   # Jobs with a GPU
export decode_cmd=$train_cmd # Decoding without one
