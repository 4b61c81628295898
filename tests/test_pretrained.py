"""Pretrained models. Tests with real tokenizers skip where the Hugging Face Hub is out of reach."""

import shutil
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from helpers import assert_identical, assert_same_weights, sweep, tiny, train
from safetensors.torch import load_file

import lihr_utils as lihr
from lihr_utils.models import pretrained
from lihr_utils.models.answers import answer_logits, answer_losses, answer_tokens, exact_matches
from lihr_utils.runs.building import architecture, initial_model
from lihr_utils.runs.trainer import Trainer
from lihr_utils.tasks.catalogue import LANGUAGE_TASKS

SMOL = "HuggingFaceTB/SmolLM2-135M", "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"
GPT2 = "openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e"


@cache
def is_available(source):
    try:
        pretrained.load_tokenizer(*source)
    except pretrained.ModelUnavailableError:
        return False
    return True


def hub_config(source, **changes):
    if not is_available(source):
        pytest.skip(f"{source[0]} cannot be downloaded")
    return tiny(model=source[0], revision=source[1], width=128, **changes)


def save_model(folder, tokenizer, seed=0):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, initializer_range=0.2, **sizes
    )
    torch.manual_seed(seed)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer():
    """One token a character, and a token that opens each text."""
    from tokenizers import Tokenizer, models, processors
    from transformers import PreTrainedTokenizerFast

    tokens = ["<s>", "</s>", *map(chr, range(32, 127))]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    return save_model(tmp_path_factory.mktemp("my model"), tokenizer)


def folder_config(folder, **changes):
    return tiny(**{"task": "text_add", "model": folder, "width": 128, "max_steps": 10} | changes)


@pytest.mark.parametrize("source", [SMOL, GPT2], ids=["SmolLM2", "GPT-2"])
@pytest.mark.parametrize("name", LANGUAGE_TASKS)
def test_x_and_gx_align_under_a_real_tokenizer(name, source):
    lifted = {"p": 97, "group": "lifted"} if name.startswith("text") else {}
    config = hub_config(source, task=name, method="lihr_rand", **lifted)
    task, words = config.build_task(), architecture(config)["LanguageModel"]["words"]
    tokenizer, x = pretrained.load_tokenizer(*source), task.train_inputs[:100]
    gx = task.transformed(x, torch.Generator().manual_seed(5))

    def word_of_each_token(row):
        parts = [words[index] for index in row if index != task.padding]
        ends = torch.tensor([len(part) + 1 for part in parts]).cumsum(dim=0)
        spans = tokenizer(" " + " ".join(parts), return_offsets_mapping=True)["offset_mapping"]
        return torch.searchsorted(ends, torch.tensor([end for _, end in spans])).tolist()

    assert not torch.equal(x, gx)
    assert list(map(word_of_each_token, x)) == list(map(word_of_each_token, gx))


def test_smollm2_is_fine_tuned_through_its_adapters_alone(real_device):
    changes = {"p": 3, "batch_size": 2, "lr": 1e-3, "sigma": 1e-3, "lora_rank": 2}
    trainer = Trainer(hub_config(SMOL, task="text_add", method="lihr_rand", **changes), real_device)
    frozen = {
        name: w.clone() for name, w in trainer.model.named_parameters() if not w.requires_grad
    }
    x, y = trainer.task.train_inputs, trainer.task.train_labels
    before = trainer.score(x, y)[0]
    trainer.take_step()
    trainer.take_step()
    assert trainer.score(x, y)[0] < before < 5  # a guess among its tokens would cost 10.8 each
    assert sum(weight.numel() for weight in frozen.values()) == 134_515_008
    assert all(torch.equal(trainer.model.get_parameter(name), w) for name, w in frozen.items())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("method", ["lihr_max", "sam", "mixup"])
def test_a_lora_run_leaves_the_base_weights_bit_identical(method, precision, folder, device):
    trainer = Trainer(
        folder_config(folder, method=method, precision=precision, lora_rank=2), device
    )
    trainer.run()
    saved = load_file(folder / "model.safetensors")
    for name, weight in trainer.model.lm.get_base_model().named_parameters():
        if "lora_" in name:
            assert weight.dtype == torch.float32
            assert weight.abs().max() > 0
        else:
            original = saved.pop(name.replace(".base_layer", "")).to(getattr(torch, precision))
            assert torch.equal(weight.cpu(), original)
    assert not saved


def test_a_lora_run_stores_its_adapters_and_continues_from_them(folder, tmp_path):
    config = folder_config(folder, method="lihr_rand", lora_rank=2)
    train(config.replace(max_steps=5), tmp_path)
    assert_identical(train(config, tmp_path), train(config))
    assert all("lora_" in name for name in load_file(next(tmp_path.rglob("step-10.safetensors"))))


