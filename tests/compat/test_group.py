"""Which group the drop-ins work in, and how they stand beside each other and `abreast.init`."""

import itertools
import os
import random
import socket
import sys
import threading
from contextlib import suppress
from operator import attrgetter

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import abreast
from abreast import session
from abreast.compat import demucs, lightning, timm
from harness import both_transports, launch

INITS = {
    "abreast": lambda: abreast.init(seed=5),
    "demucs": demucs.init,
    "timm": lambda: timm.init_distributed_device_so("cpu"),
}


def use_everything(rank):
    """Each entry is 3 in a group of two, and 1 in a group of one."""
    layer = torch.nn.BatchNorm1d(1)
    layer.running_var.fill_(rank + 1)
    timm.distribute_bn(layer, 1, reduce=True)
    demucs.barrier()
    return {
        layer.running_var.item(),
        timm.reduce_tensor(torch.tensor(rank + 1.0), 1).item(),
        demucs.average([4 * rank + 1])[0],
        demucs.share(2 * rank + 1, src=1),
        5 - len(demucs.loader(range(4))),
        5 - len(lightning.UnrepeatedDistributedSampler(range(4))),
    }


def torch_sum(rank):
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    return total.item()


def start_torchs_group(folder):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    rank = int(os.environ.pop("RANK"))
    del os.environ["WORLD_SIZE"], os.environ["MASTER_ADDR"]
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    return rank


def is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def listening():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("order", list(itertools.permutations(INITS)), ids="-".join)
def test_the_inits_work_in_any_order_and_only_abreasts_seeds(order):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    def main():
        rank = int(os.environ["RANK"])
        for name in order:
            torch.rand(1)
            before = states(), torch.get_num_threads()
            INITS[name]()
            if name == "abreast":
                drawn = torch.rand(1).item()
            else:
                assert (states(), torch.get_num_threads()) == before
            assert use_everything(rank) == {3}
        return drawn, abreast.init().sum(rank + 1), torch_sum(rank), demucs.rank

    drawn = torch.rand(1, generator=torch.Generator().manual_seed(5)).item()
    assert launch(main, n=2) == [(drawn, 3, 3, 0), (drawn, 3, 3, 1)]


@both_transports
@pytest.mark.parametrize("first", [None, "demucs", "timm"])
def test_a_group_that_is_up_is_adopted_with_or_without_an_init(first, transport, tmp_path):
    def main():
        rank = start_torchs_group(tmp_path)
        group = dist.group.WORLD
        if first:
            INITS[first]()
        assert use_everything(rank) == {3}
        demucs.init()
        found = timm.init_distributed_device_so("cpu")
        assert dist.group.WORLD is group and "RANK" not in os.environ
        return demucs.rank, found["global_rank"], found["local_rank"], abreast.init().sum(rank + 1)

    assert launch(main, n=2, transport=transport) == [(0, 0, 0, 3), (1, 1, 1, 3)]


def test_one_rank_may_make_a_loader_by_itself(tmp_path):
    def main():
        if start_torchs_group(tmp_path) == 1:
            assert list(lightning.UnrepeatedDistributedSampler(range(4), shuffle=False)) == [1, 3]
            assert demucs.loader(range(4)).dataset.indices == [1, 3]
        dist.barrier()
        return session.connected()

    assert launch(main, n=2) == [None, None]


def test_before_any_init_each_rank_is_a_group_of_one_and_nothing_is_decided():
    def main():
        threads = threading.active_count()
        assert use_everything(0) == {1}
        assert not listening() and threading.active_count() == threads
        # This could not be read as a device, had anything tried.
        world = abreast.init(device="cpu")
        return use_everything(world.rank)

    assert launch(main, n=2, env={"ABREAST_DEVICE": "no such device"}) == [{3}, {3}]


def test_an_init_in_one_process_does_not_stand_in_the_way_of_a_later_group(tmp_path):
    def main():
        variables = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE")}
        demucs.init()
        assert demucs.world_size == 1
        os.environ.update(variables)
        rank = start_torchs_group(tmp_path)
        demucs.init()
        return demucs.world_size, use_everything(rank)

    assert launch(main, n=2) == [(2, {3})] * 2


def test_a_group_that_contradicts_the_world_is_refused(tmp_path):
    def main():
        variables = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE")}
        abreast.init()
        os.environ.update(variables)
        start_torchs_group(tmp_path)
        with pytest.raises(abreast.ConfigError, match="earlier as rank 0 of 1") as raised:
            demucs.barrier()
        dist.barrier()
        return "Start torch's group first" in str(raised.value)

    assert launch(main, n=2) == [True, True]


