#!/usr/bin/env bash
# The paper's Craftax runs, Table 1 and Figures 17–18: 8 methods × 5 seeds, and 4 methods × 5 seeds that are timed.
# For the options, see --help.

list() {
  on="--env-id Craftax-Symbolic-v1 --num-seeds 5"
  echo "reppo_craftax_jax.py $on --m 1.2"
  echo "reppo_craftax_jax.py $on --m 1.4"
  for entropy in 0 0.01; do
    echo "reppo_craftax_jax.py $on --algo ppo_v --ent-coef $entropy"
    echo "reppo_craftax_jax.py $on --algo ppo_q --ent-coef $entropy"
    echo "rnd_craftax_jax.py $on --ent-coef $entropy"
  done

  # Figure 18. The launcher gives each of these runs a device to itself.
  for seed in 1 2 3 4 5; do
    timed="--env-id Craftax-Symbolic-v1 --exp-name timing --seed $seed"
    echo "reppo_craftax_jax.py $timed --m 1.2"
    echo "reppo_craftax_jax.py $timed --algo ppo_v"
    echo "reppo_craftax_jax.py $timed --algo ppo_q"
    echo "rnd_craftax_jax.py $timed"
  done
}

exec "$(dirname "$0")/launch.sh" "$@" < <(list)
