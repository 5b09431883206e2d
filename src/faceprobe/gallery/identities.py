"""Groups a gallery's faces by identity label, to look up names and rank identities by distance."""

import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np

from faceprobe.data.sources.layouts import normalize_name
from faceprobe.errors import UserError, require

# The margin is measured to the third nearest identity, because one person may have two names.
MARGIN_RANK = 3


class IdentityIndex:
    """Maps each identity name to the indices of its faces, and each face to an integer label.

    `identities` has the identity name of each of N faces, or "" for an unlabeled face.

    Attributes:
        names: The distinct identities, sorted.
        labels: (N,) each face's index in `names`, or -1 if it is unlabeled.
        face_indices_by_label: For each identity in `names`, an array of the indices of its faces.
    """

    def __init__(self, identities: Sequence[str]) -> None:
        self.names = sorted(set(identities) - {""})
        labels_by_name = {name: label for label, name in enumerate(self.names)}
        self.labels = np.array([labels_by_name.get(name, -1) for name in identities], np.int64)
        order = np.argsort(self.labels, kind="stable")
        starts = np.searchsorted(self.labels[order], np.arange(len(self.names)))
        self._unlabeled_indices, *self.face_indices_by_label = np.split(order, starts)

    def resolve_name(self, query: str) -> str:
        """Return the gallery's identity name that matches `query`, a name typed by the user.

        An exact match is tried first, then one that ignores case, then one that also ignores
        accents. Raises `UserError` if there is no unique match.
        """
        for normalize in (str, _fold_case, fold_name):
            matches = [name for name in self.names if normalize(name) == normalize(query)]
            require(
                len(matches) < 2,
                f"'{query}' matches several identities of the gallery: {', '.join(matches)}. Use "
                "the exact spelling of one.",
            )
            if matches:
                return matches[0]
        closest = ", ".join(get_close_matches(query, self.names, n=6, cutoff=0)) or "none"
        raise UserError(f"The gallery has no identity '{query}'. Closest names: {closest}.")

    def find_nearest_per_identity(self, distances: np.ndarray) -> list[int]:
        """Return the index of the nearest face of each of a query's three nearest identities.

        `distances` has the query's distance to each of the N faces. The result is ordered nearest
        first. Unlabeled faces and infinite distances are skipped, so it may have fewer than three
        (`MARGIN_RANK`) indices.
        """
        remaining = distances.copy()
        remaining[self._unlabeled_indices] = np.inf
        indices: list[int] = []
        while len(indices) < MARGIN_RANK:
            index = int(remaining.argmin())
            if not np.isfinite(remaining[index]):
                break
            indices.append(index)
            remaining[self.face_indices_by_label[self.labels[index]]] = np.inf
        return indices


def _fold_case(name: str) -> str:
    return normalize_name(name).casefold()


def fold_name(name: str) -> str:
    """Return `name` without differences of case, accents and whitespace."""
    characters = unicodedata.normalize("NFD", _fold_case(name))
    return "".join(character for character in characters if not unicodedata.combining(character))
