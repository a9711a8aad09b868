"""Entry points of the distributed tests. Spawned processes import them by qualified name."""

import pickle

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from retrofpn_plugin import Level, RetroFPN, RetroSegmentor
from retrofpn_plugin.host.checkout import use_host
from retrofpn_plugin.host.shims.cuda import redirect_cuda_to_cpu
from retrofpn_plugin.kpconv import FAMILY

from . import data


def train_two_steps(model, rank):
    """Train with DDP, and return the flattened parameters before and after.

    DDP reports an unused parameter only on the second step. Rank 1 has no labels on the first.
    """
    model = DistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=False)
    initial_parameters = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(2):
        batch = data.make_batch(seed=2 * step + rank)
        if (step, rank) == (0, 1):
            batch["segment"][:] = -1
        optimizer.zero_grad()
        model(batch)["loss"].backward()
        optimizer.step()
    return initial_parameters, nn.utils.parameters_to_vector(model.parameters()).detach()


def assert_ranks_trained_identically(rank0_result, rank1_result):
    """Check the results of `train_two_steps`: the parameters are finite, updated, and equal on both ranks."""
    initial_parameters, final_parameters = rank0_result
    assert final_parameters.isfinite().all()
    assert (final_parameters != initial_parameters).float().mean() > 0.5
    assert torch.equal(final_parameters, rank1_result[1])


def train_kpfcnn(rank):
    return train_two_steps(RetroSegmentor(data.make_tiny_kpfcnn(), FAMILY, retro=dict(subsample=(1, 2, 1))), rank)


def train_from_pickled_configs(rank, pickled_configs):
    use_host()
    from pointcept.models import build_model

    with redirect_cuda_to_cpu():
        return [train_two_steps(build_model(config.model), rank) for config in pickle.loads(pickled_configs)]


def run_attention(rank):
    """Return the position norm's running statistics and all gradients, for scene `rank`, or both scenes if None."""
    torch.manual_seed(0)
    # Only the position norms train, as torch's SyncBatchNorm.forward requires a GPU.
    head = nn.SyncBatchNorm.convert_sync_batchnorm(RetroFPN((8, 8), 3, channels=8, heads=2, neighbours=5)).eval()
    norms = [stage.attention.position.norm.train() for stage in head.stages]
    # The scenes differ in size, and scene 1 has fewer coarse points than neighbours.
    finer = Level(torch.rand(50, 3), torch.randn(50, 8), (torch.arange(50) >= 35).long())
    coarser = Level(torch.rand(20, 3) * 2, torch.randn(20, 8), (torch.arange(20) >= 17).long())
    if rank is not None:
        finer, coarser = (level.select_rows((level.batch == rank).nonzero()[:, 0]) for level in (finer, coarser))
    torch.cat(head([finer, coarser])).square().sum().backward()
    gradients = {name: parameter.grad for name, parameter in head.named_parameters()}
    return [list(norm.buffers()) for norm in norms], gradients
