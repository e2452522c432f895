#!/usr/bin/env bash
# The paper's Atari runs, Tables 6–7 and Figures 14–16: 10 games × 14 methods × 5 seeds. For the options, see --help.
export SBATCH_CPUS_PER_TASK=${SBATCH_CPUS_PER_TASK:-16} # the emulator sets the pace

list() {
  for seed in 1 2 3 4 5; do
    for game in Alien Amidar BattleZone Frostbite Hero MsPacman Qbert Surround WizardOfWor Zaxxon; do
      on="--env-id $game-v5 --seed $seed"
      for entropy in 0 0.01; do
        for m in 0.8 0.9 1 1.2 1.4; do
          echo "reppo_atari_envpool.py $on --m $m --ent-coef $entropy"
        done
        echo "ppo_q_atari_envpool.py $on --algo ppo_v --ent-coef $entropy"
        echo "ppo_q_atari_envpool.py $on --algo ppo_q --ent-coef $entropy"
      done
    done
  done
}

exec "$(dirname "$0")/launch.sh" "$@" < <(list)
