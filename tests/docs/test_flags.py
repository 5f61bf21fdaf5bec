from pathlib import Path

from docs.flags import reference
from paceline.cli.help import CONFIGS, command_flags
from paceline.config.registry import POLICY_TYPES, config_class


def test_the_page_of_flags_is_current():
    page = (Path(__file__).parents[2] / "docs" / "flags.md").read_text()
    assert page == reference(), "Run: python -m docs.flags > docs/flags.md"


def test_every_flag_is_explained():
    flags = [
        flag for name in CONFIGS for kind in POLICY_TYPES for flag in command_flags(name, config_class(kind))
    ]
    assert {flag.name for flag in flags if not flag.doc} == set()
