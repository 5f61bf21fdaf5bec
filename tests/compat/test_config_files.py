import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from paceline.cli.flags import parse_eval, parse_train
from paceline.cli.main import main
from paceline.compat.pretrained import save_pretrained
from paceline.compat.settings.train_config import write_train_config
from paceline.config.dataset import DatasetConfig
from paceline.config.evaluation import EnvConfig
from paceline.config.optimizer import OptimizerConfig, SchedulerConfig
from paceline.config.parallel import AcceleratorConfig, AccumulationConfig, ParallelismConfig
from paceline.config.serialization import encode
from paceline.config.tracking import WandbConfig
from paceline.config.train import TrainConfig
from paceline.errors import UserError
from paceline.policies.act.config import ACTConfig
from tests.cli.runs import logged_steps, tiny_flags
from tests.data.synthetic import make_dataset
from tests.mock_hub import serve_hub
from tests.policies.tiny import make_config, make_stats

SHARED = Path(__file__).parents[3] / "shared" / "configs"

YAML = """\
# A run
policy:
  type: act
  optimizer_lr: 1e-4
dataset: {root: données 2024, episodes: [0, 2]}
accelerator.mixed_precision: no
job_name: 010
eval_freq: 5
steps: 1e3
batch_size: 4
optimizer:
  weight_decay: 0
rename_map:
  observation.images.a: observation.images.b
"""


@pytest.fixture
def run(tmp_path):
    """A run's folder with one checkpoint, and the config that made it."""
    policy = make_config("act", push_to_hub=True, repo_id="someone/theirs", use_amp=True, device="cuda")
    config = TrainConfig(
        policy,
        DatasetConfig(root="data"),
        output_dir="where/it/was",
        epochs=2.0,
        global_batch_size=16,
        keep_last=3,
        env=EnvConfig("pusht", episode_length=77),
        wandb=WandbConfig(run_id="abc"),
        resume=True,
    )
    folder = tmp_path / "my run" / "checkpoints" / "000010" / "pretrained_model"
    save_pretrained(folder, policy, policy.build().state_dict(), make_stats(policy.features))
    resolved = {"optimizer": policy.optimizer_preset(), "scheduler": policy.scheduler_preset()}
    write_train_config(folder, config, steps=10, batch_size=8, **resolved)
    (folder.parents[1] / "last").symlink_to("000010")
    return folder.parents[2], config


def saved(run_dir, name="train_config.json"):
    return run_dir / "checkpoints/last/pretrained_model" / name


