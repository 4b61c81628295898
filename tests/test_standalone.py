"""`LIHR` and `LIHRTrainer` in loops that are not ours."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lihr_utils as lihr

PROMPTS = [[3, 4], [5, 6, 7, 8], [9, 3, 4], [8, 7], [4, 5, 9, 3, 6], [7, 6, 5], [6, 9], [3, 8, 5]]
EXAMPLES = [
    {"input_ids": [*x, sum(x) % 7 + 3], "labels": [-100] * len(x) + [sum(x) % 7 + 3]}
    for x in PROMPTS
]


def reverse_prompt(tokens, generator):
    return torch.cat([tokens[:-1].flip(0), tokens[-1:]])


def shuffle_prompt(tokens, generator):
    return torch.cat([tokens[torch.randperm(len(tokens) - 1, generator=generator)], tokens[-1:]])


def collate(examples, side="right"):
    def padded(rows, value):
        return nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value, side)

    ids = padded([each["input_ids"] for each in examples], 0)
    labels = padded([each["labels"] for each in examples], -100)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def llama(lora=False):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "tie_word_embeddings": True, "initializer_range": 0.2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=10, **sizes))
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2)) if lora else model


def flat(model, part=lambda weight: weight.detach()):
    return torch.cat([part(w).flatten() for w in model.parameters() if w.requires_grad])


def gradient(model):
    return flat(model, lambda weight: weight.grad)


def make_trainer(model, folder, transform=shuffle_prompt, arguments=None, **named):
    from transformers import TrainingArguments

    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "seed": 7}
    settings |= {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    settings |= {"lr_scheduler_type": "constant", "use_cpu": True, "save_strategy": "no"}
    settings |= {"train_sampling_strategy": "sequential", "disable_tqdm": True}
    named = {"train_dataset": EXAMPLES, "data_collator": collate, "alpha": 0.3} | named
    given = TrainingArguments(folder, **settings | (arguments or {}))
    return lihr.LIHRTrainer(model, given, transform=transform, sigma=0.05, **named)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("alpha", "sigma"), [(0, 0), (1e-30, 0), (0.3, 0.05)])
def test_the_block_gives_the_gradient_of_the_formula(alpha, sigma, side, device):
    model = llama().to(device)
    clean = flat(model)
    batch = {name: part.to(device) for name, part in collate(EXAMPLES, side).items()}
    with lihr.LIHR(model, reverse_prompt, alpha, sigma)(batch):
        noisy = flat(model)
        model(**batch).loss.backward()
    assert torch.equal(flat(model), clean)
    assert float((noisy - clean).std()) == pytest.approx(sigma, rel=0.05)

    reference = llama().to(device)
    nn.utils.vector_to_parameters(noisy, reference.parameters())
    embed = reference.get_input_embeddings()
    for example in EXAMPLES:
        x, labels = (torch.tensor(example[name], device=device) for name in example)
        mixed = (1 - alpha) * embed(x) + alpha * embed(reverse_prompt(x, None))
        given = {"input_ids": x[None]} if alpha < 1e-9 else {"inputs_embeds": mixed[None]}
        (reference(**given, labels=labels[None]).loss / len(EXAMPLES)).backward()
    torch.testing.assert_close(gradient(model), gradient(reference), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("lora", "arguments"),
    [(False, {}), (True, {}), (False, {"bf16": True}), (True, {"gradient_checkpointing": True})],
    ids=["plain", "lora", "bf16", "checkpointing"],
)
def test_the_trainer_class_and_the_plain_loop_give_the_same_gradients(lora, arguments, tmp_path):
    from accelerate.state import AcceleratorState
    from transformers import TrainerCallback

    AcceleratorState._reset_state(True)  # it remembers an earlier test's precision
    theirs, ours, model = [], [], llama(lora)

    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            theirs.append(gradient(model))

    make_trainer(llama(lora), tmp_path, arguments=arguments, callbacks=[Record]).train()

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    regularise = lihr.LIHR(model, shuffle_prompt, 0.3, 0.05, seed=7)
    for _ in range(2):
        optimizer.zero_grad()
        for batch in map(collate, (EXAMPLES[:4], EXAMPLES[4:])):
            with regularise(batch):
                with torch.autocast("cpu", enabled="bf16" in arguments):
                    loss = model(**batch).loss / 2
                loss.backward()
        ours.append(gradient(model))
        optimizer.step()
    torch.testing.assert_close(theirs, ours, rtol=1e-3, atol=1e-5)
    without = llama(lora)
    without(**collate(EXAMPLES)).loss.backward()
    assert (gradient(without) - ours[0]).norm() > 0.2 * ours[0].norm()


def test_accumulated_blocks_share_their_noise_and_steps_do_not():
    model, x = nn.Linear(50, 1), torch.ones(2, 50)
    regularise = lihr.LIHR(model, lambda row, generator: row, sigma=0.1)
    optimizer, noises = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(2):
        clean = flat(model)
        for _ in range(2):
            with regularise(x):
                noises.append(flat(model) - clean)
                model(x).sum().backward()
        optimizer.step()
    assert torch.equal(noises[0], noises[1])
    assert torch.equal(noises[2], noises[3])
    assert (noises[1] - noises[2]).std() > 0.1


def test_real_valued_inputs_are_mixed_as_they_are():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    with lihr.LIHR(model, lambda row, generator: -row, 0.25, 0)((x, torch.zeros(4))):
        found = model(x)
    torch.testing.assert_close(found, model(0.5 * x))


def test_no_partner_is_held_out(tmp_path):
    model, x = nn.Embedding.from_pretrained(torch.arange(9.0)[:, None], False), torch.zeros(200, 1)

    def any_token(row, generator):
        return torch.randint(4, (1,), generator=generator)

    with lihr.LIHR(model, any_token, 1, 0, held_out=[[1], [3]])(x.long()):
        assert model(x.long()).unique().tolist() == [0, 2]

    mirrored = [{k: reverse_prompt(torch.tensor(v), None) for k, v in e.items()} for e in EXAMPLES]
    ends = []
    for named in ({"eval_dataset": mirrored}, {"alpha": 0}, {}):
        trainer = make_trainer(llama(), tmp_path, reverse_prompt, **named)
        trainer.train()
        ends.append(flat(trainer.model))
    torch.testing.assert_close(ends[0], ends[1], rtol=1e-4, atol=1e-5)
    assert not torch.allclose(ends[0], ends[2], atol=1e-3)


def test_a_resumed_trainer_ends_as_an_uninterrupted_one(tmp_path):
    whole = make_trainer(llama(), tmp_path, arguments={"save_strategy": "steps", "save_steps": 1})
    whole.train()
    resumed = make_trainer(llama(), tmp_path / "again")
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert torch.equal(flat(whole.model), flat(resumed.model))


@pytest.mark.parametrize(
    ("transform", "named", "message"),
    [
        (lambda x, g: x[1:], {}, "changes a length"),
        (lambda x, g: x.flip(0), {}, "altered a token that carries the loss"),
        (lambda x, g: "text", {}, "returned a str"),
        (lambda x, g: x / 1, {}, "must return token ids"),
        (reverse_prompt, {"label": lambda x: x[0]}, "has label 3, but it became"),
    ],
)
def test_a_harmful_transform_is_refused_before_any_step(transform, named, message, tmp_path):
    model = llama()
    before = flat(model)
    with pytest.raises(ValueError, match=message):
        make_trainer(model, tmp_path, transform, **named)
    with pytest.raises(ValueError, match=message):
        lihr.LIHR(model, transform, **named)(collate(EXAMPLES)).__enter__()
    assert torch.equal(flat(model), before)


def test_the_trainer_finds_a_changed_label_from_its_own_examples(tmp_path):
    clash = {"input_ids": [4, 3, 9], "labels": [-100, -100, 9]}
    with pytest.raises(ValueError, match=r"changes a label: \[3, 4, 3\] has label \[3\]"):
        make_trainer(llama(), tmp_path, reverse_prompt, eval_dataset=[clash])


def test_a_block_that_mixes_nothing_is_an_error():
    model, x = nn.Sequential(nn.Embedding(5, 2), nn.Flatten()), torch.tensor([[1, 2], [3, 4]])
    with (
        pytest.raises(RuntimeError, match="nothing was mixed"),
        lihr.LIHR(model, lambda x, g: x)(x),
    ):
        F.mse_loss(model(x[:1]), torch.ones(1, 4)).backward()


@pytest.mark.parametrize("bad", [{"alpha": 2}, {"sigma": -1}, {"seed": 0.5}, {"transform": None}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))}="):
        partial(lihr.LIHR, nn.Linear(1, 1), transform=reverse_prompt)(**bad)


def partner_was_used(held_out, examples=EXAMPLES):
    model, batch = llama(), collate(examples)
    with lihr.LIHR(model, reverse_prompt, 1, 0, held_out=held_out)(batch):
        loss = model(**batch).loss
    return not torch.allclose(loss, model(**batch).loss)


MIRRORED = [e | {"input_ids": [*e["input_ids"][-2::-1], e["input_ids"][-1]]} for e in EXAMPLES]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "held_out",
    [
        MIRRORED,
        collate(MIRRORED, "left"),
        {"input_ids": [each["input_ids"] for each in MIRRORED]},
        torch.utils.data.DataLoader(MIRRORED, 3, collate_fn=collate),
        [prompt[::-1] for prompt in PROMPTS],
    ],
    ids=["examples", "batch", "columns", "loader", "prompts"],
)
def test_held_out_inputs_are_taken_as_users_have_them(held_out):
    assert partner_was_used([])
    assert not partner_was_used(held_out)


def test_held_out_inputs_that_cannot_do_their_job_are_pointed_out():
    padded = collate(MIRRORED)["input_ids"]
    with pytest.raises(ValueError, match="Pass the inputs alone"):
        partner_was_used((padded, padded[:, -1]))
    with pytest.warns(UserWarning, match="lengths are unlike"):
        partner_was_used(padded)
    with pytest.warns(UserWarning, match="itself held out"):
        partner_was_used(EXAMPLES)


def test_scoring_the_training_set_bars_no_partner(tmp_path):
    both = [each | {"label": "unused"} for each in EXAMPLES + MIRRORED]
    ends = []
    for named in ({}, {"eval_dataset": {"train": list(both)}}):
        trainer = make_trainer(llama(), tmp_path, reverse_prompt, train_dataset=both, **named)
        trainer.train()
        ends.append(flat(trainer.model))
    assert torch.equal(*ends)


def test_an_encoder_decoder_has_its_encoders_input_mixed():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=10, d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0)
    model, x = T5ForConditionalGeneration(config).eval(), torch.tensor([[3, 4, 5]])
    with lihr.LIHR(model, lambda row, generator: row.flip(0), 1, 0)(x):
        found = model(x, decoder_input_ids=x).logits
    torch.testing.assert_close(found, model(x.flip(1), decoder_input_ids=x).logits)


def test_real_valued_labels_may_differ_by_rounding_alone():
    model, x = nn.Linear(50, 1), torch.randn(20, 50, generator=torch.Generator().manual_seed(0))
    assert not torch.equal(x.sum(dim=1), x.flip(1).sum(dim=1))
    with lihr.LIHR(model, lambda row, generator: row.flip(0), label=torch.sum)(x):
        model(x)
    with pytest.raises(ValueError, match="changes a label"):
        lihr.LIHR(model, lambda row, generator: 1.01 * row, label=torch.sum)(x).__enter__()


def test_packed_rows_are_refused():
    batch = {
        "input_ids": torch.tensor([[3, 4, 5, 6]]),
        "position_ids": torch.tensor([[0, 1, 0, 1]]),
    }
    with pytest.raises(ValueError, match="packs several examples"):
        lihr.LIHR(llama(), reverse_prompt)(batch).__enter__()
