"""The results of searching a face gallery: `Answer` for each query face, `Match` for each hit."""

from dataclasses import dataclass

from faceprobe.data.records import Box

LOW_QUALITY_VERDICT = "too poor to recognise"


@dataclass(frozen=True)
class Match:
    """A face stored in the gallery, with its distance from a query face.

    Attributes:
        path: The absolute path of its photo.
        identity: Its identity label, or "" if it is unlabeled.
        distance: The distance between its embedding and the query's.
        accepted: Whether it counts as the query's identity: `distance` is below the match
            threshold, and below the distance to the third nearest identity minus
            `Threshold.margin`.
        box: Its bounding box in the photo, in pixels.
        is_bystander: Whether its photo has an identity label that does not belong to this face. If
            so, it is never accepted.
        is_poor: Whether its image quality is too low for recognition. If so, it is never accepted.
        is_borderline: Whether it is accepted but uncertain: `distance` exceeds 90% of the match
            threshold, or its photo has several faces and its label could not be verified.
    """

    path: str
    identity: str
    distance: float
    accepted: bool
    box: Box
    is_bystander: bool
    is_poor: bool
    is_borderline: bool

    @property
    def identity_source(self) -> str:
        """How this face got its identity, in the results of `Gallery.photos_of`.

        The value is `filed` if the identity is the name of the photo's directory, `guessed` if that
        label is unverified because the photo has several faces, and `recognised` if the face is
        unlabeled but matches a labeled face.
        """
        if not self.identity:
            return "recognised"
        return "guessed" if self.is_borderline else "filed"


@dataclass(frozen=True)
class Answer:
    """The gallery search result for one face of a query photo, or for a photo without faces.

    Attributes:
        query: The path of the query photo.
        box: The face's bounding box in pixels, or None if `problem` is set.
        matches: The gallery's faces that are nearest to the query face, nearest first, whether or
            not they are accepted as the same identity.
        problem: Why the file could not be searched, such as no detected face. None if it was
            searched.
        evidence: The accepted gallery face that determines `identity`, or None if no face was
            accepted. It need not be among `matches`.
        is_poor: Whether the query face's image quality is too low for recognition. If so,
            `identity` is None.
    """

    query: str
    box: Box | None
    matches: list[Match]
    problem: str | None = None
    evidence: Match | None = None
    is_poor: bool = False

    @property
    def identity(self) -> str | None:
        """The identity predicted for the query face, or None if no labeled face matches it."""
        return (self.evidence.identity or None) if self.evidence else None

    @property
    def is_borderline(self) -> bool:
        """Whether the accepted match is near the distance threshold or has an unverified label."""
        return bool(self.evidence and self.evidence.is_borderline)

    @property
    def verdict(self) -> str:
        """The text to display for the query face: its predicted identity, or why it has none.

        The reason is "too poor to recognise" for low image quality, "seen, no name" if the matching
        gallery face is unlabeled, and otherwise "unknown".
        """
        if self.is_poor:
            return LOW_QUALITY_VERDICT
        return self.identity or ("seen, no name" if self.evidence else "unknown")
