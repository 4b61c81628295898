"""The operator and all that is built on it, against dense float64 matrices; and its pitfalls."""

import copy
import warnings
import weakref
from types import SimpleNamespace

import pytest
import reference
import torch
from helpers import approx, mean_square, weights_model
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import lihr_utils as lihr
from lihr_utils.models.transformer import Transformer


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def dense(H):
    return H @ torch.eye(H.shape[0], dtype=H.dtype)


@pytest.fixture(scope="module")
def small():
    """A transformer, its data, and the dense Hessian of the reference implementation."""
    torch.manual_seed(0)
    model, task = Transformer(7, 5, 4, width=4, heads=2).double(), lihr.modular_task("add", 5)
    x, y = task.train_inputs, task.train_labels
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    w = nn.utils.parameters_to_vector(model.parameters()).detach()

    def matrix(rows):
        def loss(flat):
            parts = flat.split([shape.numel() for shape in shapes.values()])
            named = {k: v.view(s) for (k, s), v in zip(shapes.items(), parts, strict=True)}
            logits = reference.logits(named, x[rows], heads=2)
            return reference.cross_entropy(logits, y[rows]).mean()

        return torch.func.hessian(loss)(w)

    batches = list(zip(x.split(5), y.split(5), strict=True))  # 5, 5 and 2 examples
    H = lihr.Hessian(model, cross_entropy, batches)
    return SimpleNamespace(
        model=model, x=x, y=y, w=w, batches=batches, H=H, matrix=matrix, A=matrix(slice(None))
    )


def positive_part(A, v):
    values, vectors = torch.linalg.eigh(A)
    return float(values.clamp(min=0) @ (v @ vectors) ** 2)


@pytest.mark.parametrize("kind", ["uneven", "one", "iterator", "shuffling loader"])
def test_products_equal_the_dense_hessians(small, kind, device):
    x, y = small.x.to(device), small.y.to(device)
    uneven = list(zip(x.split(5), y.split(5), strict=True))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 5, shuffle=True)
    batches = {"uneven": uneven, "one": [(x, y)], "iterator": iter(uneven)}.get(kind, loader)
    H = lihr.Hessian(copy.deepcopy(small.model).to(device), cross_entropy, batches)
    V = torch.randn(len(small.w), 3, dtype=torch.float64)
    assert H.shape == small.A.shape
    torch.testing.assert_close((H @ V).cpu(), small.A @ V, rtol=1e-9, atol=1e-11)
    torch.testing.assert_close((H @ V[:, 0]).cpu(), small.A @ V[:, 0], rtol=1e-9, atol=1e-11)
    estimate = lihr.trace(H, 32)
    assert abs(estimate.value - small.A.trace()) < 4 * estimate.stderr


def test_a_subset_of_parameters_gives_a_block_in_the_models_order(small):
    model = small.model
    H = lihr.Hessian(model, cross_entropy, small.batches, parameters=["head.*", model.embed.weight])
    names = [name for name, w in model.named_parameters() for _ in range(w.numel())]
    chosen = torch.tensor([name.startswith(("head", "embed")) for name in names])
    torch.testing.assert_close(dense(H), small.A[chosen][:, chosen])
    assert torch.equal(H.weights(), small.w[chosen])


@pytest.mark.parametrize("estimator", [lihr.trace, lihr.hutchinson, lihr.hutchpp])
def test_traces_agree_with_the_dense_one(small, estimator):
    estimate = estimator(small.H, probes=128)
    assert abs(estimate.value - small.A.trace()) < 4 * estimate.stderr
    assert estimate.stderr < 0.2 * small.A.norm()


def test_separate_probes_have_the_standard_error_that_theory_gives(small):
    variance = 0.0
    for rows in (slice(0, 5), slice(5, 10), slice(10, 12)):
        part = small.matrix(rows) * (rows.stop - rows.start) / 12
        variance += 2 * (part.square().sum() - part.diag().square().sum())
    assert lihr.trace(small.H, 300, sketch=0).stderr == approx((variance / 300).sqrt(), rel=0.15)


def test_the_spectrum_agrees_with_the_dense_one(small):
    truth = torch.linalg.eigvalsh(small.A)
    spectrum = lihr.slq(small.H, steps=40, probes=4)
    torch.testing.assert_close(spectrum.nodes[[0, -1]], truth[[0, -1]])
    distance = (spectrum.nodes[:, None] - truth).abs().amin(dim=1)
    assert (distance <= spectrum.residuals + 1e-9).all()
    same_probes = lihr.slq(small.A, steps=40, probes=4)
    torch.testing.assert_close(spectrum.nodes, same_probes.nodes, rtol=1e-5, atol=1e-6)

    top = lihr.top_eigenvalues(small.H, k=3, rtol=1e-8)
    torch.testing.assert_close(top.values, truth[-3:].flip(0))
    residuals = (small.A @ top.vectors - top.vectors * top.values).norm(dim=0)
    torch.testing.assert_close(top.residuals, residuals, rtol=1e-3, atol=1e-12)


