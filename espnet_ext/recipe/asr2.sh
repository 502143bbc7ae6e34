#!/usr/bin/env bash
# The driver that every recipe's run.sh calls, from the recipe's folder.
# It owns the options, the order of the stages and the launching of jobs. `espnet-ext recipe` does the work.
set -euo pipefail

stage=1
stop_stage=10
config=
systems=
nj=1
ngpu=auto
num_nodes=1
datadir=data
dumpdir=dump
expdir=exp
train_set=
valid_set=
test_sets=
local_data_opts=
trained=
overrides=()

usage() {
    cat <<EOF
Usage: ./run.sh [options]

  --stage N               first stage to run ($stage)
  --stop_stage N          last stage to run ($stop_stage)
  --config FILE           the experiment ($config)
  --set KEY=VALUE ...     change config values, such as --set train.epochs=3
  --systems "A B"         build only these systems or combinations of the config
  --nj N                  parallel jobs; on one machine they share cores and queue for GPUs ($nj)
  --ngpu N                GPUs a node; auto is 1 if this machine has any ($ngpu)
  --num_nodes N           nodes that train one decoder together ($num_nodes)
  --datadir D             Kaldi data directories ($datadir)
  --dumpdir D             tokenizers, units and tokens ($dumpdir)
  --expdir D              decoders, hypotheses, results and logs ($expdir)
  --train_set S           ($train_set)
  --valid_set S           the dev set, on which everything is tuned ($valid_set)
  --test_sets "A B"       ($test_sets)
  --local_data_opts "..." options of local/data.sh
  --trained EXPDIR        train nothing: evaluate the models of another recipe's expdir

Relative paths start at the recipe's folder. Work that is up to date is not done again.

Stages:
   1  Prepare Kaldi data directories        6  Train the decoder
   2  Validate them, measure durations      7  Decode each view
   3  Fit tokenizers                        8  Tune and run ROVER, and the oracle
   4  Turn audio into units                 9  Score with sclite, write the report
   5  De-duplicate, train and apply BPE    10  Pack the model
EOF
}

log() { echo "$(date '+%H:%M:%S') $*" >&2; }
die() { echo "run.sh: $*" >&2; exit 2; }

