"""A t-SNE of object features, by domain and class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hf_daod.reporting.report.samples import Finding

_FEWEST_OBJECTS, _MOST_OBJECTS_A_DOMAIN = 8, 100


@dataclass(frozen=True)
class Dot:
    x: float  # from 0 to 1
    y: float
    domain: str
    label: int


def embed(findings: Mapping[str, Sequence[Finding]]) -> list[Dot]:
    """`findings` are one detector's, by domain. Too few objects give no dots."""
    rng, objects = np.random.default_rng(0), []
    for domain, own in findings.items():
        rows = [(domain, *row) for found in own for row in zip(found.detections.labels, found.features, strict=True)]
        objects += [rows[row] for row in rng.permutation(len(rows))[:_MOST_OBJECTS_A_DOMAIN]]
    if len(objects) < _FEWEST_OBJECTS:
        return []

    from sklearn.manifold import TSNE  # takes most of a second, and many runs have no use for it

    domains, labels, features = zip(*objects, strict=True)
    tsne = TSNE(perplexity=min(30, len(objects) / 4), max_iter=400, init="random", method="exact", random_state=0)
    places = tsne.fit_transform(np.stack(features))
    places = (places - places.min(0)) / np.ptp(places, axis=0).clip(1e-9)
    return [Dot(x, y, domain, int(label)) for (x, y), domain, label in zip(places, domains, labels, strict=True)]
