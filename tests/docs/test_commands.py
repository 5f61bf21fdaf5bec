"""The commands that the manual shows, run as written, with flags appended that make them small."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from paceline.cli.flags import parse_train
from paceline.cli.main import main
from tests.deploy.serve.support import free_port, server_process
from tests.docs.workspace import Workspace
from tests.mock_hub import serve_hub
from tests.policies.tiny import TINY

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK = ("quick-start.md",)
RUN_BY_OTHER_SUITES = ("make", "git", "cd", "pip", "python3", "source", "paceline demo")


def commands(page):
    for block in re.findall(r"^```(?:sh|bash)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        text = re.sub(r"(?m)(^| )# .*", "", block.replace("\\\n", " "))
        words = shlex.shlex(text, posix=True, punctuation_chars="\n")
        words.whitespace, words.whitespace_split, words.commenters = " ", True, ""
        line = []
        for word in words:
            if word.strip("\n"):
                line.append(word)
                continue
            if line and not " ".join(line).startswith(RUN_BY_OTHER_SUITES):
                yield line
            line = []


def shrinking(words):
    text = " ".join(words)
    rollouts = ["--eval.n_episodes=2", "--eval.n_videos=0", "--env.episode_length=3"]
    if "eval" in words:
        return [] if "--dataset." in text else rollouts
    if "record" in words:
        return ["--dataset.num_episodes=1", "--num_workers=1"]
    if "tune" in words:
        return [
            *shrinking([word.replace("tune", "train") for word in words]),
            "--accelerator.compile.enable=false",
        ]
    if "train" not in words:
        return []
    kind = re.search(r"policy(?:\.type)?=(act|diffusion)\b", text)
    sizes = [f"--policy.{name}={json.dumps(value)}" for name, value in TINY[kind[1]].items()] if kind else []
    batch = [] if re.search(r"batch_size|--resume", text) else ["--batch_size=1"]
    return ["--steps=2", *batch, *sizes, *(rollouts if re.search(r"env(\.type)?=", text) else [])]


def needs_a_cluster(words):
    return any(word.startswith(("srun", "--nnodes", "--slurm.submit=true")) for word in words)


def execute(words):
    words = [*words, *shrinking(words)]
    if needs_a_cluster(words):
        # The hosts and Slurm suites run their like.
        flags = words[words.index("slurm" if "slurm" in words else "train") + 1 :]
        assert parse_train([flag for flag in flags if not flag.startswith("--slurm.")]).dataset.root
    elif words[0] == "paceline":
        main(words[1:])
    else:
        subprocess.run([Path(sys.executable).with_name(words[0]), *words[1:]], check=True)


@pytest.fixture
def in_background():
    """Starts a `paceline serve` on free ports of loopback, and points the later commands at it."""
    urls = {}

    def handle(words):
        if words[:2] != ["paceline", "serve"]:
            return [re.sub(r"ws://127\.0\.0\.1:\d+", lambda url: urls[url[0]], word) for word in words]
        ports = ["--host=127.0.0.1", "--port=0"] + [f"--zenoh.port={free_port()}"] * ("zenoh" in str(words))
        port = next((word.partition("=")[2] for word in words if word.startswith("--port=")), "8000")
        urls[f"ws://127.0.0.1:{port}"] = stack.enter_context(server_process(*words[2:], *ports)).url
        return None

    with contextlib.ExitStack() as stack:
        yield handle


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    with serve_hub(tmp_path / "home") as hub:
        yield Workspace(hub, tmp_path / "published", execute)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.name in QUICK else [pytest.mark.slow])
        for page in PAGES
        if any(commands(page))
    ],
)
def test_the_commands_of_a_page_run_in_turn(page, workspace, in_background):
    for words in commands(page):
        print("$", shlex.join(words))
        workspace.provide_for(words)
        if not (words := in_background(words)):
            continue
        execute(words)
        for folder in re.findall(r"(?:--output_dir=|hydra\.run\.dir=|--out-dir )(\S+)", " ".join(words)):
            assert "--dry_run" in words or needs_a_cluster(words) or any(Path(folder).iterdir())


def test_a_command_is_read_as_the_shell_reads_it(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```sh\nmake demo\npaceline a \\\n  --b='[1,\n 2]'  # it's why\n\ntorchrun c\n```\n")
    assert list(commands(page)) == [["paceline", "a", "--b=[1,\n 2]"], ["torchrun", "c"]]
