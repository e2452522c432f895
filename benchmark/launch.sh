#!/usr/bin/env bash
# Runs a list of jobs, read from standard input as one "script.py flags" a line.
#
#   benchmark/minatar.sh [--dry-run] [--cpu] [--games A,B] [flags for every job]
#
#   --dry-run    print the commands, one a line
#   --cpu        run without a GPU
#   --games A,B  keep the jobs whose --env-id contains A or B; --env-id does the same
#
# Any other flag goes to every job, in place of the list's own value. Where sbatch exists the jobs become a Slurm array;
# otherwise, or inside an allocation, they run here. Either way this waits, then names the jobs that failed. Logs are
# in OUTPUT_DIR/logs. The same command again does only what is unfinished.
#
# Variables: PYTHON, JOBS_PER_GPU, SBATCH_CPUS_PER_TASK, and Slurm's own, such as SBATCH_PARTITION, SBATCH_ACCOUNT,
# SBATCH_GRES, SBATCH_MEM_PER_NODE and SBATCH_TIMELIMIT.
set -euo pipefail

die() { printf '%s\n' "$@" >&2 && exit 2; }
here=$(cd "$(dirname "$0")" && pwd)
export PYTHON=${PYTHON:-python} root=${here%/*} output=runs
dry_run='' cpu='' games='' flags=()
while (($#)); do
  [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
  case $1 in
    -h | --help) sed -n '2,/^set /s/^# \?//p' "$0" && exit ;;
    --dry-run) dry_run=1 ;;
    --cpu) cpu=--cpu ;;
    --games | --env-id) games+=,${2:?"$1 needs a value"} && shift ;;
    --output-dir | --output_dir) output=${2:?"$1 needs a value"} && output=${output/#\~\//$HOME/} && shift ;;
    --*) flags+=("${1//_/-}") ;;
    *) ((${#flags[@]})) || die "Expected a flag before $1. Separate games with commas." && flags+=("$1") ;;
  esac
  shift
done
export passed_on
passed_on=$(printf ' %q' "${flags[@]}" --output-dir "$output")

command_of() { printf '%q %q %s%s\n' "$PYTHON" "$root/${1%% *}" "${1#* }" "$passed_on"; }
log_of() { printf '%s/logs/%.120s_%s.log' "$output" "${1//[^[:alnum:].]/_}" "$(cksum <<< "$1$passed_on" | cut -d' ' -f1)"; }

# A job that succeeds leaves the names of its runs, so deleting a run's folder makes the job unfinished again.
finished() {
  local name list
  list=$(log_of "$1").done
  [[ -s $list ]] || return 1
  while read -r name; do [[ -f $output/$name/result.json ]] || return 1; done < "$list"
}

run_job() {
  local log devices
  log=$(log_of "$1")
  IFS=, read -ra devices <<< "$gpus"
  echo "Running $1"
  command_of "$1" >> "$log"
  CUDA_VISIBLE_DEVICES=${gpus:+${devices[slot % ${#devices[@]}]}} bash -c "$(command_of "$1")" >> "$log" 2>&1 || return 0
  sed -n 's/.*Evaluation return .*: //p' "$log" > "$log.done"
}

run_here() {
  export gpus=''
  local slots=1 count probe='import torch; print(torch.cuda.device_count() * torch.cuda.is_available())'
  if [[ $cpu ]]; then
    export JAX_PLATFORMS=cpu
  else
    [[ $1 != *_jax.py* ]] || probe='import jax; print(jax.device_count("gpu"))'
    count=$(XLA_PYTHON_CLIENT_PREALLOCATE=false "$PYTHON" -c "$probe" 2> /dev/null) || count=0
    ((count)) || die "$PYTHON can use no GPU. Move to a GPU machine or a Slurm login node, and check nvidia-smi." \
      "JAX also needs its CUDA build: pip install '.[cuda]'. To run on the CPU anyway, add --cpu."
    gpus=${CUDA_VISIBLE_DEVICES:-$(seq -s, 0 $((count - 1)))} slots=$((count * ${JOBS_PER_GPU:-1}))
  fi
  mkdir -p "$output/logs"
  export -f run_job command_of log_of
  # shellcheck disable=SC2016
  printf '%s\0' "$@" | xargs -0 -n 1 -P "$slots" --process-slot-var=slot bash -c 'run_job "$1"' job
}

# Each task of the array runs this script on its own line. #SBATCH lines give way to the SBATCH_* variables.
run_on_slurm() {
  local gres='#SBATCH --gres=gpu:1'
  [[ -z $cpu${SBATCH_GPUS:-}${SBATCH_GPUS_PER_NODE:-} ]] || gres=''
  mkdir -p "$output/logs"
  echo "Waiting for $# jobs. They go on if you interrupt this; scancel stops them."
  sbatch --wait --array="0-$(($# - 1))" --requeue --open-mode=append --output="${output//%/%%}/logs/slurm_%A_%a.log" \
    --cpus-per-task="${SBATCH_CPUS_PER_TASK:-4}" << EOF || true
#!/usr/bin/env bash
#SBATCH --job-name=reppo --time=12:00:00 --mem=16G
$gres
list=($(printf '%q ' "$@"))
$(printf %q "$here/launch.sh") $cpu $passed_on <<< "\${list[SLURM_ARRAY_TASK_ID]}"
EOF
}

list=$(sed 's/\r$//; /^\s*\(#\|$\)/d')
[[ $list ]] || die "No jobs on standard input. See --help."
if [[ $games ]]; then
  IFS=, read -ra wanted <<< "${games#,}"
  chosen=''
  for game in "${wanted[@]}"; do
    [[ $game =~ ^[[:alnum:]_-]+$ ]] && chosen+=$(grep -i -- "--env-id [^ ]*$game" <<< "$list")$'\n' && continue
    die "--games: the list has no $game. It has:" "$(grep -o -- '--env-id [^ ]*' <<< "$list" | cut -d' ' -f2 | sort -u)"
  done
  list=$chosen
fi
for flag in "${flags[@]}"; do
  [[ ! $flag =~ ^--[a-z-]+$ ]] || list=$(sed -E "s/ $flag( [^- ][^ ]*)+//" <<< "$list")
done
mapfile -t jobs < <(awk 'NF && !seen[$0]++' <<< "$list")

if [[ $dry_run ]]; then
  for job in "${jobs[@]}"; do command_of "$job"; done
  exit
fi
pending=()
for job in "${jobs[@]}"; do finished "$job" || pending+=("$job"); done
if ((${#pending[@]})); then
  if [[ -z ${SLURM_JOB_ID:-} ]] && command -v sbatch > /dev/null; then
    run_on_slurm "${pending[@]}"
  else
    run_here "${pending[@]}"
  fi
fi

failed=0
for job in "${pending[@]}"; do
  finished "$job" || { failed=$((failed + 1)) && printf 'FAILED: %s\n  log: %s\n' "$job" "$(log_of "$job")" >&2; }
done
echo "$((${#jobs[@]} - failed)) of ${#jobs[@]} jobs are finished, in $output"
((failed == 0))
