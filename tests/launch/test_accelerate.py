"""The real `accelerate launch`."""

import json
import socket
import sys
from pathlib import Path

import pytest
import yaml

from tests.training.support import ROOT, complete, distance, flags, loss_gap, run, series, weights

EXAMPLES = [ROOT / "examples/accelerate" / name for name in ("one_gpu.yaml", "two_gpus.yaml")]
SHARED = sorted((ROOT.parent / "shared/configs").glob("*.yaml"))


def accelerate(*options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    return (sys.executable, "-m", "accelerate.commands.launch", f"--main_process_port={port}", *options)


def observed(arguments, launcher):
    code, output = complete(
        arguments, launcher=launcher, module="tests.training.disturbed", env={"DISTURB": "observe"}
    )
    assert code == 0, output
    return output


def test_fp16_from_a_config_file_with_an_overflow_on_one_shard(vectors, tmp_path):
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP",
        "fsdp_config": {"fsdp_version": 2, "fsdp_reshard_after_forward": True},
        "num_processes": 2,
    }
    (tmp_path / "fsdp.yaml").write_text(yaml.safe_dump(config))
    folder = tmp_path / "run"
    launcher = accelerate(
        f"--config_file={tmp_path / 'fsdp.yaml'}", "--mixed_precision=fp16", "--enable_cpu_affinity"
    )
    output = observed(flags(vectors, folder, "--steps=12", "--save_freq=1", "--eval_freq=0"), launcher)
    assert "FSDP on 2 ranks" in output
    assert "fp16 (from the launcher)" in output
    seen = [json.loads((folder / f"seen{rank}.json").read_text()) for rank in (0, 1)]
    assert {(each["layer"], each["head"]) for each in seen} == {("torch.float16", "torch.float32")}
    assert not set(seen[0]["cores"]) & set(seen[1]["cores"])
    skipped, scales = series(folder, "skipped_steps"), series(folder, "loss_scale")
    assert (skipped[10] - skipped[9], scales[10] / scales[9]) == (1, 0.5)
    assert distance(weights(folder, "000010"), weights(folder, "000011")) == 0
    assert distance(weights(folder, "000011"), weights(folder, "000012")) > 0


def test_bf16_from_flags_and_a_lone_process(vectors, tmp_path):
    launcher = accelerate("--cpu", "--num_processes=2", "--mixed_precision=bf16")
    output = observed(flags(vectors, tmp_path / "run"), launcher)
    assert "asked for several processes but started only one" in output
    seen = json.loads((tmp_path / "run/seen0.json").read_text())
    assert (seen["layer"], seen["head"]) == ("torch.bfloat16", "torch.float32")


@pytest.mark.slow
@pytest.mark.parametrize("file", [*EXAMPLES, *SHARED], ids=lambda path: path.name)
def test_a_config_file_trains_the_same_policy(vectors, tmp_path, file):
    common = ["--global_batch_size=8", "--accelerator.mixed_precision=no"]
    launcher = (
        Path(sys.executable).with_name("accelerate"),
        "launch",
        *accelerate(f"--config_file={file}")[3:],
    )
    code, output = complete(flags(vectors, tmp_path / "run", *common), launcher=launcher)
    assert code == 0, output
    assert f"{yaml.safe_load(file.read_text())['num_processes']} × CPU" in output
    assert loss_gap(tmp_path / "run", run(flags(vectors, tmp_path / "reference", *common))) < 1e-4


@pytest.mark.slow
def test_debug_mode_checks_collectives(vectors, tmp_path):
    observed(flags(vectors, tmp_path / "run"), accelerate("--multi_gpu", "--num_processes=2", "--debug"))
    assert json.loads((tmp_path / "run/seen1.json").read_text())["debug"] == "DETAIL"


@pytest.mark.slow
def test_dynamo_compiles_each_block_with_inductor(vectors, tmp_path):
    code, output = complete(
        flags(vectors, tmp_path / "run"), launcher=accelerate("--dynamo_backend=inductor")
    )
    assert code == 0, output
    assert "compiled by inductor" in output
    assert loss_gap(tmp_path / "run", run(flags(vectors, tmp_path / "reference"))) < 1e-4
