"""`sharpness_study` on anyone's checkpoints."""

import weakref
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from scipy.stats import kendalltau
from torch import nn
from torch.nn import functional as F

import lihr_utils as lihr

BATCHES = [(torch.ones(2, 3, dtype=torch.float64),)]
ERRORS = [0.1, 0.3, 0.2, 0.4]


class Quartic(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.w = nn.Parameter(torch.full((3,), float(size), dtype=torch.float64))

    def forward(self, inputs):
        return inputs @ self.w**4


def mean_output(model, batch):
    return model(batch[0]).mean()


def study_of(models, errors=ERRORS, batches=BATCHES, **settings):
    settings = {"probes": 2, "progress": False} | settings
    return lihr.sharpness_study(models, mean_output, batches, errors, **settings)


def test_the_measures_and_their_ranks_are_those_of_a_closed_form():
    w, errors = np.arange(1.0, 9), [3, 1, 2, 5, 4, 8, 6, 7]
    found = study_of(
        [Quartic(size) for size in w],
        {"error": errors, "inverse": lambda model: 1 / model.w[0]},
        groups=list("abababab"),
        normalised_loss_fn=lambda model, batch: mean_output(model, batch) / 10,
        transform=lambda inputs, generator: 3 * inputs,
        alpha=0.5,
        rho_inf=0.1,
        rho_average=0.01,
        probes=24,
    )
    rise = 3 * w**4 * (1.1**4 - 1)
    exact = {"trace": 36 * w**2, "invariant_trace": 72 * w**2, "weight_norm": 3**0.5 * w}
    exact |= {"worst_inf": rise, "worst_inf_normalised": rise / 10, "inverse": 1 / w}
    for name, values in exact.items():
        assert list(found.measures[name]) == pytest.approx(values), name
    off = found.measures["average"] - 18 * 0.01**2 * w**4
    assert (off.abs() < 4 * found.measures["average_stderr"]).all()

    taus = found.correlations.set_index(["against", "group"]).sort_index()
    assert list(taus.loc["error", "All"].tau) == pytest.approx([kendalltau(w, errors)[0]] * 7)
    assert list(taus.loc["error", "a"].tau) == pytest.approx([4 / 6] * 7)
    assert list(taus.loc["inverse"].tau) == pytest.approx([-1] * 21)
    assert taus.loc["error", "All"].eval("low < tau < high").all()

    figure = found.plot()
    assert [ax.get_title() for ax in figure.axes] == ["error", "inverse"]
    assert list(figure.axes[0].lines[1].get_xdata()) == pytest.approx([4 / 6] * 7)
    assert [text.get_text() for text in figure.legends[0].texts] == ["All", "a", "b"]


@pytest.mark.parametrize("form", ["generator", "loaders", "mapping"])
def test_one_checkpoint_is_in_memory_at_a_time(form):
    alive, seen = weakref.WeakSet(), []

    def load(size):
        seen.append(len(alive))
        model = Quartic(size)
        model.cycle = [model]
        alive.update([model, model.w])
        return model

    loaders = {f"size {size}": partial(load, size) for size in range(1, 3)}
    generator = (each() for each in loaders.values())
    models = {"generator": generator, "loaders": list(loaders.values()), "mapping": loaders}[form]
    assert set(study_of(models, ERRORS[:2]).measures["status"]) == {"measured"}
    assert seen == [0, 0]


def test_every_model_meets_the_same_batches_of_a_loader_that_shuffles():
    rows = torch.utils.data.TensorDataset(torch.rand(9, 3, dtype=torch.float64))
    loader = torch.utils.data.DataLoader(rows, 5, shuffle=True, drop_last=True)
    assert study_of([Quartic(1)] * 4, batches=loader).measures["trace"].nunique() == 1


@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_errors_with_names_go_to_the_models_of_those_names(kind):
    found = study_of({"a": Quartic(1), "b": Quartic(2)}, kind({"b": 0.2, "a": 0.1})).measures
    assert found[["model", "error"]].to_numpy().tolist() == [["a", 0.1], ["b", 0.2]]


def test_errors_by_name_may_be_tensors_and_the_names_may_be_steps():
    models = {200: Quartic(2), 100: Quartic(1)}
    tensors = {100: torch.tensor(0.25), 200: torch.tensor(0.5)}
    for errors in (tensors, pd.Series([0.25, 0.5], range(100, 300, 100))):
        assert list(study_of(models, errors).measures["error"]) == [0.5, 0.25]


def test_a_checkpoint_that_fails_is_named_and_costs_no_other():
    models = [Quartic(1), Quartic("nan"), partial(open, "no such checkpoint"), Quartic(2)]
    with pytest.warns(UserWarning, match="Model [12] is left out"):
        found = study_of(models)
    assert list(found.measures["trace"]) == pytest.approx([36, np.nan, np.nan, 144], nan_ok=True)
    assert "must be finite" in found.measures["status"][1]
    assert list(found.measures["error"]) == ERRORS
    assert set(found.correlations["models"]) == {2}


def test_a_generator_of_another_length_than_the_errors_keeps_its_measures():
    with pytest.warns(UserWarning, match="error has 4 values for 1 models"):
        found = study_of(iter([Quartic(1)])).measures
    assert found["trace"].item() == pytest.approx(36)
    assert found["error"].isna().all()


def test_models_of_two_sizes_get_a_warning():
    with pytest.warns(UserWarning, match="differ in size"):
        study_of([nn.Sequential(Quartic(1), nn.PReLU().double()), Quartic(1)], ERRORS[:2])


@pytest.mark.filterwarnings("ignore:Model")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": Quartic(1)}, "must be a list, a generator or a mapping"),
        ({"models": iter([])}, "models is empty"),
        ({"models": ["a.pt"] * 4}, "type str: .* give a function that builds the model"),
        ({"models": {"a": Quartic(1)}, "errors": {"b": 0.1}}, r"lacks the models \['a'\]"),
        ({"errors": set(ERRORS)}, "must be a function of the model, or a number for each"),
        ({"errors": [0.1]}, "error has 1 values for 4 models"),
        ({"errors": 0.1}, "error=0.1: must be a function of the model, or a number for each"),
        ({"errors": {"trace": ERRORS}}, r"errors has \['trace'\]"),
        ({"errors": {"a": 0.1}}, "error goes by name"),
        ({"groups": "lr"}, "group='lr': must be a label for each"),
        ({"batches": BATCHES[0][0]}, r"write \[batch\] for one"),
        ({"rho_inf": 0}, "rho_inf=0"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        study_of(**{"models": [Quartic(1)] * 4} | arguments)


def test_saved_measures_can_be_ranked_again():
    frame = pd.DataFrame({"trace": [1, 2, 3, 4], "error": ERRORS})
    assert lihr.SharpnessStudy(frame).correlations["tau"].item() == pytest.approx(4 / 6)
    with pytest.raises(ValueError, match=r"unknown column 'eror'\. Did you mean 'error'"):
        lihr.SharpnessStudy(frame, "eror")


def hugging_face(kind):
    """A tiny classifier's class and config, a batch for it, and a transform that keeps labels."""
    small = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 3}
    small |= {"intermediate_size": 4, "initializer_range": 0.5}
    batch = {"labels": torch.tensor([0, 1, 2, 1])}
    if kind == "text":
        config = transformers.BertConfig(vocab_size=7, max_position_embeddings=5, **small)
        batch["input_ids"] = torch.randint(1, 7, (4, 5)).index_fill(1, torch.tensor(4), 0)
        batch["attention_mask"] = (batch["input_ids"] > 0).long()

        def swap(ids, generator):
            return ids[:, [0, 2, 1, 3, 4]]

        return transformers.AutoModelForSequenceClassification, config, batch, swap
    config = transformers.ViTConfig(image_size=4, patch_size=2, num_channels=1, **small)
    batch["pixel_values"] = torch.rand(4, 1, 4, 4)

    def mirror(images, generator):
        return images.flip(-1)

    return transformers.AutoModelForImageClassification, config, batch, mirror


@pytest.mark.parametrize("kind", ["image", "text"])
def test_saved_hugging_face_classifiers(kind, tmp_path):
    torch.manual_seed(0)
    auto, config, batch, transform = hugging_face(kind)
    model = auto.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path / "as made")

    # The diagonal of the Hessian of the last layer, by the closed form for a softmax.
    features = []
    model.classifier.register_forward_pre_hook(lambda _, given: features.append(given[0]))
    with torch.no_grad():
        logits = model(**batch).logits
        spread = (logits.softmax(1) * (1 - logits.softmax(1))).sum(1)
        exact = float((spread * (features[0].square().sum(1) + 1)).mean())
        for weight in model.classifier.parameters():
            weight *= 4
    model.save_pretrained(tmp_path / "confident")

    def normalised(model, batch):
        return F.cross_entropy(lihr.normalize_logits(model(**batch).logits), batch["labels"])

    def measured(names, **settings):
        return lihr.sharpness_study(
            {name: partial(auto.from_pretrained, tmp_path / name) for name in names},
            lambda model, batch: model(**batch).loss,
            [batch],
            lambda model: (model(**batch).logits.argmax(1) != batch["labels"]).float().mean(),
            progress=False,
            **settings,
        ).measures.to_dict("records")

    (head,) = measured(["as made"], parameters="classifier.*", probes=48)
    assert abs(head["trace"] - exact) < 4 * head["trace_stderr"] < exact

    settings = {"normalised_loss_fn": normalised, "transform": transform, "probes": 2}
    one, other = measured(["as made", "confident"], **settings)
    assert one["error"] == other["error"] == (logits.argmax(1) != batch["labels"]).float().mean()
    assert one["worst_inf_normalised"] == pytest.approx(other["worst_inf_normalised"], rel=1e-3)
    assert 0 < 2 * one["worst_inf"] < other["worst_inf"]
    assert np.isfinite([one["invariant_trace"], other["invariant_trace"]]).all()
