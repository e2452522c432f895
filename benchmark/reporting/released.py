"""The released scripts' settings. They are repeated here, because a user may have edited the scripts themselves."""

from typing import NamedTuple

from reporting.runs import Flags

INCIDENTAL_FLAGS = (
    "num_seeds",
    "same_code_as",
    "output_dir",
    "checkpoint_every",
    "track",
    "wandb_project_name",
    "wandb_entity",
    "capture_video",
)


class Script(NamedTuple):
    library: str  # of its environments
    defaults: Flags
    added_flags: Flags  # as stored runs that lack them behaved


GREEDY: Flags = {"exp_name": None, "eval_policy": "greedy"}
SAMPLED: Flags = {"exp_name": None, "eval_policy": "sampled"}

MINATAR: Flags = GREEDY | {
    "total_timesteps": 10_000_000,
    "learning_rate": 3e-4,
    "anneal_lr": False,
    "num_envs": 1024,
    "num_steps": 128,
    "minibatch_size": 1024,
    "update_epochs": 3,
    "gamma": 0.99,
    "gae_lambda": 0.8,
    "max_grad_norm": 0.5,
    "eval_episodes": 100,
    "eval_max_steps": 30_000,
}
CRAFTAX: Flags = SAMPLED | {
    "total_timesteps": 1_000_000_000,
    "learning_rate": 2e-4,
    "anneal_lr": True,
    "num_envs": 1024,
    "num_steps": 64,
    "minibatch_size": 8192,
    "update_epochs": 4,
    "gamma": 0.99,
    "gae_lambda": 0.8,
    "max_grad_norm": 1.0,
    "eval_episodes": 100,
    "eval_max_steps": 100_000,
}
ATARI: Flags = GREEDY | {
    "total_timesteps": 10_000_000,
    "learning_rate": 2.5e-4,
    "anneal_lr": True,
    "num_envs": 128,
    "num_steps": 128,
    "minibatch_size": 128,
    "update_epochs": 4,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip_coef": 0.1,
    "max_grad_norm": 0.5,
    "eval_episodes": 8,
    "eval_max_steps": 27_000,
}
GYMNASIUM: Flags = GREEDY | {
    "algo": "reppo",
    "m": 1.2,
    "total_timesteps": 300_000,
    "normalize_obs": True,
    "normalize_reward": True,
    "mask_actions": True,
    "learning_rate": 2e-3,
    "anneal_lr": True,
    "num_envs": 8,
    "num_steps": 128,
    "minibatch_size": 128,
    "update_epochs": 4,
    "gamma": 0.99,
    "gae_lambda": 0.8,
    "clip_vloss": False,
    "max_grad_norm": 0.5,
    "eval_episodes": 20,
    "eval_max_steps": 10_000,
}
VISITATION: Flags = SAMPLED | {
    "algo": "conditional",
    "reward_coef": 1.0,
    "total_timesteps": 500_000,
    "bonus_coef": 0.01,
    "ent_coef": 0.002,
    "gamma": 0.98,
    "horizon": 10,
    "learning_rate": 1e-5,
    "critic_learning_rate": 1e-4,
    "tau": 0.1,
    "buffer_size": 1000,
    "minibatch_size": 32,
    "num_steps": 200,
    "eval_episodes": 64,
    "eval_max_steps": 200,
}

PPO: Flags = {"clip_coef": 0.2, "clip_vloss": True, "norm_adv": True, "ent_coef": 0.0, "vf_coef": 0.5}
REPPO: Flags = PPO | {"algo": "reppo", "m": 1.2, "use_baseline": True, "replace_q": True}
RND: Flags = PPO | {"algo": "rnd", "rnd_learning_rate": 3e-4, "rnd_coef": 1.0, "rnd_adv_coef": 0.01}
PQN: Flags = {
    "algo": "pqn",
    "learning_rate": 1e-3,
    "anneal_lr": True,
    "start_e": 1.0,
    "end_e": 0.05,
    "exploration_fraction": 0.1,
    "max_grad_norm": 10.0,
}

SCRIPTS = {
    "reppo_minatar_jax": Script(library="pgx", defaults=MINATAR | REPPO, added_flags=GREEDY),
    "pqn_minatar_jax": Script(library="pgx", defaults=MINATAR | PQN, added_flags=GREEDY),
    "rnd_minatar_jax": Script(
        library="pgx",
        defaults=MINATAR | RND | {"gae_lambda": 0.95, "rnd_learning_rate": None, "rnd_coef": None},
        added_flags=GREEDY,
    ),
    "reppo_craftax_jax": Script(library="craftax", defaults=CRAFTAX | REPPO, added_flags=SAMPLED),
    "rnd_craftax_jax": Script(library="craftax", defaults=CRAFTAX | RND, added_flags=SAMPLED),
    "reppo_atari_envpool": Script(
        library="envpool",
        defaults=PPO | ATARI | {"algo": "reppo", "m": 0.9},
        added_flags=GREEDY,
    ),
    "ppo_q_atari_envpool": Script(library="envpool", defaults=PPO | ATARI | {"algo": "ppo_q"}, added_flags=GREEDY),
    "reppo_gymnasium": Script(
        library="gymnasium",
        defaults=PPO | GYMNASIUM,
        added_flags=GREEDY | {"normalize_obs": False, "normalize_reward": False, "mask_actions": False},
    ),
    "visitation_minigrid_jax": Script(library="minigrid", defaults=VISITATION, added_flags=SAMPLED),
}


def find_original(script: str, flags: Flags, libraries: list[str]) -> str:
    """The released script that a fork was copied from: it has the same environments, and most of the same flags."""

    def distance(name: str) -> tuple[bool, int]:
        released = SCRIPTS[name]
        flags_of_only_one = (flags | released.added_flags).keys() ^ released.defaults.keys()
        return released.library not in libraries, len(flags_of_only_one)

    return script if script in SCRIPTS else min(SCRIPTS, key=distance)
