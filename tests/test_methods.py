"""Each method's gradient against its formula, in float64, on the reference model."""

import dataclasses

import pytest
import reference
import torch
from helpers import tiny

from lihr_utils.methods import METHODS
from lihr_utils.methods.grok_transfer import transfer_embedding
from lihr_utils.runs.trainer import Trainer
from lihr_utils.tasks.modular import modular_task


class Formulas:
    """The weights as one vector, and the draws that a trainer's first step makes."""

    def __init__(self, trainer):
        self.step = trainer.next_step()
        self.x, self.y = self.step.inputs, self.step.labels
        self.shapes = {name: w.shape for name, w in trainer.model.named_parameters()}
        self.w = torch.cat([w.detach().flatten() for w in trainer.parameters])
        self.masks = None

    def gaussian(self):
        options = {"generator": self.step.noise_generator, "device": self.w.device}
        shapes = [self.w.shape] if self.w.is_cuda else self.shapes.values()  # a GPU draws it flat
        parts = [torch.randn(s, dtype=torch.float64, **options) for s in shapes]
        return torch.cat([part.flatten() for part in parts])

    def logits(self, w, x, partners=None, alpha=0.0):
        parts = w.split([shape.numel() for shape in self.shapes.values()])
        named = {k: v.view(s) for (k, s), v in zip(self.shapes.items(), parts, strict=True)}
        return reference.logits(named, x, partners, alpha, masks=self.masks)

    def losses(self, w, partners=None, alpha=0.0):
        return reference.cross_entropy(self.logits(w, self.x, partners, alpha), self.y)

    def gradient(self, objective):
        w = self.w.clone().requires_grad_()
        return torch.autograd.grad(objective(w), w)[0]

    def weight_decay(self):
        return self.gradient(lambda w: self.losses(w).mean())

    dropout = grok_transfer = weight_decay

    def sam(self, rho):
        g = self.weight_decay()
        return self.gradient(lambda w: self.losses(w + rho * g / g.norm()).mean())

    def frob_sam(self, rho, penalty, samples):
        zs = [self.gaussian() for _ in range(samples)]

        def objective(w):
            noisy = torch.stack([self.losses(w + rho * z).mean() for z in zs])
            return self.losses(w).mean() + penalty / (2 * rho**2) * noisy.var(correction=1)

        return self.gradient(objective)

    def nso(self, sigma):
        u = sigma * self.gaussian()
        return self.gradient(lambda w: (self.losses(w + u) + self.losses(w - u)).mean() / 2)

    def data_aug(self):
        gx = self.step.draw_partners()
        return self.gradient(lambda w: reference.cross_entropy(self.logits(w, gx), self.y).mean())

    def mixup(self):
        share = torch.rand((), generator=self.step.partner_generator).item()
        order = torch.randperm(len(self.x), generator=self.step.partner_generator)
        one_hot = torch.eye(7, dtype=torch.float64, device=self.w.device)[self.y]
        soft = (1 - share) * one_hot + share * one_hot[order]

        def objective(w):
            log_p = self.logits(w, self.x, self.x[order], share).log_softmax(dim=1)
            return -(soft * log_p).sum(dim=1).mean()

        return self.gradient(objective)

    def lihr_rand(self, alpha, sigma, partners):
        u, gx = sigma * self.gaussian(), self.step.draw_partners()
        return self.gradient(lambda w: self.losses(w + u, gx, alpha).mean())

    def lihr_max(self, alpha, sigma, candidates):
        u, drawn = sigma * self.gaussian(), [self.step.draw_partners() for _ in range(candidates)]

        def objective(w):
            return torch.stack([self.losses(w + u, gx, alpha) for gx in drawn]).amax(dim=0).mean()

        return self.gradient(objective)


CASES = {
    "weight_decay": ({}, 1, 0),
    "dropout": ({}, 1, 0),
    "sam": ({"rho": 0.3}, 2, 0),
    "frob_sam": ({"rho": 0.02, "penalty": 0.1, "samples": 3}, 4, 0),
    "nso": ({"sigma": 0.05}, 2, 0),
    "data_aug": ({}, 1, 0),
    "mixup": ({}, 1, 0),
    "grok_transfer": ({}, 1, 0),
    "lihr_rand": ({"alpha": 0.3, "sigma": 0.05, "partners": "orbit"}, 1, 0),
    "lihr_max": ({"alpha": 0.3, "sigma": 0.05, "candidates": 3}, 1, 3),
}


