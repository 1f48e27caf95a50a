"""Which images are looked at before training."""

import io
import itertools
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from hf_daod.core.records import Dataset, Record
from hf_daod.data.joining import join
from hf_daod.data.opening import open_dataset
from hf_daod.models.preprocessing import Preprocessing, size_rule
from hf_daod.pseudo_labels.labelling import Reading
from hf_daod.selection.sampling import TargetSample, as_samples, draw_records
from hf_daod.selection.survey import SurveyOptions
from hf_daod.selection.surveyor import Surveyor
from tests import reference
from tests.training.shapes import picture, write_labelled

SMALL = Preprocessing(size_rule(96))


class Sorted(Dataset):
    """A stream of unknown length that doesn't shuffle at all."""

    name, format, size = "sorted", "webdataset", None

    def __init__(self, images):
        self.records, self.read = [], 0
        for number, image in enumerate(images):
            image.save(content := io.BytesIO(), "png")
            self.records.append(Record("frame.png", number, content.getvalue(), None))

    def __iter__(self):
        return iter(self.records)

    def endless(self, *_):
        for record in itertools.cycle(self.records):
            self.read += 1
            yield record, None


def scenes(count, first=0, divisor=1):
    return [picture(3 * number)[0].point(lambda value: value // divisor) for number in range(first, first + count)]


def draw_samples(dataset, preprocessing, count, training_images):
    return as_samples(draw_records(dataset, count, Reading(0, training_images)), preprocessing)


def sample_of(images, training_images=1024):
    drawn = draw_samples(Sorted(images), SMALL, 512, training_images)
    return TargetSample.of(drawn, {}, training_images, 512)


def test_a_sorted_stream_is_sampled_as_far_as_training_reads_it():
    cameras = [Image.new("RGB", (8, 8), (50 * (number // 100), number % 100, 0)) for number in range(500)]
    drawn = draw_samples(stream := Sorted(cameras), Preprocessing(size_rule(8)), 100, 400)
    counts = Counter(sample.pixels[0, 0, 0].item() for sample in drawn)
    assert sorted(counts) == [0, 50, 100, 150] and min(counts.values()) > 12 and stream.read == 400


def test_a_short_stream_gives_each_image_once_and_is_not_read_for_ever():
    assert len(list(draw_samples(stream := Sorted(scenes(3)), SMALL, 50, 10**6))) == 3 and stream.read < 300


def test_noisy_copies_of_a_frame_count_once_and_a_small_object_makes_a_new_one():
    rng, still = np.random.default_rng(0), np.asarray(scenes(1)[0].resize((256, 192)), float)
    moved = still.copy()
    moved[20:25, 20:25] = 0
    frames = [Image.fromarray(rng.normal(each, 2).clip(0, 255).astype(np.uint8)) for each in [still] * 30 + [moved]]
    assert len(sample_of(frames).calibration) == 2


@pytest.mark.parametrize(("dark", "sizes"), [(0, [150]), (3, [153]), (12, [150, 12])])
def test_a_small_part_that_looks_different_is_found_and_judged_whole(dark, sizes):
    sample = sample_of(scenes(150) + scenes(dark, 200, divisor=8), training_images=400)
    assert list(map(len, sample.by_look)) == sizes and len(sample.parts()) == (len(sizes) > 1) * 2
    assert all(len(places) >= 12 for places in sample.parts().values())


def test_each_target_is_a_part_however_small(tmp_path):
    folders = [write_labelled(tmp_path / name, numbers) for name, numbers in (("a", range(60)), ("b", range(90, 93)))]
    datasets = {"target": join([open_dataset(folder, labels=False) for folder in folders])}
    survey = Surveyor(SurveyOptions(), reference.detector(), SMALL, datasets, Reading(0, 16)).take()
    assert [len(survey.parts[f"the images of {name}"]) for name in "ab"] == [4, 3]