def test_the_loss_is_that_of_the_text_and_a_match_is_that_of_greedy_decoding(folder, tokenizer):
    config = folder_config(folder, task="triangle_count", max_steps=60, eval_every=60, lr=0.01)
    task, model = config.build_task(), train(config).model()
    x, y = (torch.cat(parts) for parts in zip(*task.splits.values(), strict=True))
    logits, tokens = answer_logits(model, x, y), answer_tokens(model, y)
    losses, matches = answer_losses(logits, tokens), exact_matches(logits, tokens)
    for row, label, loss, match in zip(x, y, losses, matches, strict=True):
        prompt = tokenizer(f" {task.text(row)}")["input_ids"]
        # The answer 1 begins the answer 12, so answers are ended.
        answer = tokenizer(f" {task.words[label]}</s>", add_special_tokens=False)["input_ids"]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        mean = model.lm(torch.tensor([prompt + answer]), labels=labels).loss
        assert loss.item() == pytest.approx(mean.item() * len(answer), rel=1e-3, abs=1e-5)
        written = list(prompt)
        for _ in answer:
            written.append(int(model.lm(torch.tensor([written])).logits[0, -1].argmax()))
        assert bool(match) == (written == prompt + answer)
    assert 0 < matches.sum() < len(matches)


def test_a_folder_enters_the_id_by_its_contents(folder, tokenizer, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert folder_config(copy).run_id == folder_config(folder).run_id
    save_model(copy, tokenizer, seed=1)
    assert folder_config(copy).run_id != folder_config(folder).run_id


def test_a_run_follows_its_folder_and_refuses_another_model_there(folder, tokenizer, tmp_path):
    first = shutil.copytree(folder, tmp_path / "first")
    expected = train(folder_config(first, lora_rank=2), tmp_path / "store").model()
    save_model(first, tokenizer, seed=1)
    with pytest.raises(ValueError, match="folder has changed"):
        lihr.load_runs(tmp_path / "store")[0].model()
    found = train(folder_config(folder, lora_rank=2), tmp_path / "store").model()
    assert_same_weights(found, expected)


def test_an_interrupted_download_is_noticed_before_training(folder, monkeypatch, tmp_path):
    from huggingface_hub import constants

    snapshot = tmp_path / "models--owner--partial" / "snapshots" / ("1" * 40)
    shutil.copytree(folder, snapshot, ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    config = folder_config("owner/partial", revision=snapshot.name)
    with pytest.raises(pretrained.ModelUnavailableError, match="not on this machine"):
        sweep([config])
    shutil.copy(folder / "model.safetensors", snapshot)
    assert sweep([config])[0].status == "censored"


def test_words_that_cannot_align_are_refused_only_where_they_are_mixed(folder):
    task = lihr.Task(
        name="uneven",
        train_inputs=[[0, 1], [1, 0]],
        train_labels=[0, 0],
        test_inputs=[[1, 1]],
        test_labels=[1],
        transform=lambda rows, generator: rows.flip(1),
        words=["one", "three"],
    )
    assert initial_model(folder_config(folder, task=task))(task.train_inputs).isfinite().all()
    with pytest.raises(ValueError, match=r"do not align.*'one', which is 4 token"):
        sweep([folder_config(folder, task=task, method="lihr_rand")])


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("config.json", "no folder with a config.json"),
        ("model.safetensors", "holds no weights"),
        ("tokenizer*", "cannot be loaded.*tokenizer"),
    ],
)
def test_an_incomplete_folder_is_refused_before_training(removed, message, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(removed))
    with pytest.raises(ValueError, match=message):
        sweep([tiny(), folder_config(copy)], tmp_path / "store")
    assert not (tmp_path / "store").exists()


class RefusingHub(BaseHTTPRequestHandler):
    """Answers /owner/<code>/... as the Hub does a request that fails with that code."""

    def do_HEAD(self):
        code = self.path.split("/")[2]
        self.send_response(403 if code == "GatedRepo" else 404)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def refusing_hub(monkeypatch, tmp_path):
    from huggingface_hub import constants

    with HTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield
        server.shutdown()


@pytest.mark.usefixtures("refusing_hub")
@pytest.mark.parametrize("revision", [None, "0" * 40])
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("GatedRepo", "it is gated. Accept its licence"),
        ("RepoNotFound", "no such model on the Hugging Face Hub"),
        ("RevisionNotFound", "no such revision"),
    ],
)
def test_a_model_that_the_hub_refuses_is_explained(code, message, revision, tmp_path):
    with pytest.raises(ValueError, match=message):
        sweep([tiny(), folder_config(f"owner/{code}", revision=revision)], tmp_path / "store")
    assert not (tmp_path / "store").exists()
