"""The function that each rank runs in the distributed test of `MetricsRecorder`. Spawned processes import it."""

from unittest import mock

import torch
from torch.nn.parallel import DistributedDataParallel

from retrofpn_plugin.host.checkout import use_host
from retrofpn_plugin.host.shims.cuda import redirect_cuda_to_cpu


def train_with_host(rank, config_path):
    """Do what tools/train.py does in one worker. Its own launcher and DDP wrapper need a GPU for each rank."""
    use_host()
    from pointcept.engines import train
    from pointcept.engines.defaults import default_setup
    from pointcept.utils.config import Config

    torch.multiprocessing.set_start_method("fork", force=True)  # for the loaders, which otherwise import torch again
    with redirect_cuda_to_cpu(), mock.patch.object(train, "create_ddp_model", DistributedDataParallel):
        train.Trainer(default_setup(Config.fromfile(str(config_path)))).train()
