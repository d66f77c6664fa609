"""Span tags such as `B-PER`, and the tagging schemes that they follow."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

OUTSIDE_TAGS = ("O", "o", "0", "_", "-")
# A tag set takes its letters from one alphabet. Each has the letters of the roles B, I, E and S, in that order.
ROLES = "BIES"
ALPHABETS = (ROLES, "BILU", "BMES", "BMEW")
# `B-PER`, `B_PER` or `B`; else `PER-B`. A tag set uses one notation throughout.
NOTATIONS = (
    re.compile(r"(?P<letter>[A-Za-z])(?:[-_](?P<type>.*))?"),
    re.compile(r"(?P<type>.+)[-_](?P<letter>[A-Za-z])"),
)
SCHEMES = ("BIOES", "IOB2", "IOE2", "IOB1", "IOE1")  # the most restrictive first
MAX_VIOLATION_RATE = 0.02  # invalid transitions per span: up to this rate they are annotation errors


@dataclass(frozen=True)
class TagSet:
    """The role and the span type of each class. An extra last entry, an O, stands for a sequence boundary."""

    roles: np.ndarray  # B begins a span, I is inside one, E ends one, S is a single-row span and O is outside
    types: np.ndarray  # an integer code for each span type; 0 for O

    def compute_continuations(self) -> np.ndarray:
        """Return a boolean (previous tag, tag) matrix of the transitions that stay within one span."""
        is_open = np.isin(self.roles, ("B", "I"))[:, None]
        return is_open & np.isin(self.roles, ("I", "E")) & (self.types[:, None] == self.types)

    def compute_transitions(self, scheme: str) -> np.ndarray:
        """Return a boolean (previous tag, tag) matrix of the transitions that `scheme` allows."""
        previous_roles = self.roles[:, None]
        continues = self.compute_continuations()
        same_type = self.types[:, None] == self.types
        marks_every_start = continues | ~np.isin(self.roles, ("I", "E"))
        marks_every_end = continues | ~np.isin(previous_roles, ("B", "I"))
        allowed = {
            "BIOES": marks_every_start & marks_every_end,
            "IOB2": marks_every_start,
            "IOE2": marks_every_end,
            "IOB1": same_type | (self.roles != "B"),
            "IOE1": same_type | (previous_roles != "E"),
        }
        return allowed[scheme]

    def infer_scheme(self, previous_tags: np.ndarray, tags: np.ndarray) -> str | None:
        """Return the first of `SCHEMES` that the observed transitions follow and that forbids some transition.

        Return None if there is none, as for IO tags, of which every sequence is valid.
        """
        span_count = np.sum(~self.compute_continuations()[previous_tags, tags] & (self.types[tags] > 0))
        for scheme in SCHEMES:
            allowed = self.compute_transitions(scheme)
            if not allowed.all() and np.sum(~allowed[previous_tags, tags]) <= MAX_VIOLATION_RATE * span_count:
                return scheme
        return None


def parse_tags(classes: Sequence[str]) -> TagSet | None:
    """Return the `TagSet` of `classes`, or None if they are not span tags."""
    for notation in NOTATIONS:
        matches = {index: match for index, name in enumerate(classes) if (match := notation.fullmatch(name))}
        matches = {index: match for index, match in matches.items() if match["letter"].upper() in "".join(ALPHABETS)}
        letters = [match["letter"].upper() for match in matches.values()]
        type_names = [match["type"] or "" for match in matches.values()]
        other_classes = [name for index, name in enumerate(classes) if index not in matches]
        alphabet = next((alphabet for alphabet in ALPHABETS if set(letters) <= set(alphabet)), None)
        if alphabet and _is_tag_set(set(letters), any(type_names), other_classes):
            roles = np.full(len(classes) + 1, "O")
            roles[list(matches)] = [ROLES[alphabet.index(letter)] for letter in letters]
            types = np.zeros(len(classes) + 1, int)
            types[list(matches)] = np.unique(type_names, return_inverse=True)[1] + 1
            return TagSet(roles, types)
    return None


def _is_tag_set(letters: set[str], has_types: bool, other_classes: Sequence[str]) -> bool:
    """Distinguish span tags from ordinary classes with the same `letters`, such as B/M (benign, malignant).

    `other_classes` have no role letter. Beside unmistakable tags, one of them may have any name, such as `Other`.
    """
    has_long_spans = "B" in letters and not letters.isdisjoint("IEL")
    unknown_count = sum(name not in OUTSIDE_TAGS for name in other_classes)
    if unknown_count:
        return unknown_count == 1 and has_types and has_long_spans
    if has_types:
        return has_long_spans or bool(other_classes) or letters <= {"B", "I"}
    return has_long_spans or ("I" in letters and bool(other_classes))
