"""What LeRobot's policies ask of a dataset's metadata, answered for the data as it is after our loader."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from paceline.features import FeatureType

if TYPE_CHECKING:
    from paceline.data.interface import Dataset


@dataclass(frozen=True)
class DataFacts:
    """It names no folder: a policy that read the files itself would miss renames, joins and mixing."""

    fps: float | None
    features: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, dataset: "Dataset") -> Self:
        features: dict[str, dict[str, Any]] = {}
        for key, feature in dataset.features.items():
            if feature.type is FeatureType.VISUAL:
                shape, axes = (*feature.shape[1:], feature.shape[0]), ["height", "width", "channels"]
                features[key] = {"dtype": "video", "shape": shape, "names": axes}
            else:
                names = [*dataset.robot.joints.get(key, ())] or None
                features[key] = {"dtype": "float32", "shape": feature.shape, "names": names}
        return cls(dataset.robot.fps, features)
