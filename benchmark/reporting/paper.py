"""Published constants."""

from typing import NamedTuple


class Scale(NamedTuple):
    """The returns that score 0 and 1. They are fixed, so that adding a method changes no other method's score."""

    low: float
    high: float


RAW = Scale(low=0, high=1)
ROOMS = ("Empty-16x16", "FourRooms", *(f"SimpleCrossingS{size}N1" for size in (9, 11, 13, 15)))
SCALES = {
    "MinAtar": {  # the paper's maxima, Appendix E.1
        "minatar-asterix": Scale(low=0, high=64.95),
        "minatar-breakout": Scale(low=0, high=251.15),
        "minatar-freeway": Scale(low=0, high=67.05),
        "minatar-space_invaders": Scale(low=0, high=880.91),
    },
    "Atari": {  # random and human play, as tabulated in DeepMind's dqn_zoo
        "Alien-v5": Scale(low=227.8, high=7127.7),
        "Amidar-v5": Scale(low=5.8, high=1719.5),
        "BattleZone-v5": Scale(low=2360.0, high=37187.5),
        "Frostbite-v5": Scale(low=65.2, high=4334.7),
        "Hero-v5": Scale(low=1027.0, high=30826.4),
        "MsPacman-v5": Scale(low=307.3, high=6951.6),
        "Qbert-v5": Scale(low=163.9, high=13455.0),
        "Surround-v5": Scale(low=-10.0, high=6.5),
        "WizardOfWor-v5": Scale(low=563.5, high=4756.5),
        "Zaxxon-v5": Scale(low=32.5, high=9173.3),
    },
    "Craftax": {"Craftax-Symbolic-v1": Scale(low=0, high=2.26)},  # a score is a percentage of 226, as in Table 1
    "Craftax-Classic": {"Craftax-Classic-Symbolic-v1": Scale(low=0, high=0.22)},  # a percentage of 22
    "MiniGrid": {f"MiniGrid-{room}-v0": RAW for room in ROOMS},
}

# Craftax after 1B steps, as a percentage of 226: the mean (standard deviation) of 5 seeds.
TABLE_1 = {
    "RePPO m=1.2": "11.87 (0.16)",
    "RePPO m=1.4": "10.79 (0.19)",
    "PPO-V": "9.31 (1.00)",
    "PPO-V +Ent": "11.66 (0.33)",
    "PPO-Q": "9.31 (0.93)",
    "PPO-Q +Ent": "11.85 (0.26)",
    "RND": "9.62 (1.54)",
    "RND +Ent": "11.68 (0.30)",
}
MINATAR_SWEEP_ONLY = (0.9, 1, 1.6, 2, 3)  # the values of m that Figure 6 has and the main comparison has not