def record_dropout_masks(model):
    masks = []
    for block in model.blocks:
        block.dropout.register_forward_hook(
            lambda _, inputs, output: masks.append((output != 0).double().transpose(0, 1) / 0.9)
        )
    return masks


@pytest.mark.parametrize("method", METHODS)
def test_the_gradient_is_that_of_the_formula_and_the_weights_come_back(method, device):
    settings, gradient_passes, forward_passes = CASES[method]
    trainer = Trainer(tiny(method=method, **settings), device)
    trainer.model.double()
    formulas = Formulas(trainer)
    masks = record_dropout_masks(trainer.model)

    trainer.rule(trainer.next_step())

    if method == "dropout":
        assert float(torch.cat(masks[:2]).eq(0).double().mean()) == pytest.approx(0.1, abs=0.03)
        formulas.masks = iter(masks)
    gradient = torch.cat([w.grad.flatten() for w in trainer.parameters])
    torch.testing.assert_close(
        gradient, getattr(formulas, method)(**settings), rtol=1e-8, atol=1e-11
    )
    assert torch.equal(torch.cat([w.flatten() for w in trainer.parameters]), formulas.w)
    assert trainer.cost["gradient_passes"] == gradient_passes
    assert trainer.cost["forward_passes"] == forward_passes


@pytest.mark.parametrize("method", METHODS)
def test_no_rule_reads_a_value_back_from_the_device(method):
    """Meta tensors have no values, and refuse to mix with CPU ones, much as a GPU's do."""
    trainer = Trainer(tiny(method=method), torch.device("cpu"))
    step, model = trainer.next_step(), trainer.model.to("meta")
    on_device = dataclasses.replace(
        step,
        parameters=list(model.parameters()),
        inputs=step.inputs.to("meta"),
        labels=step.labels.to("meta"),
        draw_partners=lambda: step.draw_partners().to("meta"),
    )
    trainer.rule(on_device)
    assert all(weight.grad.is_meta for weight in model.parameters())


@pytest.mark.parametrize("model", ["transformer", "llama"])
@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"dropout"}))
def test_micro_batches_give_the_gradient_of_the_whole_batch(method, model):
    def gradient(**changes):
        trainer = Trainer(tiny(method=method, model=model, **changes), torch.device("cpu"))
        trainer.rule(trainer.next_step())
        return torch.cat([w.grad.flatten() for w in trainer.parameters]), trainer.cost

    (whole, cost), (in_parts, same_cost) = gradient(), gradient(micro_batch_size=5)
    assert (in_parts - whole).norm() < 1e-3 * whole.norm()
    assert cost == same_cost


def test_sam_at_a_zero_gradient_stays_finite():
    trainer = Trainer(tiny(method="sam"), torch.device("cpu"))
    step = trainer.next_step()
    trainer.rule(dataclasses.replace(step, forward=lambda *x: step.forward(*x) * 0))
    assert all(weight.grad.eq(0).all() for weight in trainer.parameters)


def test_the_transferred_embedding_is_one_that_generalises():
    task = modular_task("add", p=47, train_fraction=0.8)
    factor = torch.zeros(task.vocab_size, 4)
    report = transfer_embedding(factor, task.train_inputs, task.train_labels, 0, max_steps=3000)
    assert report["validation_acc"] > 0.3
    # A sum modulo p is learnt as points on circles: a few frequencies hold most of the power.
    power = torch.fft.rfft(factor[:47], dim=0)[1:].abs().square().sum(dim=1)
    assert power.topk(3).values.sum() > 0.6 * power.sum()


@pytest.mark.parametrize("rank", [4, 16])
def test_on_the_quadratic_the_transferred_embedding_joins_each_number_to_its_negative(rank):
    task = modular_task("quad", p=47)
    factor = torch.zeros(task.vocab_size, rank)
    transfer_embedding(factor, task.train_inputs, task.train_labels, 0, max_steps=1000)
    distances = torch.cdist(factor[1:47], factor[1:47]).fill_diagonal_(torch.inf)
    numbers, nearest = torch.arange(1, 47), distances.argmin(dim=1) + 1
    assert (nearest == 47 - numbers).double().mean() > 0.8
