"""Which interface gloo gets. test_hosts.py tries the choice on two hosts."""

import pytest

from paceline.distributed.network_interface import choose

INTERFACES = {
    "lo": ["127.0.0.1", "::1"],
    "docker0": ["172.17.0.1"],
    "eth10": ["10.0.10.5"],
    "eth1": ["10.0.1.5"],
    "eth2": ["10.0.2.5", "fd00::5"],
    "ib0": ["10.1.0.5"],
}


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", "eth2"),
        ("^docker,lo", "eth2"),
        ("^lo", "eth2"),
        ("eth", "eth2"),
        ("ib,eth", "eth2"),
        ("ib", "ib0"),
        ("eth1", "eth10"),
        ("=eth1", "eth1"),
        ("=eth,ib0", "ib0"),
        ("^docker,eth", "ib0"),
        ("^=docker0,eth10,eth2", "eth1"),
        ("^=eth", "eth2"),
        ("absent", "eth2"),
        ("lo", "eth2"),
    ],
)
def test_gloo_takes_the_route_to_the_others_unless_nccl_is_kept_elsewhere(setting, expected):
    assert choose(INTERFACES, "10.0.2.5", setting) == expected


def test_launchers_that_meet_over_loopback_stay_on_it():
    assert choose(INTERFACES, "::1", "") == "lo"