def test_the_positive_form_agrees_with_the_dense_one_for_the_mean_and_for_each_example(small):
    whole = lihr.Hessian(small.model, cross_entropy, [(small.x, small.y)])
    truth = positive_part(small.A, small.w)
    assert truth > 1.5 * float(small.w @ small.A @ small.w), "the negative part should matter"
    assert lihr.positive_form(whole, small.w, steps=600).value == approx(truth, rel=1e-5)
    rough = lihr.positive_form(whole, small.w, steps=64)
    assert rough.value == approx(truth, rel=0.05)
    assert rough.drift > 0

    singles = [(small.x[i : i + 1], small.y[i : i + 1]) for i in range(3)]
    each = [positive_part(small.matrix(slice(i, i + 1)), small.w) for i in range(3)]
    H = lihr.Hessian(small.model, cross_entropy, singles)
    form = lihr.positive_form(H, small.w, steps=200, each_batch=True)
    assert form.per_batch == approx(each, rel=1e-3)
    assert form.value == approx(sum(each) / 3, rel=1e-3)
    assert lihr.positive_form(H, 0 * small.w).value == 0


def test_a_llama_with_fused_attention_gives_the_product_of_eager_attention(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 11}
    tokens = torch.randint(11, (3, 5), generator=torch.Generator().manual_seed(0)).to(device)
    products = []
    for attention in ("sdpa", "eager"):
        config = transformers.LlamaConfig(
            num_attention_heads=2, attention_dropout=0.5, attn_implementation=attention, **sizes
        )
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config).to(device).train()
        assert model.config._attn_implementation == attention
        batch = transformers.BatchEncoding({"input_ids": tokens, "labels": tokens})
        H = lihr.Hessian(model, lambda model, batch: model(**batch).loss, [batch])
        products.append(H @ torch.randn(H.shape[0]))
    assert products[0].norm() > 1
    torch.testing.assert_close(*products, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", ["encoder", "lstm", "convolution"])
def test_torchs_own_layers_agree_with_finite_differences(kind, device):
    torch.manual_seed(0)
    model = {
        "encoder": nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True),
        "lstm": nn.LSTM(4, 3, batch_first=True),
        "convolution": nn.Sequential(nn.Conv1d(5, 2, 3), nn.BatchNorm1d(2), nn.Tanh()),
    }[kind].to(device)
    x = torch.randn(3, 5, 4, device=device)

    def loss(model, batch):
        output = model(batch[0])
        return (output[0] if kind == "lstm" else output).sin().mean()

    H = lihr.Hessian(model, loss, [(x,)])
    v, gradients = torch.randn(H.shape[0], device=device), []
    for sign in (1, -1):
        moved = copy.deepcopy(model).double().eval().cpu()
        nn.utils.vector_to_parameters(
            (H.weights().double() + sign * 1e-6 * v).cpu(), moved.parameters()
        )
        gradient = torch.autograd.grad(loss(moved, (x.double().cpu(),)), list(moved.parameters()))
        gradients.append(torch.cat([part.flatten() for part in gradient]))
    expected = ((gradients[0] - gradients[1]) / 2e-6).float()
    torch.testing.assert_close((H @ v).cpu(), expected, rtol=1e-2, atol=1e-3)


ONE = [(torch.ones(1, 1),)]


def test_linear_and_unused_parameters_have_zero_curvature():
    model = weights_model(a=1.0, b=1.0, c=1.0)
    H = lihr.Hessian(model, lambda m, _: m.a**2 + 3 * m.b, ONE)
    assert torch.equal(dense(H), torch.diag(torch.tensor([2.0, 0, 0])).double())
    assert not dense(lihr.Hessian(model, lambda m, _: 3 * m.b, ONE)).any()