while (($#)); do
    option=$1
    shift
    if [[ $option == --*=* ]]; then
        set -- "${option#*=}" "$@"
        option=${option%%=*}
    fi
    name=${option#--}
    name=${name//-/_}
    case --$name in
        --help | --_h) usage && exit 0 ;;
        --set | --stage | --stop_stage | --config | --systems | --nj | --ngpu | --num_nodes | --datadir | --dumpdir) ;;
        --expdir | --train_set | --valid_set | --test_sets | --local_data_opts | --trained) ;;
        *) die "unknown option '$option' (see --help)" ;;
    esac
    [[ $option == --* ]] || die "unexpected argument '$option' (see --help)"
    (($#)) || die "$option needs a value"
    if [[ $name == set ]]; then
        while (($#)) && [[ $1 != --* ]]; do overrides+=("--set=$1") && shift; done
    else
        printf -v "$name" %s "$1" && shift
    fi
done

if [[ $ngpu == auto ]]; then
    ngpu=0
    if [[ ${CUDA_VISIBLE_DEVICES-0} != ?(-1) ]] && command -v nvidia-smi >/dev/null; then
        gpu_list=$(nvidia-smi -L 2>&1) || true
        if grep -q '^GPU ' <<<"$gpu_list"; then ngpu=1; else log "Using the CPU. nvidia-smi -L: ${gpu_list%%$'\n'*}"; fi
    fi
fi
for name in stage stop_stage nj ngpu num_nodes; do
    [[ ${!name} =~ ^(0|[1-9][0-9]*)$ ]] || die "--$name takes a whole number, not '${!name}'"
done

# shellcheck source=/dev/null
. ./cmd.sh
options=(--config="$config" "${overrides[@]}" --systems="$systems" --stage="$stage" --stop_stage="$stop_stage"
    --nj="$nj" --ngpu="$ngpu" --num_nodes="$num_nodes" --datadir="$datadir" --dumpdir="$dumpdir" --expdir="$expdir"
    --train_set="$train_set" --valid_set="$valid_set" --test_sets="$test_sets" --trained="$trained")

# The GPU check precedes `check`, which downloads the models.
if ((ngpu > 0)); then
    # shellcheck disable=SC2154  # cmd.sh sets the commands.
    gpu_check=$(espnet-ext recipe plan-gpu-check "${options[@]}" --cuda_cmd="$cuda_cmd")
    if [[ -n $gpu_check ]]; then
        log "Checking the GPU"
        gpu_log=$expdir/log/gpu_check.JOB.log
        rm -f "${gpu_log/JOB/1}"
        $cuda_cmd --gpu "$ngpu" JOB=1:1 "$gpu_log" espnet-ext recipe check-gpu "$gpu_check" || true
        espnet-ext recipe confirm "$gpu_check" "$gpu_log"
    fi
fi
espnet-ext recipe check "${options[@]}"

# Jobs inherit these locks, so they hold until the last process of a run is gone.
take_lock() {
    local lock
    mkdir -p "$1"
    exec {lock}>>"$1/.$2.lock"
    flock -n "$lock" || { log "Another run is using $1: waiting for it" && flock "$lock"; }
}
take_lock "$dumpdir" dump
take_lock "$expdir" exp

if ((stage <= 1)); then
    log "Stage 1: prepare Kaldi data directories"
    eval "data_options=($local_data_opts)"
    (
        take_lock "$datadir" data
        export datadir train_set valid_set test_sets trained
        # shellcheck disable=SC2154
        bash local/data.sh "${data_options[@]}"
    )
fi
((stop_stage >= 2)) || exit 0

first_pending=$(espnet-ext recipe begin "${options[@]}")

# run_stage NUMBER TITLE COMMAND GPUS: launches job arrays until nothing of the stage is left to do.
run_stage() {
    ((stage <= $1 && $1 <= stop_stage)) || return 0
    if (($1 < first_pending)); then
        log "Stage $1: $2 (up to date)"
        return 0
    fi
    log "Stage $1: $2"
    local round jobs file logs resources
    while true; do
        round=$(espnet-ext recipe next "$expdir" "$1")
        [[ -n $round ]] || break
        read -r jobs file <<<"$round"
        logs=$expdir/log/stage$1.$(date +%Y%m%d-%H%M%S).$(basename "$file" .json).JOB.log
        resources=()
        if (($4 > 0)); then resources+=(--gpu "$4"); fi
        if (($1 == 6 && num_nodes > 1)); then
            # Kaldi's launchers have no gang scheduling.
            if [[ $3 == *"espnet-ext launch"* ]]; then resources+=(--gang); else resources+=(--max-jobs-run "$jobs"); fi
        fi
        # shellcheck disable=SC2086  # As in Kaldi, a command carries its own options.
        $3 "${resources[@]}" JOB=1:"$jobs" "$logs" espnet-ext recipe work "$file" JOB || true
        espnet-ext recipe confirm "$file" "$logs"
    done
}

one_gpu=$((ngpu > 0))
# shellcheck disable=SC2154  # cmd.sh sets the commands.
{
    if ((ngpu > 0)); then encode_cmd=$cuda_cmd decode_cmd=$cuda_cmd; else encode_cmd=$train_cmd cuda_cmd=$train_cmd; fi
    run_stage 2 "validate the data, measure durations" "$train_cmd" 0
    run_stage 3 "fit tokenizers" "$encode_cmd" "$one_gpu"
    run_stage 4 "turn audio into units" "$encode_cmd" "$one_gpu"
    run_stage 5 "de-duplicate, train and apply BPE" "$train_cmd" 0
    run_stage 6 "train the decoder" "$cuda_cmd" "$ngpu"
    run_stage 7 "decode each view" "$decode_cmd" "$one_gpu"
    run_stage 8 "tune and run ROVER, and the oracle" "$train_cmd" 0
    run_stage 9 "score with sclite, write the report" "$train_cmd" 0
    run_stage 10 "pack the model" "$train_cmd" 0
}

if ((stop_stage >= 9)); then
    cat "$expdir/RESULTS.md"
    log "Results: $expdir/RESULTS.md, results.json and report.html"
fi
