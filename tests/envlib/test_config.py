import pytest

from distaff.environments import resolve_environments
from envlib import DistaffError
from envlib.config.loading import RECIPES, load_config

CLEAN = "model: m\nenv:\n  type: memagent\ntrainer:\n  learning_rate: 1e-5\n  algorithm: rloo\n"


def load(tmp_path, content, *overrides):
    path = tmp_path / "run.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(str(path), overrides)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("rloo", "RLOO"),
        CLEAN + "wandb:\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    config = load(tmp_path, content)
    assert config == load(tmp_path, CLEAN)
    assert config.trainer.learning_rate == 1e-5


def test_overrides_beat_the_file_and_text_stays_text(tmp_path):
    config = load(
        tmp_path, CLEAN, "trainer.betas=[0.5, 0.6]", "env.answer_prefill=no: #1", "env.0.group_size=3"
    )
    env = resolve_environments(config)["memagent"].config
    assert (config.trainer.betas, env.answer_prefill, env.group_size) == ((0.5, 0.6), "no: #1", 3)


@pytest.mark.parametrize(
    ("content", "override", "message"),
    [
        (CLEAN, "trainer.step=3", "unknown key 'trainer.step' (did you mean 'trainer.steps'?)"),
        (CLEAN + "steps: 3", "seed=0", "unknown key 'steps' (did you mean 'trainer.steps'?)"),
        (CLEAN, "env.chunk_token=3", "unknown key 'env.chunk_token' (did you mean 'env.chunk_tokens'?)"),
        (CLEAN, "env.top_p=0.9", "unknown key 'env.top_p'"),
        (CLEAN, "trainer.steps=0", "trainer.steps: should be greater than or equal to 1"),
        (CLEAN, "trainer.algorithm=ppo", "should be 'grpo', 'rloo', 'dr_grpo', 'gspo' or 'cispo'"),
        (CLEAN, "trainer.learning_rate=nan", "finite"),
        (CLEAN, "trainer.updates_per_step=9", "at most groups_per_step"),
        (CLEAN, "model.size=1", "a value, not a section"),
        (CLEAN, "seed", "KEY=VALUE"),
        (CLEAN, "env.type=nothing", "one of: dataset, longproc, memagent"),
        (CLEAN, "env.type=nothing.py", "there is no file 'nothing.py'"),
        (CLEAN, "env=[{type: memagent}, {type: memagent}]", "its own env.name"),
        (CLEAN + "model: n", "seed=0", "line 7: not valid YAML: 'model' is set twice"),
        ("a: [1", "seed=0", "not valid YAML"),
        ("- a", "seed=0", "a map of keys"),
        ("env: &loop [*loop]", "seed=0", "nested 16 deep"),
        pytest.param("#" * 2**21, "seed=0", "the limit", id="huge"),
        (b"model: caf\xe9", "seed=0", "line 1: this is not UTF-8"),
    ],
)
def test_a_bad_config_is_refused_with_the_key_and_the_fix(tmp_path, content, override, message):
    with pytest.raises(DistaffError) as refusal:
        resolve_environments(load(tmp_path, content, override))
    assert message in str(refusal.value)


@pytest.mark.parametrize("recipe", [path.stem for path in RECIPES.glob("*.yaml")])
def test_every_shipped_recipe_is_valid(recipe):
    assert resolve_environments(load_config(recipe))
