"""Holds each private name of torch's to the behaviour that abreast relies on."""

import importlib.util
import re

import pytest
import torch

from abreast import AbreastError
from abreast.runtime import torch_private as private
from harness import ROOT, launch


def test_the_version_counts_changes_in_place():
    tensor = torch.zeros(2)
    before = private.version(tensor)
    tensor.add_(1)
    assert private.version(tensor) == before + 1


def test_many_tensors_are_copied_and_added_whatever_their_strides():
    sources, targets = [torch.rand(2, 3).T, torch.rand(())], [torch.empty(3, 2), torch.empty(())]
    private.copy_each(targets, sources)
    assert all(map(torch.equal, targets, sources))
    private.add_each(targets, sources)
    private.add_each(targets, 1)
    assert all(map(torch.equal, targets, [2 * source + 1 for source in sources]))


def test_the_largest_of_each_keeps_a_nan():
    tensors = [torch.tensor([1.0, -3.0]), torch.tensor([torch.nan, 2.0]), torch.tensor(-torch.inf)]
    assert str([float(t) for t in private.largest_of_each(tensors)]) == "[3.0, nan, inf]"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernels_of_batch_norm_sum_by_channel_in_full_precision(dtype):
    x, gradient = torch.randn(2, 5, 3, 4, generator=torch.Generator().manual_seed(0)).to(dtype)
    variance, mean = torch.var_mean(x.float(), (0, 2), correction=0)
    torch.testing.assert_close(private.channel_moments(x, torch.float32), (mean, variance))
    scaled = (x - mean[:, None]) * variance[:, None]
    expected = [(gradient * scaled).sum((0, 2)), gradient.float().sum((0, 2))]
    torch.testing.assert_close(private.channel_sums(gradient, x, mean, variance), expected)


def test_a_callback_runs_at_the_end_of_its_own_backward_pass():
    a, b, seen = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True), []

    def hook(_):
        which = private.backward_pass_id()
        private.after_backward(lambda: seen.append((which, a.grad.item(), b.grad.item())))

    a.register_post_accumulate_grad_hook(hook)
    for _ in range(2):
        (a * b).backward()
    assert [grads for _, *grads in seen] == [[1, 1], [2, 2]]
    assert seen[0][0] != seen[1][0]


def test_backward_is_told_from_autograd_grad():
    a, b, seen = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True), []
    y = a * b
    leaves = [node for node, _ in y.grad_fn.next_functions]
    y.register_hook(lambda _: seen.append([private.will_accumulate(leaf) for leaf in leaves]))
    y.backward(retain_graph=True)
    y.backward(inputs=[b], retain_graph=True)
    torch.autograd.grad(y, [a])
    assert seen == [[True, True], [False, True], [False, False]]


def test_batch_norm_and_its_buffers_are_found():
    layer = torch.nn.BatchNorm3d(1, track_running_stats=False)
    assert isinstance(layer, private.BatchNorm)
    assert not isinstance(torch.nn.InstanceNorm1d(1), private.BatchNorm)
    assert private.own_buffers(layer)["running_mean"] is None


def test_modes_are_listed_and_replaced():
    with (
        torch.overrides.BaseTorchFunctionMode() as outer,
        torch.overrides.BaseTorchFunctionMode() as inner,
    ):
        assert private.modes() == [outer, inner]
        private.set_modes([inner])
        assert private.modes() == [inner]
        private.set_modes([outer, inner])
    assert private.modes() == []


def test_transforms_and_buffers_outside_the_state_dict_are_told():
    seen = [private.in_transform()]
    torch.func.grad(lambda x: seen.append(private.in_transform()) or x)(torch.ones(()))
    with torch.autograd.forward_ad.dual_level():
        assert [*seen, private.in_transform()] == [False, True, True]
    layer = torch.nn.BatchNorm1d(1)
    layer.register_buffer("cache", None, persistent=False)
    assert private.is_persistent(layer, "running_mean") and not private.is_persistent(
        layer, "cache"
    )


def test_a_worker_can_pass_for_the_main_process():
    def look(_):
        with private.outside_any_worker():
            inside = torch.utils.data.get_worker_info()
        return torch.utils.data.get_worker_info().id, inside

    def load():
        return list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=look))

    assert launch(load, n=1) == [[(0, None)]]


def test_a_name_that_torch_lacks_gives_the_same_result_or_a_clear_error(monkeypatch):
    for name in ("_foreach_copy_", "_foreach_add_", "_foreach_norm"):
        monkeypatch.delattr(torch, name)
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    spec = importlib.util.find_spec(private.__name__)
    spec.loader.exec_module(later := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(globals(), "private", later)
    test_many_tensors_are_copied_and_added_whatever_their_strides()
    test_the_largest_of_each_keeps_a_nan()
    with pytest.raises(AbreastError, match=r"has no `torch._C._current_graph_task_id`.*Upgrade"):
        later.backward_pass_id()


def test_no_other_module_uses_a_private_name_of_torch():
    pattern = re.compile(r"\b(torch|dist|nn)(\.\w+)*\._[a-zA-Z]|\._version\b|torch\.ops\.")
    users = [p.name for p in (ROOT / "src").rglob("*.py") if pattern.search(p.read_text())]
    assert users == ["torch_private.py"]
