"""Low precisions, compilation and Hugging Face models, against plain PyTorch."""

import pytest
import torch
from torch import nn

import abreast
from harness import both_transports, launch
from tests.train.oracle import Job, assert_learns_alike, in_one_process, on_ranks

pytestmark = both_transports


class Single(Job):
    def data(self):
        return [tensor.float() for tensor in super().data()]

    def model(self):
        return nn.Sequential(
            nn.Linear(4, 6), nn.BatchNorm1d(6, eps=0.1), nn.Tanh(), nn.Linear(6, 2)
        )


class MixedDtypes(Job):
    def model(self):
        dtypes = torch.float64, torch.float32, torch.bfloat16, torch.float16
        return nn.ModuleList(nn.Linear(4, 2, dtype=dtype) for dtype in dtypes)

    def loss(self, model, x, y):
        return sum((m(x.to(m.weight.dtype)) - y).square().mean() for m in model)


def test_mixed_dtypes_each_agree_to_their_own_rounding(transport):
    job = MixedDtypes()
    (state, order), *others = launch(on_ranks, job, False, n=3, transport=transport)
    torch.testing.assert_close([theirs for theirs, _ in others], [state] * 2, rtol=0, atol=0)
    for name, expected in in_one_process(job, order)[1].items():
        tolerance = (
            1e-11 if expected.dtype == torch.float64 else 2 * torch.finfo(expected.dtype).eps
        )
        torch.testing.assert_close(state[name], expected, rtol=0, atol=tolerance)


class Autocast(Single):
    def context(self):
        return torch.autocast("cpu", torch.bfloat16)


def test_bfloat16_autocast(transport):
    assert_learns_alike(Autocast(), transport=transport, tolerance=torch.finfo(torch.bfloat16).eps)


class Scaled(Single):
    """The scale starts too high for float16, so the first steps are skipped. Rank 2 starts idle."""

    batch_size = 2
    samples = 24

    def model(self):
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-15)
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))

    def loss(self, model, x, y):
        with torch.autocast("cpu", torch.float16):
            return self.scaler.scale(super().loss(model, x, y))

    def on_rank(self, world, model, batch):
        if not hasattr(self, "is_ready"):
            self.is_ready = world.replicate(self.scaler) is self.scaler
        super().on_rank(world, model, batch)

    def update(self, optimizer):
        self.scaler.step(optimizer)
        self.scaler.update()
        optimizer.zero_grad()
        self.scales = [*getattr(self, "scales", []), self.scaler.get_scale()]
        assert self.scales == [2**25, *[2**10] * self.steps][: len(self.scales)]


def test_a_replicated_scaler_skips_the_same_steps_quietly(transport, capfd):
    assert_learns_alike(Scaled(), transport=transport, tolerance=torch.finfo(torch.float16).eps)
    assert "not finite" not in capfd.readouterr().err


class Compiled(Job):
    """The oracle is not compiled. The ranks' loss, with its BatchNorm and `concat`, is."""

    backend = "aot_eager"

    def model(self):
        return Single().model().double()

    def loss(self, model, x, y, concat=lambda z: z):
        z = model(x)
        return (z - y).square().mean() + 0.1 * concat(z).square().mean().sqrt()

    def on_rank(self, world, model, batch):
        if not hasattr(self, "compiled"):
            self.compiled = torch.compile(self.loss, backend=self.backend, dynamic=True)
        for x, y in batch:
            self.compiled(model, x, y, world.concat).backward()


def test_a_compiled_step(transport):
    micro = 4 if transport == "torch" else None
    job = Compiled(steps=4, batch_size=8, samples=26, micro_batch_size=micro)
    assert_learns_alike(job, transport=transport)


def test_a_compiled_model_without_batch_norm_is_one_graph(transport):
    def main():
        world = abreast.init()
        model = world.replicate(nn.Linear(1, 1, bias=False))
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        for batch in world.loader(torch.tensor([[1.0], [3.0]]), 2):
            for x in batch:
                compiled(x).mean().backward()
        return model.weight.grad.item()

    assert launch(main, n=2, transport=transport) == [2, 2]


def test_an_optimizers_step_is_compiled_once_beside_a_checkpointer(tmp_path, transport):
    def main():
        world, graphs = abreast.init(), []
        weight = world.replicate(nn.Parameter(torch.zeros(1)))
        optimizer = torch.optim.SGD([weight], lr=1)
        world.checkpointer(tmp_path, {"optimizer": optimizer})
        step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(1) or graph)
        for number, batch in enumerate(world.loader(torch.ones(8), 2)):
            for x in batch:
                (weight * x).mean().backward()
            with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                step()
            optimizer.zero_grad()
        return weight.item(), len(graphs)

    assert launch(main, n=2, transport=transport) == [(-4, 1)] * 2


def test_a_hugging_face_model_with_its_own_containers(transport):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=11, hidden_size=8, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=8, hidden_dropout_prob=0, attention_probs_dropout_prob=0,
    )  # fmt: skip
    model = transformers.BertForMaskedLM(config).double()
    texts = [torch.randint(1, 11, (length,)) for length in (2, 7, 3, 5, 1, 6, 4)]
    encoding = transformers.BatchEncoding

    def collate(rows):
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        labels = ids.masked_fill(ids == 0, -100)
        return encoding({"input_ids": ids, "attention_mask": ids != 0, "labels": labels})

    def main():
        world = abreast.init()
        optimizer = torch.optim.SGD(world.replicate(model).parameters(), lr=0.1)
        for batch in world.loader(texts, 5, collate_fn=collate):
            for piece in batch:
                assert type(piece) is encoding
                world.backward(model(**piece).loss, count=piece.attention_mask.sum())
            optimizer.step()
            optimizer.zero_grad()
        loader = world.loader(texts, 1, collate_fn=collate)
        return model.state_dict(), world.map(lambda piece: model(**piece), loader, pad=0)

    results = launch(main, n=3, transport=transport)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in (texts[:5], texts[5:]):
        model(**collate(rows)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    outputs = [model(**collate([text])) for text in texts]
    logits = nn.utils.rnn.pad_sequence([output.logits[0] for output in outputs], batch_first=True)
    for state, output in results:
        torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=1e-11)
        assert type(output) is type(outputs[0]) and output.loss.shape == (7,)
        torch.testing.assert_close(output.logits, logits, rtol=0, atol=1e-11)
