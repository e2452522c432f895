"""A stand-in for a CUDA graph on the CPU, and three iterations of an Atari script to compare it on."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

NEEDS_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recording(TorchDispatchMode):
    """Notes each kernel with the memory that it read and wrote, which is all that a CUDA graph remembers."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        if NEEDS_THE_HOST & set(kernel.tags) and kernel is not torch.ops.aten.index.Tensor:
            raise RuntimeError(f"{kernel} cannot be captured")
        outputs = kernel(*args, **(kwargs or {}))
        if not kernel.is_view and kernel.namespace == "aten":
            self.calls.append((kernel, *tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs or {}, outputs))))
        return outputs


def recorded_graph(function):
    function()
    with torch.random.fork_rng(devices=[]), Recording() as recording:  # capturing draws no random numbers
        outputs = function()

    @torch.no_grad()
    def replay():
        for kernel, args, kwargs, recorded in recording.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(kernel(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)
        return outputs

    return replay


def eager(function):
    function()
    return function


def three_iterations(module, cuda_graph, **hardware):
    """The metrics, the last rollout and the weights, with this function in the place of the script's `cuda_graph`."""
    args = module.Args(
        env_id="Breakout-v5", num_envs=2, num_steps=6, minibatch_size=6, update_epochs=1, total_timesteps=36
    )
    chosen = module.choose_hardware()._replace(**hardware)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "choose_hardware", lambda: chosen)
        patch.setattr(module, "cuda_graph", cuda_graph)
        torch.manual_seed(0)
        agent, steps = module.make_agent(args), module.empty_rollout(args)
        learner, pools = (
            module.Learner(agent, module.make_samples(steps, args), args),
            module.make_pools(agent, 0, args),
        )
        metrics = []
        for iteration in 1, 2, 3:
            module.rollout(pools, steps, args)
            metrics.append(module.update(learner, steps, iteration, args))
    return metrics, steps._asdict(), agent.state_dict()
