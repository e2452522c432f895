#!/usr/bin/env bash
# A stronger setting than the paper's, the same for all four games, beside PPO-Q + Ent with the same changes.
# The seeds are apart from those of minatar.sh. For the options, see --help.
export JOBS_PER_GPU=${JOBS_PER_GPU:-3}

list() {
  tuned="--learning-rate 2e-3 --anneal-lr --no-clip-vloss --gamma 0.997"
  for game in breakout asterix freeway space_invaders; do
    on="--env-id minatar-$game --seed 101 --num-seeds 10"
    echo "reppo_minatar_jax.py $on $tuned --m 1.2"
    echo "reppo_minatar_jax.py $on $tuned --algo ppo_q --ent-coef 0.05 --gae-lambda 0.9"
  done
}

exec "$(dirname "$0")/launch.sh" "$@" < <(list)
