"""What several datasets must agree on to train as one."""

import logging
from collections.abc import Iterable, Mapping

from paceline.config.dataset import DatasetConfig, MixedSourceConfig
from paceline.data.lerobot.selection import matching
from paceline.data.lerobot.source import Source
from paceline.errors import UserError
from paceline.features import Feature
from paceline.formatting import abridge

log = logging.getLogger(__name__)


def shared_features(sources: list[Source], image_size: tuple[int, int] | None) -> dict[str, Feature]:
    """In the first dataset's order."""

    def features(source: Source) -> dict[str, Feature]:
        return {
            key: Feature(spec.feature.type, (3, *image_size))
            if spec.is_camera and image_size
            else spec.feature
            for key, spec in source.specs.items()
        }

    first, *others = sources
    shared = features(first)
    for other in others:
        one, two, own = first.findings.name, other.findings.name, features(other)
        if abs(first.info.fps - other.info.fps) > 1e-3 * first.info.fps:
            raise UserError(
                f"{one} has {first.info.fps:g} fps and {two} has {other.info.fps:g} fps, so a chunk of "
                "actions would span different times. Train on them apart, or resample one."
            )
        if odd := [key for key in shared | own if key not in shared or key not in own]:
            having, lacking = (one, two) if odd[0] in shared else (two, one)
            raise UserError(
                f"{having} has {odd[0]} and {lacking} doesn't. Not in both: {abridge(odd)}. Give a source a "
                '"rename_map" in --dataset.sources, or leave them out with --dataset.drop_features.'
            )
        for key, feature in shared.items():
            specs = first.specs[key], other.specs[key]
            if feature != own[key]:
                remedy = "Leave it out, or train on them apart"
                if all(spec.is_camera for spec in specs):
                    remedy = "Resize both with --dataset.image_size=[HEIGHT,WIDTH]"
                raise UserError(
                    f"{key} has the shape {list(feature.shape)} in {one} and {list(own[key].shape)} in "
                    f"{two}. {remedy}."
                )
            if not specs[0].is_camera:
                parts, others_parts = ([column.name for column in spec.columns] for spec in specs)
                if parts != others_parts and sorted(parts) == sorted(others_parts):
                    raise UserError(
                        f"{key} is {' + '.join(parts)} in {one}, but {' + '.join(others_parts)} in {two}. "
                        "List the columns by name, in one order, in --dataset.concat_features."
                    )
    return shared


def check_flags_matched(config: DatasetConfig, sources: list[Source]) -> None:
    """A name that matches no feature is most likely mistyped."""
    everywhere = {name for source in sources for name in source.known_names}
    _require(everywhere, config.drop_features, "--dataset.drop_features")
    for source in sources:
        if isinstance(source.config, MixedSourceConfig):
            for field in ("drop_features", "rename_map"):
                _require(
                    source.known_names, getattr(source.config, field), f"{field} of {source.findings.name}"
                )


def warn_of_unmatched(rename_map: Mapping[str, str], known: set[str]) -> None:
    """Only a warning, since the map may also be meant for a robot or a simulator."""
    if unmatched := [name for name in rename_map if name not in known]:
        log.warning("--rename_map names %s, which the data doesn't have.", abridge(unmatched))


def _require(names: set[str], patterns: Iterable[str], flag: str) -> None:
    for pattern in patterns:
        if not matching(names, pattern):
            raise UserError(
                f"{flag} names {pattern}, which is no feature. Choose from: {abridge(sorted(names), 30)}."
            )
