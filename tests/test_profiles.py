from itertools import pairwise

import pytest

from lihr_utils import RunConfig
from lihr_utils.profiles import BUILT_IN, load_profile

CLEAN = "lr: 0.0001\nmax_steps: 1000\nmethods: [lihr_rand]\nseeds: [3]\n"


def write(tmp_path, content, name="mine.yaml"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("0.0001", "1e-4").replace("1000\n", "1e3\n"),
        CLEAN.replace("0.0001", "'1E-4'"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("1000\n", "01000\n"),
        CLEAN.replace("lihr_rand", "LIHR-Rand"),
        CLEAN.replace("[lihr_rand]", "lihr_rand").replace("[3]", "3"),
    ],
)
def test_a_profile_as_people_save_it_gives_the_same_runs(content, tmp_path):
    def run_ids(text):
        profile = load_profile(write(tmp_path, text))
        return [profile.config("add", m, s).run_id for m in profile.methods for s in profile.seeds]

    assert run_ids(content) == run_ids(CLEAN)
    assert len(run_ids(CLEAN)) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "lines of `name: value`"),
        ("lr: [1\n", "line 2: not valid YAML"),
        ("lr: 0.1\nlr: 0.2\n", "line 2.*lr is set twice"),
        (b"# caf\xe9\nlr: 0.1\n", "Save it as UTF-8"),
        ("max_step: 5\n", "Did you mean 'max_steps'"),
        ("lr: 0,001\n", "lr='0,001'"),
        ("seeds: []\n", r"seeds=\[\]"),
        ("seeds: [1, 1]\n", "twice"),
        ("tasks: [add, ADD]\n", "twice"),
        ("seeds: [true]\n", r"seeds=\[True\]"),
        ("lr: 0.1\nsigma:\n", "line 2.*sigma has no value"),
        ("base:\n", "base has no value"),
        ("per_task: [quad]\n", "must be a mapping of tasks"),
        ("alphas: [0.5, 2]\n", r"alphas=.*\(0, 1\]"),
        ("alpha: 3\n", "alpha=3"),
        ("tasks: [add, div]\np: 12\n", "must be prime for 'div'"),
        ("text_tasks: [add]\n", "unknown task 'add'"),
        ("ood_tasks: [node_degree]\n", "unknown task 'node_degree'"),
        ("per_task: {add: {model: llama}}\n", "Use text_add"),
        ("per_task: {permutations: {lr: fast}}\n", "lr='fast'"),
        ("per_task: {small_llama: {width: 0}}\n", "width=0"),
        ("methods: [samm]\n", "Did you mean 'sam'"),
        ("base: smal\n", "Did you mean 'small'"),
        ("per_task: {quad: {max_step: 1}}\n", "Did you mean 'max_steps'"),
        ("lr: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
    ],
)
def test_a_faulty_profile_is_refused_with_its_cause(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_profile(write(tmp_path, content))


NESTED_ALIASES = "a: &a [0, 0, 0, 0, 0, 0, 0, 0, 0]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 9)}]\n" for old, new in pairwise("abcdefghi")
)
SHORT_REFUSALS = {
    "nested aliases": (NESTED_ALIASES + "seeds: *i\n", "over 10,000 values"),
    "an alias of itself": ("seeds: &a [*a]\n", "over 10,000 values"),
    "20,000 seeds": (f"seeds: {list(range(20_000))}\n", "over 10,000 values"),
    "seeds as text": (f"seeds: {str(list(range(20_000)))[1:-1]}\n", "20,000 entries"),
    "many bad seeds": (f"seeds: {list(range(-900, 0))}\n", r"seeds=\[-900, "),
    "deep brackets": ("seeds: " + "[" * 600, "not valid YAML"),
    "a long name": (f"tasks: [{'a' * 5000}]\n", "unknown task 'aaa"),
    "no date": ("lr: 0.1\nrevision: 2024-13-01\n", "line 2.*revision: month must be"),
    "another library's name": ("learning_rate: 0.1\n", "Did you mean 'lr'"),
    "a bad base": ("base: large\n", "unknown base"),
}


@pytest.mark.parametrize("kind", SHORT_REFUSALS)
def test_a_refusal_is_short_and_names_the_file(kind, tmp_path):
    content, message = SHORT_REFUSALS[kind]
    with pytest.raises(ValueError, match=rf"mine\.yaml.*{message}") as caught:
        load_profile(write(tmp_path, content))
    assert len(str(caught.value)) < len(str(tmp_path)) + 250


def test_an_alias_works_and_a_date_is_text(tmp_path):
    text = "per_task: {text: &a {model: a/b, revision: 2024-08-26}, graphs: {<<: *a, lr: 0.5}}"
    config = load_profile(write(tmp_path, text)).config("max_flow", "sam", 0)
    assert (config.revision, config.lr) == ("2024-08-26", 0.5)


def test_a_file_cannot_take_the_name_of_a_built_in_profile(tmp_path):
    with pytest.raises(ValueError, match="Rename the file"):
        load_profile(write(tmp_path, CLEAN, "small.yaml"))


