"""Which images a survey takes."""

from types import SimpleNamespace

from hf_daod.data.opening import open_dataset
from hf_daod.models.preprocessing import Preprocessing, size_rule
from hf_daod.selection.survey import SurveyOptions, take_survey
from tests import reference
from tests.training.shapes import write_labelled


def test_a_short_stream_of_unknown_length_gives_each_image_once(tmp_path):
    images = open_dataset(write_labelled(tmp_path / "images", range(3)), labels=False)
    datasets = {"target": SimpleNamespace(size=None, endless=images.endless)}
    survey = take_survey(SurveyOptions(), reference.detector(), Preprocessing(size_rule(96)), datasets, 80, 0)
    assert len(survey.calibration.pixels) == len(survey.reference) == 3
