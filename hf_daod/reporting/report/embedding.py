"""A t-SNE of object features, by domain and class."""

from collections.abc import Mapping, Sequence

import numpy as np

from hf_daod.reporting.report.charts import COLOURS, Chart, colour, scatter_chart
from hf_daod.reporting.report.samples import Finding

_FEWEST_OBJECTS, _MOST_OBJECTS_A_DOMAIN = 8, 100


def chart_features(title: str, findings: Mapping[str, Sequence[Finding]], classes: Sequence[str]) -> list[Chart]:
    """`findings` are one detector's, by domain. Too few objects give no charts."""
    rng, objects = np.random.default_rng(0), []
    for domain, own in findings.items():
        rows = [(domain, *row) for found in own for row in zip(found.labels, found.features, strict=True)]
        objects += [rows[row] for row in rng.permutation(len(rows))[:_MOST_OBJECTS_A_DOMAIN]]
    if len(objects) < _FEWEST_OBJECTS:
        return []

    from sklearn.manifold import TSNE  # takes most of a second, and many runs have no use for it

    domains, labels, features = zip(*objects, strict=True)
    tsne = TSNE(perplexity=min(30, len(objects) / 4), max_iter=400, init="random", method="exact", random_state=0)
    places = tsne.fit_transform(np.stack(features))
    class_colours = {name: colour(label) for label, name in enumerate(classes)}
    return [
        scatter_chart(f"{title}, by domain", places, domains, dict(zip(findings, COLOURS, strict=False))),
        scatter_chart(f"{title}, by class", places, [classes[label] for label in labels], class_colours),
    ]