def test_batches_count_by_their_size_or_by_a_given_weight():
    model = nn.Linear(1, 1, bias=False)
    batches = [(torch.tensor([[1.0], [1.0]]),), (torch.empty(0, 1),), (torch.tensor([[4.0]]),)]
    assert dense(lihr.Hessian(model, mean_square, batches)).item() == 12

    def masked(model, batch):
        return model(batch["x"])[batch["mask"]].square().mean()

    x = torch.tensor([[[1.0], [1.0]], [[4.0], [9.0]], [[9.0], [9.0]]])
    masks = torch.tensor([[True, True], [True, False], [False, False]])
    tokens = [{"x": row[None], "mask": mask[None]} for row, mask in zip(x, masks, strict=True)]
    H = lihr.Hessian(model, masked, tokens, weight=lambda batch: batch["mask"].sum())
    assert dense(H).item() == 12
    assert lihr.trace(H).value == approx(12, rel=1e-6)


def test_tied_weights_count_once():
    model = weights_model(a=1.0)
    model.b = model.a
    for selection in (None, "b"):
        H = lihr.Hessian(model, lambda m, _: (m.a * m.b) ** 2 / 2, ONE, parameters=selection)
        assert dense(H).tolist() == [[6]]


def test_dropout_is_off_and_gradients_are_on_whatever_the_caller_has_set():
    H = lihr.Hessian(nn.Sequential(nn.Dropout(0.5), nn.Linear(1, 1, bias=False)), mean_square, ONE)
    for context in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with context():
            assert {dense(H).item() for _ in range(10)} == {2}


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("in_place", torch.zeros(()))
        self.register_buffer("rebound", torch.zeros(()))

    def forward(self, x):
        self.in_place += 1
        self.rebound = self.rebound + 1
        return x


hessian = lihr.Hessian


TOOLS = {
    "product": lambda *a: dense(hessian(*a)),
    "trace": lambda *a: lihr.trace(hessian(*a)),
    "hutchinson": lambda *a: lihr.hutchinson(hessian(*a)),
    "hutchpp": lambda *a: lihr.hutchpp(hessian(*a)),
    "slq": lambda *a: lihr.slq(hessian(*a)),
    "top": lambda *a: lihr.top_eigenvalues(hessian(*a)),
    "positive": lambda *a: lihr.positive_form(H := hessian(*a), H.weights(), each_batch=True),
    "coreset": lambda *a: lihr.coreset(hessian(*a)),
    "invariant": lambda *a: lihr.invariant_trace(*a, mix=lambda batch, _: batch),
    "perturbed": lihr.perturbed_loss,
    "average": lambda *a: lihr.average_sharpness(*a, rho=0.1),
    "worst": lambda *a: lihr.worst_sharpness(*a, rho=0.1),
    "compression": lihr.compression_bound,
}


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("tool", TOOLS)
def test_the_users_model_is_left_exactly_as_it_was(tool, fails):
    torch.manual_seed(0)
    layers = nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(), Counting(), nn.Linear(3, 1)
    model, batches = nn.Sequential(*layers), [(torch.randn(4, 2),), (torch.randn(3, 2),)]
    model[2].eval()
    model[0].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones(3, 2)

    def snapshot():
        flags = [m.training for m in model.modules()] + [
            w.requires_grad for w in model.parameters()
        ]
        gradients = [None if w.grad is None else w.grad.tolist() for w in model.parameters()]
        values = {name: (id(x), x.tolist()) for name, x in model.state_dict(keep_vars=True).items()}
        return flags, gradients, values, torch.get_rng_state().tolist()

    before, calls = snapshot(), []

    def loss(model, batch):
        calls.append(output := model(batch[0]).sigmoid().mean())
        if fails and len(calls) == 2:
            raise KeyboardInterrupt
        return output

    with pytest.raises(KeyboardInterrupt) if fails else warnings.catch_warnings(action="error"):
        TOOLS[tool](model, loss, batches)
    assert snapshot() == before


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batches": []}, "batches is empty"),
        ({"batches": torch.utils.data.DataLoader([])}, "batches is empty"),
        ({"batches": (torch.ones(3, 1), torch.ones(3))}, r"write \[batch\]"),
        ({"loss": lambda m, b: m(b[0]).repeat(2, 1)}, r"returned shape \(2, 1\)"),
        ({"loss": lambda m, b: 0.5}, "returned float"),
        ({"loss": lambda m, b: m(b[0]).sum() * torch.nan}, "returned nan"),
        ({"model": nn.Linear(1, 1).requires_grad_(False)}, "no trainable parameter"),
    ],
)
def test_bad_data_losses_and_models_are_named(tool, changes, message):
    arguments = {"model": nn.Linear(1, 1), "loss": mean_square, "batches": ONE} | changes
    with pytest.raises(ValueError, match=message):
        TOOLS[tool](*arguments.values())


