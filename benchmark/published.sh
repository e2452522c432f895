#!/usr/bin/env bash
# The runs in benchmark/results. For the options, see --help.
export JOBS_PER_GPU=${JOBS_PER_GPU:-3}

list() {
  # docs/results.md. The MinAtar jobs with ten seeds trained on a GPU, and those with three on a CPU.
  for game in breakout asterix freeway space_invaders; do
    on="--env-id minatar-$game --eval-every 1e6"
    echo "reppo_minatar_jax.py $on --num-seeds 10 --m 1.2 1.4"
    echo "reppo_minatar_jax.py $on --num-seeds 3 --algo ppo_v --gae-lambda 0.95 --ent-coef 0.01"
    echo "pqn_minatar_jax.py $on --num-seeds 3"
  done

  for ablation in --no-use-baseline --no-replace-q; do
    echo "reppo_minatar_jax.py --env-id minatar-breakout --num-seeds 3 $ablation"
  done

  tuned="--seed 101 --learning-rate 2e-3 --anneal-lr --no-clip-vloss --gamma 0.997" # as in minatar_tuned.sh
  for method in "--m 1.2" "--algo ppo_q --ent-coef 0.05 --gae-lambda 0.9"; do
    for game in breakout asterix; do
      echo "reppo_minatar_jax.py --env-id minatar-$game --num-seeds 10 $tuned $method"
    done
    for game in freeway space_invaders; do
      echo "reppo_minatar_jax.py --env-id minatar-$game --num-seeds 3 --eval-every 1e6 $tuned $method"
    done
  done

  on="--env-id Alien-v5 --total-timesteps 2e6"
  echo "reppo_atari_envpool.py $on --m 0.9"
  echo "ppo_q_atari_envpool.py $on --algo ppo_v --ent-coef 0.01"

  echo "reppo_craftax_jax.py --env-id Craftax-Classic-Symbolic-v1 --num-envs 256 --minibatch-size 2048 --total-timesteps 1e6"

  # docs/your-task.md
  on="--env-id minigrid:MiniGrid-DoorKey-8x8-v0 --num-seeds 8 --total-timesteps 5e5"
  echo "reppo_gymnasium.py $on --m 1 1.2 1.6 2"
  for entropy in 0.01 0.05 0.1; do
    echo "reppo_gymnasium.py $on --algo ppo_v --ent-coef $entropy"
  done
  for task in CartPole-v1 Acrobot-v1 MountainCar-v0 FrozenLake-v1 Taxi-v4; do
    echo "reppo_gymnasium.py --env-id $task --num-seeds 5 --m 0.9 1 1.2 1.6 2"
  done

  # docs/visitation.md
  for room in Empty-16x16 SimpleCrossingS11N1; do
    for algo in conditional marginal sac; do
      echo "visitation_minigrid_jax.py --env-id MiniGrid-$room-v0 --algo $algo --num-seeds 3 --total-timesteps 25000"
    done
  done
}

exec "$(dirname "$0")/launch.sh" "$@" < <(list)
