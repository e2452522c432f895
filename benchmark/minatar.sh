#!/usr/bin/env bash
# The paper's MinAtar runs, Figures 5–13: 4 games × 20 methods × 10 seeds, and 3 methods × 5 seeds that are timed.
# For the options, see --help.
export JOBS_PER_GPU=${JOBS_PER_GPU:-3} # one trains while the others compile or evaluate

list() {
  for game in breakout asterix freeway space_invaders; do
    on="--env-id minatar-$game --num-seeds 10"

    # The main comparison. Figure 8 plots its greedy returns, so only these runs are evaluated as they train.
    with_curves="$on --eval-every 1e6"
    echo "reppo_minatar_jax.py $with_curves --m 1.2 1.4"
    echo "reppo_minatar_jax.py $with_curves --m 1.2 1.4 --ent-coef 0.01"
    for entropy in 0 0.01; do
      echo "reppo_minatar_jax.py $with_curves --algo ppo_v --gae-lambda 0.95 --ent-coef $entropy"
      echo "reppo_minatar_jax.py $with_curves --algo ppo_q --gae-lambda 0.95 --ent-coef $entropy"
      echo "rnd_minatar_jax.py $with_curves --ent-coef $entropy" # its defaults are Table 3's for each game
    done
    echo "pqn_minatar_jax.py $with_curves"

    echo "reppo_minatar_jax.py $on --algo ppo_q --ent-coef 0.01" # at RePPO's λ of 0.8
    echo "pqn_minatar_jax.py $on --num-envs 128 --num-steps 32 --minibatch-size 128 --update-epochs 2" \
      "--learning-rate 5e-4 --gae-lambda 0.65" # Table 4, for Figure 9
    echo "reppo_minatar_jax.py $on --m 0.9 1 1.6 2 3"
    echo "reppo_minatar_jax.py $on --no-use-baseline"
    echo "reppo_minatar_jax.py $on --no-replace-q"
  done

  # Figure 12. The launcher gives each of these runs a device to itself.
  for seed in 1 2 3 4 5; do
    timed="--env-id minatar-breakout --exp-name timing --seed $seed"
    echo "reppo_minatar_jax.py $timed --m 1.2"
    echo "reppo_minatar_jax.py $timed --algo ppo_v --gae-lambda 0.95"
    echo "reppo_minatar_jax.py $timed --algo ppo_q --gae-lambda 0.95"
  done
}

exec "$(dirname "$0")/launch.sh" "$@" < <(list)