def test_an_init_brings_back_a_default_group_that_was_destroyed():
    def main():
        totals = []
        for name in ("timm", "demucs", "timm"):
            INITS[name]()
            totals.append(torch_sum(dist.get_rank()))
            demucs.barrier()
            dist.destroy_process_group()
        return totals

    assert launch(main, n=2) == [[3, 3, 3]] * 2


def test_on_main_is_a_group_of_one_and_the_loop_is_no_place_for_them():
    def main():
        world = abreast.init()
        for batch in world.loader(torch.ones(2), 2):
            for piece in batch:
                with pytest.raises(abreast.ConfigError, match=r"reduce_tensor.* is inside `for"):
                    timm.reduce_tensor(piece, 2)
        return world.on_main(use_everything, 0)

    assert launch(main, n=2) == [{1}, {1}]


def forget_the_supervisor():
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    return {name: os.environ.pop(name) for name in names}


def exported():
    return [os.environ[name] for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE")]


@pytest.mark.parametrize("first", INITS)
def test_under_slurm_the_address_is_derived_and_the_numbers_are_exported(first):
    ports = ((job, 20000 + 97 * job % 9000) for job in itertools.count(os.getpid()))
    job, port = next((job, port) for job, port in ports if is_free(port))

    def main():
        rank = forget_the_supervisor()["RANK"]
        os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NTASKS="2")
        os.environ.update(SLURM_JOB_ID=str(job), SLURM_STEP_ID="0")
        os.environ.update(SLURM_STEP_NODELIST="127.0.0.[1-2]")
        INITS[first]()
        INITS["timm"]()
        return exported(), ("127.0.0.1", port) in listening(), torch_sum(int(rank))

    assert launch(main, n=2) == [(["0", "0", "2"], True, 3), (["1", "1", "2"], False, 3)]


@pytest.mark.parametrize("url", ["tcp", "file", "file with numbers"])
def test_the_ranks_meet_at_dist_url_and_listen_on_loopback_alone(url, tmp_path):
    def main():
        given = forget_the_supervisor()
        rank, port = given["RANK"], int(given["MASTER_PORT"])
        # As under torchrun, whose own store is at another port.
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE=str(url == "tcp"), MASTER_PORT="1")
        if url != "tcp":
            os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
        if url != "file with numbers":
            os.environ.update(OMPI_COMM_WORLD_RANK=rank, OMPI_COMM_WORLD_SIZE="2")
        meeting = {
            "tcp": f"tcp://127.0.0.1:{port}",
            "file": f"file://{tmp_path}/store",
            "file with numbers": f"file://{tmp_path}/store?rank={rank}&world_size=2",
        }[url]
        assert timm.init_distributed_device_so("cpu", dist_url=meeting)["distributed"]
        assert url == "file with numbers" or exported() == [rank, rank, "2"]
        assert {address.ip for address in listening()} == {"127.0.0.1"}
        places = {"tcp": ("127.0.0.1", port) in listening(), "file": any(tmp_path.iterdir())}
        return use_everything(int(rank)), torch_sum(int(rank)), places

    places = {"tcp": url == "tcp", "file": url != "tcp"}
    assert launch(main, n=2)[0] == ({3}, 3, places)


@pytest.mark.parametrize(
    "url", ["localhost:29500", "127.0.0.1:80", "tcp://localhost", "/store", "tcp://:80"]
)
def test_a_url_that_names_no_place_is_refused(url):
    with pytest.raises(abreast.ConfigError, match="Write 'tcp://host:port'"):
        timm.init_distributed_device_so("cpu", dist_url=url)


def test_dist_backend_is_the_default_groups_or_the_caller_is_told():
    def main():
        timm.init_distributed_device_so("cpu", dist_backend="cpu:gloo")
        with pytest.warns(abreast.AbreastWarning, match="dist_backend='mpi' is ignored"):
            timm.init_distributed_device_so("cpu", dist_backend="mpi")
        return dist.get_backend(), torch_sum(dist.get_rank())

    assert launch(main, n=2) == [("cpu:gloo", 3)] * 2


def test_the_drop_ins_are_attributes_that_import_none_of_the_originals():
    def main():
        originals = "demucs", "dora", "timm", "lightning", "pytorch_lightning", "lightning_fabric"
        sys.modules.update(dict.fromkeys(originals))  # Importing one of these now fails.
        assert "abreast.compat" not in sys.modules
        compat = attrgetter("compat")(abreast)  # cloudpickle would import a plain attribute.
        return [getattr(compat, name).__name__ for name in ("demucs", "timm", "lightning")]

    assert launch(main, n=1) == [[demucs.__name__, timm.__name__, lightning.__name__]]
