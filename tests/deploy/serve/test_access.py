"""Who may connect. `check` opens no socket, and the one server beyond loopback has a network of its own."""

import logging
import os
import signal
import subprocess
import sys

import pytest

import paceline
from paceline.cli.flags import parse
from paceline.cli.main import main
from paceline.deploy.serve.server import check
from paceline.errors import UserError
from tests.deploy.serve.support import TOKEN, make_agent, observations, server_process, serving, tls_flags
from tests.eval.support import make_predictor, save


def checked(*flags):
    return check(parse(paceline.ServeConfig, flags))


@pytest.mark.parametrize("flags", [[], ["--host=localhost"], ["--host=127.0.0.2"], ["--host=::1"]])
def test_loopback_is_the_default_and_needs_nothing(flags):
    assert checked(*flags).address.is_loopback


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::", "192.0.2.1"])
def test_any_other_address_needs_a_token_or_client_certificates(host, certificates, monkeypatch):
    *encrypting, asking = tls_flags(certificates)
    monkeypatch.setenv("PACELINE_TOKEN", "")
    for flags in ([], encrypting):
        with pytest.raises(UserError, match="anyone on the network"):
            checked(f"--host={host}", *flags)
    assert checked(f"--host={host}", *encrypting, asking).token is None
    monkeypatch.setenv("PACELINE_TOKEN", TOKEN)
    assert (access := checked(f"--host={host}")).token == TOKEN
    assert TOKEN not in repr(access)


@pytest.mark.parametrize("content", [TOKEN, f"{TOKEN}\n", f"\ufeff{TOKEN} \r\n\r\n"])
def test_a_token_file_is_read_as_editors_save_it(tmp_path, content):
    (tmp_path / "token").write_bytes(content.encode())
    assert checked(f"--token_file={tmp_path}/token").token == TOKEN


@pytest.mark.parametrize("content", [b"", b"hunter2", b"hunter2 " * 4, ("hunter2" * 4).encode("utf-16")])
def test_a_weak_or_unreadable_token_is_refused_unseen(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    with pytest.raises(UserError, match="16 to 256") as error:
        checked(f"--token_file={tmp_path}/token")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "No policy is given"),
        (["run", f"--token={TOKEN}"], "Did you mean --token_file"),
        (["run", "--token_file=/no/such/file"], "can't be read"),
        (["--trust-remote-code", "run", "--port=70000"], "out of range"),
        (["--trust_remote_code", "false", "--port", "1"], "No policy is given"),
        (["run", "--port"], "--port needs a value"),
        (["run", "--port=70000"], "out of range"),
        (["run", "--tls.client_ca_file=ca.pem"], "Give both"),
        (["run", "--tls.cert_file=/no/a", "--tls.key_file=/no/b"], "Can't use --tls.cert_file"),
        (["run", "--zenoh.semantics=x"], "no effect without --zenoh.port"),
        (["run", "--zenoh.port=1", "--zenoh.deployment=a/*"], "letters, digits"),
    ],
)
def test_a_mistake_is_refused_before_the_policy_loads(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", *flags])
    assert message in (printed := capsys.readouterr().err) and TOKEN not in printed


def test_a_port_in_use_is_refused():
    agent = make_agent()
    with serving(agent) as url, pytest.raises(UserError, match=r"already in use\. Choose another --port"):
        serving(agent, f"--port={url.rpartition(':')[2]}").__enter__()


def test_the_token_is_in_no_log(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    agent = make_agent()
    monkeypatch.setenv("PACELINE_TOKEN", TOKEN)
    with serving(agent) as url:
        with paceline.AsyncAgent(url) as remote:
            remote.act(observations(agent, 1)[0])
        with pytest.raises(UserError, match="wants its token"):
            paceline.AsyncAgent(url, token=f"{TOKEN}-mistyped")
        with pytest.raises(UserError, match="no secret") as error:
            paceline.AsyncAgent(url.replace("//", f"//me:{TOKEN}@"))
    assert "lacks the token" in caplog.text and TOKEN not in caplog.text + str(error.value)


def test_only_a_client_with_a_signed_certificate_gets_in(certificates):
    def connect(url, name, ca="ca"):
        own = name and {"cert_file": certificates / f"{name}.pem", "key_file": certificates / f"{name}.key"}
        return paceline.AsyncAgent(url, ca_file=certificates / f"{ca}.pem", **own or {})

    agent = make_agent()
    with serving(agent, *tls_flags(certificates)) as url:
        for name, ca in ((None, "ca"), ("stranger", "ca"), ("robot", "other_ca")):
            with pytest.raises(UserError, match="Can't connect"):
                connect(url, name, ca)
        with pytest.raises(UserError, match="Can't connect"):
            paceline.AsyncAgent(url.replace("wss", "ws"))
        with connect(url, "robot") as remote:
            assert remote.act(observations(agent, 1)[0]).shape == (2,)


ROBOT = """
import sys, numpy, paceline
with paceline.AsyncAgent(sys.argv[1]) as agent:
    print(agent.act({name: numpy.zeros(each.shape) for name, each in agent.features.items()}).shape)
"""


@pytest.mark.hosts
def test_on_a_network_of_its_own_it_listens_everywhere_only_when_told(tmp_path):
    setup = 'ip link set lo up && ip address add 10.79.0.1/32 dev lo && exec "$@"'
    apart = ["unshare", "--net", "sh", "-c", setup, "sh"]
    checkpoint, with_token = save(make_predictor("act"), tmp_path), os.environ | {"PACELINE_TOKEN": TOKEN}

    def robot(server, env):
        url = f"ws://10.79.0.1:{server.url.rpartition(':')[2]}"
        command = ["nsenter", f"--net=/proc/{server.pid}/ns/net", sys.executable, "-c", ROBOT, url]
        return subprocess.run(command, env=env, text=True, capture_output=True)

    with server_process(checkpoint, env=with_token, prefix=apart) as server:
        assert "Connection refused" in robot(server, with_token).stderr
    with server_process(checkpoint, "--host=0.0.0.0", env=with_token, prefix=apart) as server:
        assert "wants its token" in robot(server, os.environ).stderr
        assert robot(server, with_token).stdout == "(2,)\n"
        server.send_signal(signal.SIGTERM)
        assert server.wait() == 0
        assert "Nothing is encrypted" in server.banner and TOKEN not in server.banner + server.stdout.read()
