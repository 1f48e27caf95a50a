"""How often a few images' interval covers the whole set's difference: python -m benchmarks.accuracy.coverage"""

import argparse

import numpy as np

import hf_daod
from hf_daod.data.classes import match_classes
from hf_daod.data.opening import open_dataset
from hf_daod.evaluation.comparison import compare
from hf_daod.evaluation.scenes import scenes_of
from hf_daod.inference.validation import truths_and_detections


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--against", "--data"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--images", nargs="+", type=int, default=[20, 50])
    parser.add_argument("--draws", type=int, default=200)
    options = parser.parse_args()
    predictors = [hf_daod.Predictor(model) for model in (options.model, options.against)]
    dataset = match_classes(open_dataset(options.data, purpose="val"), predictors[0].classes)
    (truths, first), (_, second) = (
        truths_and_detections(own.detector, own.preprocessing, dataset) for own in predictors
    )
    scenes, rng = scenes_of(dataset), np.random.default_rng(0)
    whole = compare(truths, first, second, scenes, dataset.classes)["AP50"]
    print(f"{len(truths)} images of {scenes.max() + 1} scenes, with a difference of {whole:+.1f}")
    for count in options.images:
        gains = []
        for places in rng.integers(len(truths), size=(options.draws, count)):  # the set stands for a whole domain
            drawn = ([own[place] for place in places] for own in (truths, first, second))
            gains.append(compare(*drawn, np.unique(scenes[places], return_inverse=True)[1], dataset.classes))
        ranges = np.array([(own["low"], own["high"]) for own in gains if own["low"] is not None])
        covered, width = ((ranges[:, 0] <= whole) & (whole <= ranges[:, 1])).mean(), np.median(np.ptp(ranges, axis=1))
        print(f"{count} images: {covered:.0%} of {len(ranges)} intervals cover it, at a median width of {width:.1f}")


if __name__ == "__main__":
    main()
