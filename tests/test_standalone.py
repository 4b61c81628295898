"""`LIHR` and `LIHRTrainer` in loops that are not ours."""

import socket
from contextlib import ExitStack, nullcontext
from functools import partial

import pytest
import torch
from helpers import started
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
        (lambda x, g: x / 1, {}, "tensor of token ids"),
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


BAD = {"alpha": 2, "sigma": -1, "seed": 0.5, "transform": None}
BAD |= {"candidates": 65, "batched": "yes", "losses": 1}


@pytest.mark.parametrize("name", BAD)
def test_bad_arguments_are_named(name):
    with pytest.raises(ValueError, match=f"{name}="):
        partial(lihr.LIHR, nn.Linear(1, 1), transform=reverse_prompt)(**{name: BAD[name]})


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


@pytest.mark.parametrize(
    "marks",
    [
        {"position_ids": [[0, 1, 0, 1]]},
        {"position_ids": [[2, 3, 2, 3]]},
        {"position_ids": [[0, 1, 0, 1]], "attention_mask": [[1, 1, 1, 1]]},
        {"attention_mask": [[1, 1, 2, 2]]},
        {"attention_mask": [[[[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]]]},
        {"cu_seq_lens_q": [0, 2, 4]},
        {"seq_idx": [[0, 0, 1, 1]]},
    ],
)
def test_packed_rows_are_refused_however_they_are_marked(marks):
    batch = {key: torch.tensor(x) for key, x in (marks | {"input_ids": [[3, 4, 5, 6]]}).items()}
    with pytest.raises(ValueError, match="packs several examples"):
        lihr.LIHR(nn.Embedding(9, 1), reverse_prompt)(batch).__enter__()


def test_a_collator_that_packs_is_refused_and_positions_of_padding_are_not(tmp_path):
    from transformers import DataCollatorWithFlattening

    unmarked = DataCollatorWithFlattening(return_position_ids=False)
    with pytest.raises(ValueError, match="packs several examples"):
        make_trainer(llama(), tmp_path, data_collator=unmarked)
    model, batch = llama(), collate(EXAMPLES, "left")
    batch["position_ids"] = (batch["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
    with lihr.LIHR(model, reverse_prompt)(batch):
        model(**batch)


def test_two_processes_share_the_noise_draw_their_own_partners_and_average(tmp_path, monkeypatch):
    settings = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    settings |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    with ExitStack() as stack:
        processes = []
        for rank in "01":
            for name, value in (settings | {"RANK": rank, "LOCAL_RANK": rank}).items():
                monkeypatch.setenv(name, value)
            processes.append(stack.enter_context(started("-m", "two_processes", tmp_path)))
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    one, other = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    for shared in ("noisy", "gradients", "end"):
        torch.testing.assert_close(one[shared], other[shared], rtol=0, atol=0)
    assert not any(map(torch.equal, one["inputs"], other["inputs"]))
    clean = flat(llama())
    assert float((one["noisy"][0] - clean).std()) == pytest.approx(0.05, rel=0.05)
    torch.testing.assert_close(one["end"], clean - 0.1 * sum(one["gradients"]))

    # Past the embedding, which is tied to the output layer, the gradient follows from the inputs.
    reference = llama()
    nn.utils.vector_to_parameters(one["noisy"][0], reference.parameters())
    for seen in (one, other):
        for mixed, examples in zip(seen["inputs"], (EXAMPLES[:4], EXAMPLES[4:]), strict=False):
            (
                reference(**collate(examples) | {"input_ids": None}, inputs_embeds=mixed).loss / 4
            ).backward()
    past = slice(reference.get_input_embeddings().weight.numel(), None)
    torch.testing.assert_close(
        one["gradients"][0][past], gradient(reference)[past], rtol=1e-3, atol=1e-5
    )


def test_the_trainer_class_takes_a_batch_transform_and_candidates(tmp_path):
    def swap_first_two(ids, generator):
        assert ids.ndim == 2
        swapped = torch.cat([ids[:, :2].flip(1), ids[:, 2:]], dim=1)
        return torch.where(torch.rand(len(ids), 1, generator=generator) < 0.5, swapped, ids)

    named, ends = {"batched": True, "candidates": 3}, []
    for given in (named, {"batched": True}):
        trainer = make_trainer(llama(), tmp_path, swap_first_two, {"max_steps": 1}, **given)
        trainer.train()
        ends.append(flat(trainer.model))
    model = llama()
    regularise = lihr.LIHR(model, swap_first_two, 0.3, 0.05, seed=7, **named)
    for batch in map(collate, (EXAMPLES[:4], EXAMPLES[4:])):
        with regularise(batch):
            (model(**batch).loss / 2).backward()
    torch.testing.assert_close(ends[0], flat(model) - 0.1 * gradient(model))
    assert not torch.allclose(*ends, atol=1e-4)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("side", ["left", "right"])
def test_lihr_max_takes_each_prompts_hardest_candidate_under_the_noise(side, device):
    model, drawn = llama().to(device), []
    batch = {name: part.to(device) for name, part in collate(EXAMPLES, side).items()}

    def noted(tokens, generator):
        drawn.append(shuffle_prompt(tokens, generator))
        return drawn[-1]

    with lihr.LIHR(model, noted, 0.4, 0.05, candidates=3)(batch):
        noisy, loss = flat(model), model(**batch).loss
    nn.utils.vector_to_parameters(noisy, model.parameters())
    embed, losses = model.get_input_embeddings(), []
    for example, partner in zip(EXAMPLES * 3, drawn, strict=True):
        x, labels = (torch.tensor(example[name], device=device) for name in example)
        mixed = 0.6 * embed(x) + 0.4 * embed(partner.to(device))
        losses.append(model(inputs_embeds=mixed[None], labels=labels[None]).loss)
    losses = torch.stack(losses).view(3, -1)
    torch.testing.assert_close(loss, losses.amax(dim=0).mean())
    assert loss > losses.mean(dim=1).max() + 1e-3


@pytest.mark.parametrize("own_loss", [False, True])
def test_lihr_max_on_images_leaves_the_model_as_one_pass_would(own_loss, device):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3)
    model, turns, entered = nn.Sequential(*layers).to(device), iter(range(4)), []
    x, y = torch.randn(16, 1, 4, 4).to(device), torch.randint(3, (16,)).to(device)

    def losses(model, batch):
        logits = model(batch[0])
        return logits[:, 0] if own_loss else F.cross_entropy(logits, batch[1], reduction="none")

    mixes = torch.stack([(x + x.rot90(turn, (2, 3))) / 2 for turn in range(4)])
    hardest = torch.stack([losses(model.eval(), (mix, y)) for mix in mixes]).argmax(dim=0)
    model.train()[0].register_forward_pre_hook(lambda _, arguments: entered.extend(arguments))
    named = {"batched": True, "candidates": 4, "losses": losses if own_loss else None}
    with lihr.LIHR(model, lambda x, g: x.rot90(next(turns), (2, 3)), 0.5, 0, **named)((x, y)):
        model(x)
    torch.testing.assert_close(entered[-1], mixes[hardest, torch.arange(16)])
    assert len(hardest.unique()) > 1
    assert model[1].num_batches_tracked == 1


def test_choosing_candidates_under_autocast_loses_no_gradient():
    model, x, y = nn.Linear(3, 2), torch.randn(4, 3), torch.tensor([0, 1, 0, 1])
    with torch.autocast("cpu"), lihr.LIHR(model, lambda x, g: -x, candidates=2)((x, y)):
        F.cross_entropy(model(x), y).backward()
    assert model.weight.grad.any()


@pytest.mark.parametrize(
    ("labels", "named", "message"),
    [
        ([], {}, "needs class labels"),
        ([torch.ones(4)], {}, "needs class labels"),
        ([torch.ones(4, 2).long()], {}, "no row of logits for each label"),
        ([], {"losses": lambda model, batch: model(batch[0]).mean()}, "one for each example"),
        ([], {"batched": True, "label": torch.sum}, "a label for each row"),
        ([], {"batched": True, "label": lambda x: x[:, 0]}, "has label 1.0, but it became"),
    ],
)
def test_a_loss_or_label_that_does_not_fit_is_refused(labels, named, message):
    regularise = lihr.LIHR(nn.Linear(3, 2), lambda x, g: -x, candidates=2, **named)
    with pytest.raises(ValueError, match=message):
        regularise((torch.ones(4, 3), *labels)).__enter__()


def test_a_batch_transform_must_leave_the_padding_alone():
    with pytest.raises(ValueError, match="padding must stay"):
        lihr.LIHR(llama(), lambda x, g: x.flip(1), batched=True)(collate(EXAMPLES)).__enter__()


def test_one_transform_serves_a_task_the_block_and_the_trace():
    task = lihr.modular_task("add", p=7)
    model = nn.Sequential(nn.Embedding(task.vocab_size, 2), nn.Flatten(), nn.Linear(8, 7))
    x, y, drawn = task.train_inputs, task.train_labels, []

    def noted(inputs, generator):
        drawn.append(task.transform(inputs, generator))
        return drawn[-1]

    def plain_loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def mixed_loss(model, batch):
        return F.cross_entropy(model[1:](0.7 * model[0](x) + 0.3 * model[0](batch[0])), y)

    with lihr.LIHR(model, noted, 0.3, 0, batched=True)(x):
        loss = plain_loss(model, (x, y))
    torch.testing.assert_close(loss, mixed_loss(model, drawn))
    for measure in (lihr.invariant_trace, lihr.perturbed_loss):
        found = measure(model, plain_loss, [(x, y)], transform=task.transform, alpha=0.3)
        by_hand = measure(model, mixed_loss, [(x, y)], lambda _, g: (task.transform(x, g),))
        assert found.value == pytest.approx(by_hand.value, rel=1e-5)
    with pytest.raises(IndexError, match="batched=True"):
        lihr.LIHR(model, task.transform)(x).__enter__()
    with pytest.raises(ValueError, match="pass transform= or mix="):
        lihr.invariant_trace(model, plain_loss, [(x, y)])


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_held_out_input_is_known_in_any_type_of_number(dtype, batched):
    model = nn.Linear(2, 1).to(dtype)
    x = torch.tensor([[1, 2], [0.1, 0.3], [-0.0, 5], [7, 8], [3, 4], [5, 6], [6, 9]], dtype=dtype)
    model.forward = lambda inputs: inputs
    named = {"held_out": [[2, 1], [0.3, 0.1], [5, 0]], "batched": batched}
    with lihr.LIHR(model, lambda x, g: x.flip(-1), 1, 0, **named)(x):
        assert torch.equal(model(x), torch.cat([x[:3], x[3:].flip(1)]))
    assert model(x) is x


SEP = 2
PAIRS = [([3, 4, 5], [6]), ([7], [8, 9]), ([4], [5])]


def encoded(pairs):
    ids = [torch.tensor([1, *a, SEP, *b, SEP]) for a, b in pairs]
    types = [torch.tensor([0] * (len(a) + 2) + [1] * (len(b) + 1)) for a, b in pairs]
    ids, types = (nn.utils.rnn.pad_sequence(rows, batch_first=True) for rows in (ids, types))
    return {"input_ids": ids, "token_type_ids": types, "attention_mask": (ids > 0).long()}


def swap_sentences(ids, generator):
    rows = [[token for token in row if token] for row in torch.atleast_2d(ids).tolist()]
    swapped = encoded([(row[row.index(SEP) + 1 : -1], row[1 : row.index(SEP)]) for row in rows])
    return {name: part.view(ids.shape) for name, part in swapped.items()}


@pytest.fixture
def bert():
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = BertConfig(vocab_size=10, num_hidden_layers=1, initializer_range=0.5, **sizes)
    return BertForSequenceClassification(config).eval()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("named", [{}, {"batched": True}, {"candidates": 2}], ids=str)
def test_a_swapped_sentence_pair_gets_its_own_token_types(bert, named):
    batch = encoded(PAIRS) | {"labels": torch.tensor([0, 1, 0])}
    with lihr.LIHR(bert, swap_sentences, 1, 0, **named)(batch):
        found = bert(**batch).logits
    torch.testing.assert_close(found, bert(**encoded([pair[::-1] for pair in PAIRS])).logits)


def test_a_task_takes_the_ids_of_a_transform_that_returns_a_mapping():
    x, y = encoded(PAIRS)["input_ids"], torch.tensor([0, 1, 0])
    splits = {
        "train_inputs": x[:2],
        "train_labels": y[:2],
        "test_inputs": x[2:],
        "test_labels": y[2:],
    }
    task = lihr.Task(name="pairs", transform=swap_sentences, padding=0, **splits)
    swapped = encoded([pair[::-1] for pair in PAIRS])["input_ids"]
    assert torch.equal(task.transformed(x, torch.Generator()), swapped)


def test_token_types_that_would_go_stale_are_refused_and_no_others(bert):
    def ids_alone(ids, generator):
        return swap_sentences(ids, generator)["input_ids"]

    batch = encoded(PAIRS[:1])
    for transform, given in ((ids_alone, batch), (swap_sentences, batch["input_ids"])):
        with pytest.raises(ValueError, match="token_type_ids"), lihr.LIHR(bert, transform)(given):
            bert(**batch)
    with lihr.LIHR(bert, lambda ids, g: ids.where(ids != 5, 9), 1, 0)(batch):
        found = bert(**batch).logits
    torch.testing.assert_close(found, bert(**encoded([([3, 4, 9], [6])])).logits)


@pytest.mark.parametrize("tokens", [True, False])
def test_a_compiled_model_goes_in_and_out_of_blocks_with_two_graphs(tokens):
    model = nn.Sequential(nn.Embedding(5, 2), nn.Flatten()) if tokens else nn.Linear(2, 2)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    regularise = lihr.LIHR(model, lambda x, g: x.flip(1), 1, 0, batched=True)
    for step, mixes in enumerate([True, False, True, True, False]):
        x = torch.tensor([[step, 1], [2, 3]], dtype=torch.int64 if tokens else torch.float32)
        with regularise(x) if mixes else nullcontext():
            found = compiled(x)
        torch.testing.assert_close(found, model(x.flip(1) if mixes else x))
    assert len(graphs) == 2


@pytest.mark.parametrize("transform", [lambda x, g: x.flip(-1), lambda x, g: x / 2])
def test_images_of_whole_numbers_are_told_to_become_floats(transform):
    images = torch.ones(2, 1, 4, 4, dtype=torch.uint8)
    with pytest.raises(ValueError, match=r"torch\.uint8.*turn them into floats"):
        lihr.LIHR(nn.Conv2d(1, 1, 3), transform)(images).__enter__()


@pytest.mark.parametrize("name", ["LIHR", "LIHRTrainer"])
def test_a_name_is_no_model(name):
    with pytest.raises(ValueError, match="model is a str"):
        getattr(lihr, name)("mlp", transform=reverse_prompt)