def test_other_mistakes_are_named():
    model = weights_model(a=0.0)
    with pytest.raises(ValueError, match="matches no trainable parameter"):
        lihr.Hessian(model, mean_square, ONE, parameters=["b*"])
    with pytest.raises(ValueError, match="of length 1"):
        lihr.Hessian(model, mean_square, ONE) @ torch.ones(2)
    with pytest.raises(ValueError, match="does not depend on a trainable parameter"):
        dense(lihr.Hessian(model, lambda m, _: m.a.detach(), ONE))
    with pytest.raises(ValueError, match="second derivative is not"):
        dense(lihr.Hessian(model, lambda m, _: m.a**1.5, ONE))
    with pytest.warns(UserWarning, match="bfloat16 weights keep two or three digits"):
        lihr.Hessian(nn.Linear(1, 1).bfloat16(), mean_square, ONE)


@pytest.mark.parametrize("tool", ["200 products", "trace", "slq", "invariant"])
def test_one_graph_is_alive_at_a_time_and_none_afterwards(tool):
    class Marker:
        """Lives as long as the graph whose node it is pinned to."""

    alive, model = weakref.WeakSet(), nn.Linear(2, 1)
    model.weight.grad = torch.ones(1, 2)

    def loss(model, batch):
        assert not alive
        output = model(batch[0])
        alive.add(output.grad_fn.metadata.setdefault("marker", Marker()))
        return output.sin().mean()

    arguments = model, loss, [(torch.randn(3, 2),) for _ in range(3)]
    with warnings.catch_warnings(action="error"):
        if tool in TOOLS:
            TOOLS[tool](*arguments)
        else:
            H = hessian(*arguments)
            assert not any((H @ torch.ones(3)).requires_grad for _ in range(200))
    assert not alive
    assert model.weight.grad.tolist() == [[1, 1]]


class MergingAdapter(nn.Linear):
    """Folds its adapter into the weight in eval mode, as loralib's layers do."""

    def __init__(self):
        super().__init__(1, 1, bias=False)
        self.adapter, self.merged = nn.Parameter(torch.ones(1, 1)), False

    def train(self, mode=True):
        self.weight.data += self.adapter.data * (int(not mode) - self.merged)
        self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter)


def test_an_adapter_that_merges_in_eval_mode_is_measured_and_left_unmerged():
    model = MergingAdapter()
    H = lihr.Hessian(model, mean_square, [(torch.ones(1, 1),)], parameters="adapter")
    assert (lihr.trace(H).value, model.merged) == (2, False)


@pytest.mark.parametrize("options", [{"sparse": True}, {"max_norm": 0.1}])
def test_unusual_embeddings_are_measured_and_left_alone(options):
    model = nn.Embedding(3, 2, **options)
    before = model.weight.detach().clone()
    H = lihr.Hessian(model, mean_square, [(torch.tensor([1]),)])
    assert (H @ torch.ones(6)).tolist() == [0, 0, 1, 1, 0, 0]
    assert torch.equal(model.weight, before)


class OnceTanh(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x.tanh())
        return x.tanh()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, slope):
        return slope * (1 - context.saved_tensors[0] ** 2)


def test_a_graph_that_would_lose_curvature_is_refused():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    def trace(second_layer, parameters=None):
        def loss_fn(model, batch):
            return second_layer(model[0](batch[0])).square().mean()

        return lihr.trace(
            lihr.Hessian(model, loss_fn, [(torch.ones(3, 2),)], parameters=parameters)
        )

    with pytest.raises(ValueError, match="once_differentiable"):
        trace(lambda x: model[1](OnceTanh.apply(x)))
    assert trace(lambda x: model[1](OnceTanh.apply(x)), "1.*").value > 0
    with pytest.raises(ValueError, match="use_reentrant=False"):
        trace(lambda x: checkpoint(model[1], x, use_reentrant=True), "1.*")
    assert trace(lambda x: checkpoint(model[1], x, use_reentrant=False)) == trace(model[1])
    with pytest.warns(UserWarning, match="none of the selected"):
        trace(lambda x: x, "1.*")


def test_a_loaders_batch_is_not_taken_for_a_list_of_batches_but_ragged_token_ids_are():
    with pytest.raises(ValueError, match=r"write \[batch\] for one"):
        lihr.Hessian(nn.Linear(3, 1), mean_square, [torch.ones(4, 3), torch.ones(4, 1)])
    ids = [torch.zeros(2, 3).long(), torch.zeros(2, 5).long()]
    H = lihr.Hessian(nn.Embedding(1, 1), lambda model, batch: model(batch).square().mean(), ids)
    assert lihr.trace(H).value == approx(2, rel=1e-4)