def test_the_paper_profile_is_table_3():
    paper = load_profile("paper")
    for task in paper.tasks:
        settings = paper.config(task, "lihr_rand", 0).settings
        table_3 = {"p": 97, "batch_size": 512, "lr": 1e-4, "weight_decay": 1, "alpha": 0.2}
        table_3 |= {"layers": 2, "width": 128, "heads": 4}
        assert settings.items() >= table_3.items()
        assert settings["train_fraction"] == (0.9 if task.startswith("quad") else 0.5)
    assert paper.config("add", "sam", 0).trajectory_id == RunConfig(method="sam").trajectory_id


def test_the_paper_profile_has_table_3s_language_models():
    paper = load_profile("paper")
    assert len(paper.text_tasks) == 11
    for task in paper.text_tasks:
        if task in ("shortest_distance", "triangle_count", "max_flow"):
            row = {"model": "Qwen/Qwen3-8B", "batch_size": 32, "lora_rank": 16, "lora_alpha": 128}
        else:
            row = {"model": "llama-3.2-1b", "batch_size": 512 if "text" in task else 16}
        settings = paper.config(task, "lihr_rand", 0).settings
        assert settings.items() >= (row | {"lr": 5e-5, "weight_decay": 10}).items()


@pytest.mark.parametrize("name", ["quick", "small", "paper"])
def test_the_small_llama_starts_at_the_gain_of_the_papers(name):
    """A layer multiplies its input's size by init_std·√width, and the 1B has 0.02 at 2,048."""
    profile = load_profile(name)
    config = profile.config("text_add", "sam", 0, **profile.small_llama)
    weight = config.build_model().lm.model.layers[0].mlp.up_proj.weight.detach()
    assert weight.std() * weight.shape[1] ** 0.5 == pytest.approx(0.02 * 2048**0.5, rel=0.03)


@pytest.mark.parametrize("name", ["quick", "small", "paper"])
def test_arithmetic_as_text_has_the_papers_split_and_alpha(name):
    profile = load_profile(name)
    for task in ("text_add", "text_sub", "text_div", "text_quad"):
        settings = profile.config(task, "lihr_max", 0).settings
        assert (settings["train_fraction"], settings["alpha"]) == (0.5, 0.5)


def test_another_model_reaches_the_language_tasks_alone():
    profile = load_profile("small", {"model": "qwen3", "per_task": {"graphs": {"lr": 0.5}}})
    add, text, graph = (profile.config(t, "sam", 0) for t in ("add", "text_add", "max_flow"))
    assert [each.model for each in (add, text, graph)] == ["transformer", "qwen3", "qwen3"]
    assert (text.lr, graph.lr, graph.batch_size) == (1e-3, 0.5, 32)


@pytest.mark.parametrize("changes", [{"model": "a/b"}, {"per_task": {"graphs": {"model": "a/b"}}}])
def test_another_model_inherits_no_revision_and_no_adapters(changes):
    config = load_profile("paper", changes).config("max_flow", "sam", 0)
    assert (config.model, config.revision, config.lora_rank) == ("a/b", None, None)


def test_the_small_llama_stays_one_under_another_model():
    profile = load_profile("quick", {"model": "a/b", "lora_rank": 4})
    expected = load_profile("quick").config("text_add", "sam", 0).run_id
    assert profile.config("text_add", "sam", 0, **profile.small_llama).run_id == expected


def test_a_text_method_trains_without_being_among_the_methods():
    profile = load_profile("quick", {"methods": ["sam"]})
    assert profile.trains(profile.config("text_add", "lihr_rand", 0))
    assert not profile.trains(profile.config("add", "lihr_rand", 0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", BUILT_IN)
def test_only_smoke_is_meaningless(name):
    assert load_profile(name.upper()).meaningless == (name == "smoke")


def test_a_change_reaches_every_task_and_only_the_methods_that_it_is_for():
    profile = load_profile("small", {"max_steps": 7, "dropout": 0.3, "sigma": 0.5, "rho": 0.2})

    def setting(method, name):
        return profile.config("quad", method, 0).settings.get(name)

    assert setting("sam", "max_steps") == 7
    assert [setting(m, "dropout") for m in ("dropout", "lihr_rand")] == [0.3, 0]
    assert [setting(m, "sigma") for m in ("nso", "data_aug", "sam")] == [0.5, 0, None]
    assert [setting(m, "rho") for m in ("sam", "frob_sam")] == [0.2, 0.005]


def test_settings_for_single_tasks_are_added_to_those_of_the_base(tmp_path):
    text = "base: small\ntasks: add, mul\nper_task: {MUL: {max_steps: 5}, quad: {max_steps: 7}}"
    profile = load_profile(write(tmp_path, text))
    mul, quad = (profile.config(task, "sam", 0) for task in ("mul", "quad"))
    assert (mul.max_steps, quad.max_steps, quad.lr) == (5, 7, 5e-3)
    assert profile.tasks == ["add", "mul"]