def from_text(tmp_path, content, *flags, name="my config é.yaml"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return parse_train([f"--config_path={tmp_path / name}", *flags])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_yaml_as_any_editor_saves_it(tmp_path, encoding, newline):
    config = from_text(tmp_path, YAML.replace("\n", newline).encode(encoding))
    assert config.policy == ACTConfig(optimizer_lr=1e-4)
    assert config.dataset == DatasetConfig(root="données 2024", episodes=[0, 2])
    assert (config.accelerator.mixed_precision, config.job_name) == ("no", "010")
    assert (config.env_eval_freq, config.steps, config.optimizer.weight_decay) == (5, 1000, 0)
    assert config.rename_map == {"observation.images.a": "observation.images.b"}


def test_json_with_a_bom_and_tabs(tmp_path):
    source = json.dumps({"policy": {"type": "act"}, "job_name": "null"}, indent="\t").encode("utf-8-sig")
    assert from_text(tmp_path, source, name="a.json").job_name == "null"


def test_flags_override_the_file_and_displace_their_twins(tmp_path):
    config = from_text(tmp_path, YAML, "--epochs=2", "--global_batch_size=32", "--rename_map={c: d}")
    assert (config.steps, config.epochs, config.batch_size, config.global_batch_size) == (None, 2, None, 32)
    assert config.rename_map == {"observation.images.a": "observation.images.b", "c": "d"}
    assert from_text(tmp_path, YAML, "--rename_map={}").rename_map == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (YAML + "sede: 1", r"--sede \(in .*my config é.yaml\) is not a flag. Did you mean --seed\?"),
        (YAML + "steps: 5", "steps is given twice.* line 15"),
        (YAML + "\tseed: 1", "not valid YAML.* line 15"),
        ("", "holds no settings"),
        ("é: 1".encode("latin-1"), "not valid YAML"),
        ("{type: act, input_features: {}}", "Pass its folder as --policy.path"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        from_text(tmp_path, content)


def test_a_missing_file(tmp_path):
    for path in (tmp_path / "absent", "configs/absent.yaml"):
        with pytest.raises(UserError, match="doesn't exist"):
            parse_train([f"--config_path={path}"])
    with pytest.raises(UserError, match=r"holds no train_config\.json"):
        parse_train([f"--config_path={tmp_path}"])


def test_resuming_takes_our_whole_config_and_the_folder_that_holds_it(run):
    run_dir, config = run
    file = saved(run_dir)
    for path in (file, saved(run_dir, "paceline_config.json"), file.parent, file.parents[1], run_dir):
        assert parse_train(["--resume=true", f"--config_path={path}"]) == replace(
            config, output_dir=str(run_dir)
        )
    assert parse_train(["--resume=true", f"--config_path={file}", "--output_dir=b"]).output_dir == "b"


def test_a_resume_can_be_repeated_when_its_checkpoint_is_superseded_pruned_or_damaged(run, capsys):
    run_dir, config = run
    expected, older = replace(config, output_dir=str(run_dir)), run_dir / "checkpoints/000005"
    flags = ["--resume=true", f"--config_path={older}/pretrained_model/train_config.json"]
    assert parse_train(flags) == expected
    assert "the settings come from" in capsys.readouterr().err
    shutil.copytree(run_dir / "checkpoints/000010", older)
    assert parse_train(flags) == expected
    assert "resumes from that: 000010" in capsys.readouterr().err
    saved(run_dir, "paceline_config.json").write_text("{")
    assert parse_train(["--resume=true", f"--config_path={saved(run_dir)}"]) == expected
    assert f"come from {older}" in capsys.readouterr().err
    shutil.rmtree(older)
    with pytest.raises(UserError, match="isn't valid JSON"):
        parse_train(["--resume=true", f"--config_path={run_dir}"])


def test_a_launcher_displaces_the_saved_number_of_ranks(run, tmp_path, monkeypatch):
    source = json.dumps(encode(replace(run[1], nproc=3, max_restarts=1)))
    assert from_text(tmp_path, source, name="saved.json").nproc == 3
    for name, value in {
        "RANK": "0",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",
    }.items():
        monkeypatch.setenv(name, value)
    config = from_text(tmp_path, source, name="saved.json")
    assert (config.nproc, config.max_restarts) == (1, 0)


def test_fine_tuning_resumes_by_the_printed_line_once_its_base_is_gone(tmp_path):
    root = make_dataset(tmp_path / "data", cameras=(), env_state=True)
    base, tuned = tmp_path / "base", tmp_path / "my run"
    main(["train", *tiny_flags(root), "--steps=1", f"--output_dir={base}"])
    flags = [f"--policy.path={base}", f"--dataset.root={root}", "--steps=1", f"--output_dir={tuned}"]
    main(["train", *flags])
    shutil.rmtree(base)
    with pytest.raises(UserError, match="resumes without it") as raised:
        parse_train(flags)
    main([*shlex.split(str(raised.value).splitlines()[-1])[1:], "--steps=2"])
    assert logged_steps(tuned) == [1, 2]


def test_a_new_run_from_a_saved_config_neither_resumes_nor_uploads(run):
    config = parse_train([f"--config_path={saved(run[0])}"])
    assert (config.resume, config.policy.push_to_hub, config.wandb.run_id) == (False, False, None)
    assert config.keep_last == 3


def test_another_type_replaces_the_saved_section(run):
    config = parse_train([f"--config_path={run[0]}", "--policy.type=diffusion", "--env.type=aloha"])
    assert (config.policy, config.env) == (type(config.policy)(), EnvConfig("aloha"))
    assert parse_train([f"--config_path={run[0]}", "--env=null"]).env is None


def test_lerobots_copy_of_the_preset_is_not_explicit(run):
    run_dir, original = run
    saved(run_dir, "paceline_config.json").unlink()
    assert json.loads(saved(run_dir).read_text())["optimizer"]["lr"] == 1e-5
    config = parse_train([f"--config_path={saved(run_dir)}", "--resume=true", "--optimizer.eps=0.5"])
    assert (config.optimizer, config.scheduler) == (OptimizerConfig(eps=0.5), SchedulerConfig())
    assert config.policy == replace(original.policy, device=None, push_to_hub=False)
    assert (config.steps, config.batch_size, config.env) == (10, 8, original.env)


def test_a_rate_edited_into_that_copy_gets_a_notice_and_in_yaml_it_counts(run, tmp_path, capsys):
    edited = json.loads(saved(run[0]).read_text())
    edited["optimizer"]["lr"] = 0.5
    assert from_text(tmp_path, json.dumps(edited), name="edited.json").optimizer.lr is None
    assert "add --optimizer.lr=0.5" in capsys.readouterr().err
    assert from_text(tmp_path, json.dumps(edited), name="edited.yaml").optimizer.lr == 0.5


def test_a_config_on_the_hub(run, tmp_path):
    with serve_hub(tmp_path) as hub:
        hub.publish("me/policy", saved(run[0]).parent)
        config = parse_train(["--config_path=me/policy"])
        assert (config.keep_last, config.policy.push_to_hub) == (3, False)
        assert "model.safetensors" not in hub.downloads
        with pytest.raises(UserError, match="me/absent is not on this machine"):
            parse_train(["--config_path=me/absent"])


def test_an_overridden_preset_is_explicit_in_lerobots_file_too(tmp_path):
    sgd = OptimizerConfig("sgd", lr=0.1, momentum=0.9)
    config = TrainConfig(ACTConfig(), optimizer=sgd)
    write_train_config(
        tmp_path, config, steps=1, batch_size=1, optimizer=sgd, scheduler=SchedulerConfig("constant")
    )
    (tmp_path / "paceline_config.json").unlink()
    assert parse_train([f"--config_path={tmp_path}"]).optimizer == sgd


def test_the_config_of_an_early_release(run):
    file = saved(run[0])
    saved(run[0], "paceline_config.json").unlink()
    old = json.loads(file.read_text())
    del old["steps"], old["env_eval_freq"], old["policy"]["device"], old["policy"]["use_amp"]
    old |= {"device": "cuda", "use_amp": True, "eval_freq": -1, "seed": None, "offline": {"steps": 42}}
    old |= {"online": {"steps": 0, "sampling_ratio": 0.5}, "use_rabc": False, "rabc_kappa": 0.02}
    old["dataset"]["local_files_only"] = True
    old["env"] |= {"features": {"action": {"type": "ACTION", "shape": [2]}}, "render_mode": "rgb_array"}
    file.write_text(json.dumps(old))
    config = parse_train([f"--config_path={file}"])
    assert (config.steps, config.env_eval_freq, config.seed) == (42, 0, 1000)
    assert (config.policy.device, config.policy.use_amp) == (None, True)
    for asked in ({"use_rabc": True}, {"online": {"steps": 5}}):
        file.write_text(json.dumps(old | asked))
        with pytest.raises(UserError, match="is not supported"):
            parse_train([f"--config_path={file}"])


def test_the_config_of_lerobots_main_branch(run, tmp_path):
    main = json.loads(saved(run[0]).read_text()) | {"steps": 1000, "save_freq": 0, "checkpoint_format": "dcp"}
    main["parallelism"] = {
        "dp_replicate": 1,
        "dp_shard": 1,
        "context_parallel": {"ring_degree": 1},
        "cfg_parallel": 1,
    }
    main["accelerator"] = {
        "mixed_precision": "bf16",
        "gradient_accumulation": {"steps": 4},
        "fsdp": {"wrap_modules": None},
        "ddp": {"static_graph": False, "bucket_cap_mb": 1024},
        "compile": {"enabled": None, "mode": "reduce-overhead", "regional": True},
    }
    config = from_text(tmp_path, json.dumps(main), name="main.json")
    assert (config.steps, config.log_freq, config.save_freq) == (250, 50, 0)
    assert config.parallelism == ParallelismConfig()
    assert config.accelerator == AcceleratorConfig("bf16", AccumulationConfig(4))


def test_what_later_releases_save_is_skipped_while_it_is_off(run, tmp_path):
    later = json.loads(saved(run[0]).read_text()) | {
        "tf32": True,
        "trackio": {"enable": True, "project": "x"},
    }
    later["job"] = {"target": None, "image": "another"}
    later["dataset"] |= {"streaming_decode_threads": 2, "subfolder": None}
    later["policy"] = {
        "type": "pi05",
        "optimizer_fused": None,
        "use_visual_memory": False,
        "memory_frames": 6,
    }
    assert from_text(tmp_path, json.dumps(later), name="later.json").policy.type == "pi05"
    for section, name, value in (
        ("policy", "use_visual_memory", True),
        ("dataset", "subfolder", "a"),
        ("job", "target", "a100"),
    ):
        with pytest.raises(UserError, match=name):
            from_text(
                tmp_path, json.dumps(later | {section: later[section] | {name: value}}), name="later.json"
            )


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared")
def test_a_real_config_of_lerobot():
    config = parse_train([f"--config_path={SHARED / 'act_train_config.json'}"])
    assert (config.policy.chunk_size, config.steps, config.dataset.episodes) == (67, 100_000, list(range(24)))
    assert config.policy.input_features["observation.images.front"].shape == (3, 480, 640)


def test_policy_path_gives_the_settings_but_not_the_old_runs(run):
    run_dir, original = run
    policy = parse_train([f"--policy.path={run_dir}", "--policy.n_action_steps=2"]).policy
    assert (policy.chunk_size, policy.n_action_steps) == (original.policy.chunk_size, 2)
    assert (policy.input_features, policy.pretrained_path) == (original.policy.input_features, str(run_dir))
    assert (policy.device, policy.push_to_hub, policy.repo_id, policy.use_amp) == (None, False, None, False)
    assert (
        parse_train([f"--policy.path={run_dir}", "--policy.input_features=null"]).policy.input_features == {}
    )
    with pytest.raises(UserError, match="contradicts"):
        parse_train([f"--policy.path={run_dir}", "--policy.type=diffusion"])


def test_policy_path_in_a_file(run, tmp_path):
    policy = from_text(
        tmp_path, f"policy:\n  path: {run[0]}\n  dropout: 0.3\n", "--policy.kl_weight=2"
    ).policy
    assert (policy.dim_model, policy.dropout, policy.kl_weight) == (16, 0.3, 2)


def test_eval_takes_its_simulator_from_the_checkpoint_unless_told(run):
    path = f"--policy.path={run[0]}"
    assert parse_eval([path, "--env.fps=5"]).env == EnvConfig("pusht", episode_length=77, fps=5)
    assert parse_eval([path, "--env.type=pusht"]).env == EnvConfig("pusht", episode_length=77)
    assert parse_eval([path, "--env.type=aloha"]).env == EnvConfig("aloha")
    assert parse_eval([path, "--env.type=pusht", "--env.task=Other-v0"]).env == EnvConfig("pusht", "Other-v0")
    saved(run[0], "paceline_config.json").unlink()
    assert parse_eval([path]).env == EnvConfig("pusht", episode_length=77)
    saved(run[0]).unlink()
    assert parse_eval([path]).env is None
    saved(run[0], "config.yaml").write_text(
        "env:\n  name: aloha\n  task: AlohaTransferCube-v0\n  fps: ${fps}\n"
    )
    assert parse_eval([path]).env == EnvConfig("aloha", "AlohaTransferCube-v0")
    with pytest.raises(UserError, match=r"Add --policy\.path"):
        parse_eval(["--policy.type=act", "--env.type=pusht"])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--dataset.repo_id=me/other"], ("me/other", None, None)),
        (["--dataset.repo_id=me/data"], ("me/data", "here", "v1")),
        (["--dataset.root=there"], (None, "there", None)),
        (["--dataset.root=there", "--resume=true"], ("me/data", "there", "v1")),
        (["--dataset.sources=[{root: a}]"], (None, None, None)),
    ],
)
def test_a_flag_for_other_data_displaces_the_files(tmp_path, flags, expected):
    source = "policy: {type: act}\ndataset: {repo_id: me/data, root: here, revision: v1}"
    dataset = from_text(tmp_path, source, *flags).dataset
    assert (dataset.repo_id, dataset.root, dataset.revision) == expected
