#!/usr/bin/env bash
# The paper's MinAtar runs, Figures 5–13: 4 games × 20 methods × 10 seeds. For the options, see --help.
export JOBS_PER_GPU=${JOBS_PER_GPU:-3} # one trains while the others compile or evaluate

for game in breakout asterix freeway space_invaders; do
  on="--env-id minatar-$game --num-seeds 10 --eval-every 1e6" # Figure 8 plots greedy returns
  echo "reppo_minatar_jax.py $on --m 1.2 1.4"
  echo "reppo_minatar_jax.py $on --m 1.2 1.4 --ent-coef 0.01"
  for entropy in 0 0.01; do
    echo "reppo_minatar_jax.py $on --algo ppo_v --gae-lambda 0.95 --ent-coef $entropy"
    echo "reppo_minatar_jax.py $on --algo ppo_q --gae-lambda 0.95 --ent-coef $entropy"
    echo "rnd_minatar_jax.py $on --ent-coef $entropy" # its defaults are Table 3's for each game
  done
  echo "reppo_minatar_jax.py $on --algo ppo_q --ent-coef 0.01" # at RePPO's λ of 0.8
  echo "pqn_minatar_jax.py $on"
  echo "pqn_minatar_jax.py $on --num-envs 128 --num-steps 32 --minibatch-size 128 --update-epochs 2" \
    "--learning-rate 5e-4 --gae-lambda 0.65"
  echo "reppo_minatar_jax.py $on --m 0.9 1 1.6 2 3"
  echo "reppo_minatar_jax.py $on --no-use-baseline"
  echo "reppo_minatar_jax.py $on --no-replace-q"
done | "$(dirname "$0")/launch.sh" "$@"
