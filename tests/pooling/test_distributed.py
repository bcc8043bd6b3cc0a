"""Every registered method under DistributedDataParallel and FSDP2, on two processes."""

import copy
import os
import subprocess
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from rankpool import create_pool, list_pools, parameter_groups


def train(name, rank, pretraining=False):
    torch.manual_seed(rank)  # other starts, data and draws on each rank
    pool = create_pool(name, 3)
    pool.pretraining = pretraining
    model = nn.Sequential(nn.Conv2d(1, 3, 3), pool)
    parallel = nn.parallel.DistributedDataParallel(model)
    start = nn.utils.parameters_to_vector(model.parameters())
    optimizer = torch.optim.SGD(parameter_groups(parallel), lr=0.05)
    for _ in range(3):  # DDP reports an unused parameter at the next step
        optimizer.zero_grad()
        parallel(torch.randn(4, 1, 8, 8)).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        output = parallel.eval()(torch.arange(64.0).sin().view(1, 1, 8, 8))
    return start, nn.utils.parameters_to_vector(model.parameters()), output


def train_sharded(name, mesh):
    """On the same batches, sharding changes nothing. The rate is high enough to need projecting."""
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Conv2d(1, 3, 3), create_pool(name, 3))
    if not whole[1].state_dict():
        return
    sharded = fully_shard(copy.deepcopy(whole), mesh=mesh)
    for model in (whole, sharded):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(parameter_groups(model, pool_lr=5), lr=0.05)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(4, 1, 8, 8)).square().mean().backward()
            optimizer.step()
    gathered = {key: value.full_tensor() for key, value in sharded.named_parameters()}
    torch.testing.assert_close(gathered, dict(whole.named_parameters()))


def test_ranks_stay_in_step(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, __file__, str(tmp_path), str(rank)] for rank in range(2)]
    workers = [subprocess.Popen(command, env=environment) for command in commands]
    assert [worker.wait() for worker in workers] == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert len(first) > 28
    assert not any(torch.equal(start, end) for start, end, _ in first.values())


if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=3), 2, rank)
    results = {name: train(name, rank) for name in list_pools()}
    results["awp, pretraining"] = train("awp", rank, pretraining=True)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for name in list_pools():
        train_sharded(name, mesh)
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()
