#!/usr/bin/env bash
# The paper's Craftax runs, Table 1 and Figures 17–18: 8 methods × 5 seeds. For the options, see --help.

on="--env-id Craftax-Symbolic-v1 --num-seeds 5"
{
  echo "reppo_craftax_jax.py $on --m 1.2"
  echo "reppo_craftax_jax.py $on --m 1.4"
  for entropy in 0 0.01; do
    echo "reppo_craftax_jax.py $on --algo ppo_v --ent-coef $entropy"
    echo "reppo_craftax_jax.py $on --algo ppo_q --ent-coef $entropy"
    echo "rnd_craftax_jax.py $on --ent-coef $entropy"
  done
} | "$(dirname "$0")/launch.sh" "$@"
