"""Records which images a set of weights has trained on, and which were held out."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from chainer_det.data.fingerprints import FINGERPRINT
from chainer_det.data.likeness import copies_of

ROW = np.dtype([("print", FINGERPRINT), ("role", np.uint8)])


class Role(enum.IntEnum):
    """Says what an image was used for. If it has two roles, the lower one counts."""

    TRAIN = 0
    GAP = 1  # A frame between the trained and the held-out part of a clip.
    VALID = 2
    TEST = 3
    NEW = 4


@dataclass(frozen=True)
class SeenImages:
    """Has a row for each image. `holdouts` has the fraction and seed of each held-out split."""

    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, ROW))
    holdouts: Mapping[str, list[float]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, parts: Mapping[Role, np.ndarray], holdouts: Mapping[str, list[float]]
    ) -> "SeenImages":
        rows = [np.zeros(0, ROW)]
        for role, prints in parts.items():
            rows.append(np.zeros(len(prints), ROW))
            rows[-1]["print"], rows[-1]["role"] = prints, role
        return cls(_distinct(np.concatenate(rows)), holdouts)

    def prints(self, role: Role) -> np.ndarray:
        return self.rows["print"][self.rows["role"] == role]

    def roles_of(self, prints: np.ndarray) -> np.ndarray:
        """Return each image's own role, or else that of the image which it is a copy of."""
        roles = np.full(len(prints), Role.NEW, np.uint8)
        recorded = [role for role in Role if role != Role.NEW]
        for role in recorded:
            roles[np.isin(prints["content"], self.prints(role)["content"])] = role
        for role in recorded:
            new = np.flatnonzero(roles == Role.NEW)
            roles[new[copies_of(self.prints(role), prints[new])]] = role
        return roles

    def followed_by(self, later: "SeenImages") -> "SeenImages":
        """Return the record after a further training, whose own record is `later`."""
        is_trained = self.rows["role"] == Role.TRAIN
        others = self.rows[~is_trained]
        others = others[~np.isin(others["print"]["content"], later.rows["print"]["content"])]
        others = others[~copies_of(later.prints(Role.TRAIN), others["print"])]
        rows = np.concatenate([self.rows[is_trained], others, later.rows])
        return SeenImages(_distinct(rows), later.holdouts)


def _distinct(rows: np.ndarray) -> np.ndarray:
    rows = rows[np.argsort(rows["role"], kind="stable")]
    return rows[np.unique(rows["print"]["content"], return_index=True)[1]]
