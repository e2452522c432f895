# A wandb sweep over m. From the repository's root:
#
#   wandb sweep benchmark/sweep_m.yaml
#   wandb agent ENTITY/PROJECT/SWEEP_ID    # as the first command prints it; start one agent for each core
#
# A trial is one run, so the seeds are swept too. Any other flag can be a parameter, and any training script the program.
program: reppo_gymnasium.py
method: grid
metric:
  name: eval/return
  goal: maximize
parameters:
  env_id:
    value: CartPole-v1
  m:
    values: [0.9, 1.0, 1.2, 1.4, 1.6, 2.0]
  seed:
    values: [1, 2, 3, 4, 5]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --track
  - ${args}
