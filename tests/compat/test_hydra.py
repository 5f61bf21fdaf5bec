import shlex

import pytest

from paceline.cli.flags import parse_eval, parse_train
from paceline.compat.pretrained import save_pretrained
from paceline.compat.settings.train_config import write_train_config
from paceline.config.evaluation import EnvConfig
from paceline.config.train import TrainConfig
from paceline.errors import UserError
from tests.policies.tiny import make_config, make_stats


def printed_flags(capsys):
    return shlex.split(capsys.readouterr().err.split("today's:\n")[1].splitlines()[0])[2:]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "policy=act env=aloha env.task=AlohaTransferCube-v0 dataset_repo_id=a/b training.offline_steps=50000 "
            "training.eval_freq=10000 'hydra.run.dir=out/my run' hydra.job.name=cube use_amp=true",
            "--policy.type=act --env.type=aloha --env.task=AlohaTransferCube-v0 --dataset.repo_id=a/b --steps=50000 "
            "--env_eval_freq=10000 '--output_dir=out/my run' --job_name=cube --policy.use_amp=true",
        ),
        (
            "policy=act_koch_real env=koch_real device=cpu training.lr=1e-4 training.save_freq=5 wandb.enable=false",
            "--policy.type=act --policy.device=cpu --policy.optimizer_lr=1e-4 --save_freq=5 --wandb.enable=false",
        ),
        (
            "policy=diffusion +training.accelerate.enable=true ++training.accelerate.num_processes=2 "
            "training.accelerate.mixed_precision=fp16 training.accelerate.gradient_accumulation_steps=4",
            "--policy.type=diffusion --nproc=2 --accelerator.mixed_precision=fp16 "
            "--accelerator.gradient_accumulation.steps=4",
        ),
        (
            "policy=diffusion training.adam_betas=[0.9,0.99] training.lr_warmup_steps=9 --job_name a=b "
            "training.image_transforms.enable=true",
            "--policy.type=diffusion --policy.optimizer_betas=[0.9,0.99] --policy.scheduler_warmup_steps=9 "
            "--job_name=a=b --dataset.image_transforms.enable=true",
        ),
    ],
)
def test_a_training_line_is_translated_and_printed(capsys, old, new):
    config = parse_train(shlex.split(old))
    assert printed_flags(capsys) == shlex.split(new)
    assert parse_train(shlex.split(new)) == config
    assert capsys.readouterr().err == ""


def test_an_evaluation_line(tmp_path, capsys):
    policy = make_config("diffusion")
    save_pretrained(tmp_path, policy, policy.build().state_dict(), make_stats(policy.features))
    resolved = {"optimizer": policy.optimizer_preset(), "scheduler": policy.scheduler_preset()}
    write_train_config(
        tmp_path, TrainConfig(policy, env=EnvConfig("pusht")), steps=1, batch_size=1, **resolved
    )
    overrides = ["eval.n_episodes=10", "+policy.noise_scheduler_type=DDIM", "use_amp=True"]
    config = parse_eval(["-p", str(tmp_path), "--out-dir", "D", *overrides])
    assert (config.output_dir, config.eval.n_episodes, config.env.type) == ("D", 10, "pusht")
    assert (config.policy.noise_scheduler_type, config.policy.use_amp) == ("DDIM", True)
    flags = printed_flags(capsys)
    assert flags[:2] == [f"--policy.path={tmp_path}", "--output_dir=D"]
    assert parse_eval(flags) == config


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("hydra.run.dir=out/${now:%Y}", "interpolation"),
        ("training.online_steps=100", "recorded data only"),
        ("training.batch_sise=1", "Did you mean --batch_size"),
        ("training.ofline_steps=1", "Did you mean training.offline_steps"),
        ("env=xarm", "not supported"),
        ("-p", "needs a checkpoint"),
    ],
)
def test_what_has_no_translation_is_refused(word, message):
    with pytest.raises(UserError, match=message):
        parse_train(["policy=act", word])


def test_several_datasets_and_the_keys_of_each_transform(capsys):
    jitters = [
        "training.image_transforms.enable=true",
        "training.image_transforms.brightness.weight=0",
        "training.image_transforms.hue.min_max=[-0.1,0.1]",
    ]
    config = parse_train(["policy=act", "dataset_repo_id=[a/b,c/d]", *jitters])
    assert [source.repo_id for source in config.dataset.sources] == ["a/b", "c/d"]
    transforms = config.dataset.image_transforms.tfs
    assert (transforms["brightness"].weight, transforms["contrast"].weight) == (0, 1)
    assert transforms["hue"].kwargs == {"hue": [-0.1, 0.1]}
    assert parse_train(printed_flags(capsys)) == config
