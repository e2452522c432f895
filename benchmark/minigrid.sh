#!/usr/bin/env bash
# The visitation study: 6 rooms × 3 bonuses × (control, pure exploration) × 15 seeds. For the options, see --help.
export JOBS_PER_GPU=${JOBS_PER_GPU:-3}

list() {
  for room in Empty-16x16 SimpleCrossingS{9,11,13,15}N1 FourRooms; do
    for algo in conditional marginal sac; do
      for reward in 1 0; do
        echo "visitation_minigrid_jax.py --env-id MiniGrid-$room-v0 --num-seeds 15 --algo $algo --reward-coef $reward"
      done
    done
  done
}

exec "$(dirname "$0")/launch.sh" "$@" < <(list)
