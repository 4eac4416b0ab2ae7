"""A model on the meta device is filled alike at any count, and any model can be exported."""

import resource
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import abreast
from harness import launch
from tests.shard.cases import Net, Normed, Tied, joined, slices


def reset(module):
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()


def mixed():
    torch.manual_seed(0)
    model = nn.Sequential(Tied(), Net(Normed).double(), nn.Linear(3, 1).bfloat16())
    model[0].requires_grad_(False)
    return model


def fill_and_export(folder):
    world, filled = abreast.init(seed=0), {}
    for name, options in {"init": {}, "both": {"weights": folder / "part.safetensors"}}.items():
        with torch.device("meta"):
            model = Net(Normed)
        filled[name] = slices(world.shard_model(model, init=reset, **options))

    folder /= str(world.size)
    sharded = world.shard_model(mixed())
    world.export(sharded, folder / "sharded")
    world.export(sharded, folder / "trainable", trainable_only=True)
    world.export(torch.compile(world.replicate(mixed())), folder / "compiled")
    world.on_main(world.export, mixed(), folder / "on main")
    theirs = Net(Normed).double()
    theirs.load_state_dict(mixed()[1].state_dict())
    world.export(fully_shard(theirs), folder / "fully_shard")

    # A full disk spoils no earlier export, and all ranks hear of it.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    large = world.shard_model(nn.Sequential(*(nn.Linear(200, 200) for _ in range(3))))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    with pytest.raises(abreast.CheckpointError, match=r"could not export to .*File too large"):
        world.export(large, folder / "sharded")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return filled


def test_filling_and_export_do_not_depend_on_the_count(tmp_path):
    given = {f"layers.1.{name}": value for name, value in Normed().state_dict().items()}
    save_file(given, tmp_path / "part.safetensors")
    one, three = (launch(fill_and_export, tmp_path, n=n) for n in (1, 3))

    for name in ("init", "both"):
        state = joined([one[0][name]])
        torch.testing.assert_close(joined([each[name] for each in three]), state, rtol=0, atol=0)
        assert not torch.equal(state["layers.0.up.weight"], state["layers.2.up.weight"])
        assert 0.1 < state["layers.0.up.weight"].std() < 0.4
    assert all(torch.equal(state[name], value) for name, value in given.items())

    whole = mixed().state_dict()
    expected = {
        **dict.fromkeys(["sharded", "compiled", "on main"], whole),
        "trainable": {name: value for name, value in whole.items() if not name.startswith("0.")},
        "fully_shard": mixed()[1].state_dict(),
    }
    for folder in tmp_path.glob("[13]/*"):
        assert [file.name for file in folder.iterdir()] == ["model.safetensors"]
        found = load_file(folder / "model.safetensors")
        torch.testing.assert_close(found, dict(expected[folder.name]), rtol=0, atol=0)
    assert len(list(tmp_path.glob("[13]/*"))) == 10
