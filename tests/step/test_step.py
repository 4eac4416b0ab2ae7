"""A step by itself, among threads: its states, its one round, and what `abort` puts back."""

import copy

import pytest
import torch
from torch import nn

import abreast
from abreast.comm.scope import Scope
from abreast.grad.reducer import Reducer
from abreast.model.replicas import Replicas
from abreast.order.plan import count_passes, deal
from abreast.pieces import Loop, Piece
from abreast.step.health import Health
from abreast.step.step import Context, State, Step
from threads import every_backend, on_threads

ROWS = torch.randn(7, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Net(nn.Sequential):
    def __init__(self, norm):
        torch.manual_seed(0)
        super().__init__(nn.Linear(3, 4), *[nn.BatchNorm1d(4)] * norm, nn.Tanh(), nn.Linear(4, 1))
        if norm:
            self.register_buffer("calls", torch.zeros(()))
        self.double()

    def loss(self, rows):
        if hasattr(self, "calls"):
            self.calls += 1
        return self(rows).square().mean()


class Rank:
    def __init__(self, group, model, bitwise=False):
        self.group, self.model = group, copy.deepcopy(model)
        scope = Scope(group, torch.device("cpu"))
        replicas = Replicas(scope, bitwise)
        replicas.add(self.model, True, None)
        reducer = Reducer(group, {}, overlaps=not bitwise)
        self.context = Context(scope, replicas, reducer, Health(scope, replicas), bitwise)

    def begin(self, rows, micro=None):
        rank, ranks = self.group.rank, self.group.size
        holders = (rank,) if micro else range(min(len(rows), ranks))
        pieces = [
            Piece(rows[start:stop], stop - start, number, 0, holders, None, 0)
            for number, start, stop in deal(len(rows), micro, rank=rank, ranks=ranks)
        ]
        loop = Loop(0, len(rows), count_passes(len(rows), micro), micro, pieces, True, 0)
        return Step(self.context, loop)

    def through(self, step, counted=False):
        for piece in step.loop.pieces:
            step.piece(piece)
            loss = self.model.loss(piece.data)
            step.backward_counted(loss, piece.size, {}) if counted else loss.backward()
        return step

    def gradients(self):
        return [None if p.grad is None else p.grad.clone() for p in self.model.parameters()]


@every_backend
@pytest.mark.parametrize(
    ("size", "micro", "bitwise", "norm"),
    [(7, None, False, True), (2, None, False, True), (7, 2, False, False), (7, 1, True, False)],
)
def test_steps_add_one_process_s_gradient_to_what_was_there(backend, size, micro, bitwise, norm):
    model = Net(norm)

    def work(group):
        rank = Rank(group, model, bitwise)
        for number in range(6):
            assert rank.through(rank.begin(ROWS[:size], micro), counted=number % 2).end()
        return rank.gradients(), rank.model.state_dict()

    results = on_threads(work, n=3, backend=backend, bucket_bytes=40)
    for _ in range(6):
        model.loss(ROWS[:size]).backward()
    expected = [p.grad for p in model.parameters()], model.state_dict()
    torch.testing.assert_close(results, [expected] * 3, rtol=0, atol=1e-11)


def test_the_states_follow_one_another():
    model = Net(False)

    def work(group):
        rank = Rank(group, model)
        step = rank.begin(ROWS)
        seen = [step.state, rank.through(step).state]
        group.heartbeat.round_began.append(lambda *_: seen.append(step.state))
        step.end()
        step.abort()
        return [*seen, step.state]

    assert on_threads(work, n=2) == [[State.OPEN, State.IN_PIECE, State.REPORTING, State.DONE]] * 2


@every_backend
@pytest.mark.parametrize("bitwise", [False, True])
def test_a_steady_step_has_one_round_and_in_shared_memory_nothing_else(backend, bitwise):
    model = Net(False)

    def work(group):
        rank, calls = Rank(group, model, bitwise), []
        group.heartbeat.round_began.append(lambda number, call: calls.append(call))
        for _ in range(6):
            calls.clear()
            rank.through(rank.begin(ROWS, 2), counted=True).end()
        return [call and call.name for call in calls]

    for first, *rest in on_threads(work, n=2, backend=backend, bucket_bytes=40):
        assert first == "the end of `for ... in batch`" and not any(rest)
        assert not rest or backend in ("gloo", "hierarchy")


@every_backend
@pytest.mark.parametrize("micro", [None, 3])
def test_an_aborted_step_leaves_gradients_and_buffers_as_it_found_them(backend, micro):
    model = Net(True)

    def work(group):
        rank = Rank(group, model)
        for _ in range(4):  # Until buckets leave early.
            rank.through(rank.begin(ROWS)).end()
        before = rank.gradients(), copy.deepcopy(rank.model.state_dict())
        step = rank.through(rank.begin(ROWS[1:], micro))
        with pytest.raises(abreast.ConfigError, match=r"rank 1 left `for \.\.\. in batch` early"):
            if group.rank == 1:
                step.abort()
                step.report_leaving("train.py:1")
            else:
                step.end()
        assert step.state is State.ABORTED
        torch.testing.assert_close(
            (rank.gradients(), rank.model.state_dict()), before, rtol=0, atol=0
        )
        rank.through(rank.begin(ROWS)).end()
        return rank.gradients()

    results = on_threads(work, n=2, backend=backend, bucket_bytes=40)
    for _ in range(5):
        model.loss(ROWS).backward()
    expected = [p.grad for p in model.parameters()]
    torch.testing.assert_close(results, [expected] * 2, rtol=0, atol=1e-11)


@pytest.mark.parametrize("backend", ["gloo", "hierarchy"])
def test_buckets_that_left_before_ranks_were_found_out_of_step_spoil_no_later_sum(backend):
    model = Net(False)

    def work(group):
        rank = Rank(group, model)
        for _ in range(4):
            rank.through(rank.begin(ROWS)).end()
        with pytest.raises(abreast.OutOfStep):
            if group.rank:
                rank.through(rank.begin(ROWS[:4])).end()
            else:
                group.barrier(abreast.comm.fingerprint.Call("elsewhere"))
        early = group.stream.started
        rank.through(rank.begin(ROWS)).end()
        return rank.gradients(), early > 0

    results = on_threads(work, n=2, backend=backend, bucket_bytes=40)
    for _ in range(5):
        model.loss(ROWS).backward()
    expected = [p.grad for p in model.parameters()]
    torch.testing.assert_close(results, [(expected, False), (expected, True)], rtol=0, atol=1e-11)
