import copy
import json
import re
import shlex
from html.parser import HTMLParser
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from matplotlib.axes import Axes
from PIL import Image

from hf_daod import UserError
from hf_daod.core.records import Dataset, Record
from hf_daod.core.run_folder import RunFolder
from hf_daod.data.opening import open_dataset
from hf_daod.models.preprocessing import Preprocessing, size_rule
from hf_daod.recipe.catalog import load_recipe
from hf_daod.recipe.parsing import parse
from hf_daod.reporting.card import write_card
from hf_daod.reporting.report.curves import Curve, read_curves
from hf_daod.reporting.report.history import chart_history
from hf_daod.reporting.report.samples import take_samples
from hf_daod.reporting.report.writing import write_report
from tests import reference
from tests.miniatures import save_image, write_images
from tests.runs import adapt, write_shapes

MARKUP = ("<script>alert(1)</script>", "a | $x$ **b** _c_ `d` ![e](f) &amp; \\", 'g\n---\nlicense: mit\n# {{ 1 }}"')
SMALL = Preprocessing(size_rule(96))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    @property
    def photos(self):
        return [source for source in self.sources if source.startswith("data:image/jpeg")]

    def handle_data(self, data):
        self.text += data


class Endless(Dataset):
    name = "endless"

    def __init__(self, image):
        self.image = image

    def __iter__(self):
        return (Record(f"{number}.png", number, self.image, None) for number in count())

    def endless(self, seed, cursor=None, shard=(0, 1)):
        raise AssertionError("filling a stream's shuffle buffer would download much")


@pytest.fixture(scope="module")
def mrt(tmp_path_factory):
    root = tmp_path_factory.mktemp("mrt")
    data = write_shapes(root / "shapes")
    return RunFolder(root / "run"), adapt(
        "mrt", root / "run", config="paper", source=data, target=data, val=data, evaluate_every=0, report=True
    )


@pytest.fixture
def marked_up(mrt):
    text = json.dumps(mrt[1])
    for name, markup in zip(mrt[1]["classes"], MARKUP, strict=True):
        text = text.replace(f'"{name}"', json.dumps(markup))
    summary = json.loads(text)
    summary["selection"] |= {"step": 2, "reason": "Step 2 agreed <b>best</b>."}
    for data, markup in zip(summary["data"].values(), MARKUP, strict=True):
        data["name"] = markup.replace("/", "")
    return summary


def test_the_card_gives_the_measured_scores_also_as_metadata(mrt):
    folder, summary = mrt
    card = ModelCard.load(folder.model / "README.md")
    before, after = (summary["scores"][moment]["AP50"] for moment in ("before", "after"))
    metrics = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert (metrics["ap50_before_adaptation"], metrics["ap50"]) == (round(before, 2), round(after, 2))
    assert f"| **AP50** | {before:.1f} | {summary['stages'][0]['scores']['AP50']:.1f} | {after:.1f} |" in card.text
    assert "| teacher.nms | 0.7 |" in card.text and "ICCV 2023" in card.text
    assert str(folder.path.parent) not in str(card) and card.data.base_model is None


def test_names_stay_text_in_the_card(mrt, marked_up, tmp_path):
    write_card(marked_up, tmp_path)
    card, plain = ModelCard.load(tmp_path / "README.md"), ModelCard.load(mrt[0].model / "README.md")
    assert card.data.to_dict().keys() == plain.data.to_dict().keys()
    page, plain_page = (Page(MarkdownIt("commonmark").enable("table").render(each.text)) for each in (card, plain))
    assert [tag for tag in page.tags if tag != "p"] == [tag for tag in plain_page.tags if tag != "p"]
    assert all(" ".join(name.split()) in page.text for name in (*MARKUP, marked_up["selection"]["reason"]))
    assert "$" not in card.text


def test_the_report_of_mrt_with_labels(mrt):
    page = Page(mrt[0].report.read_text())
    for title in ("AP50 by class", "Pseudo-label quality", "Thresholds by class", "Loss in mae", "Object features"):
        assert title in page.text
    assert len(page.photos) == 12 and all(source.startswith("data:image/") for source in page.sources)
    assert str(mrt[0].path.parent) not in page.text
    assert Image.open(mrt[0].picture).width > 1000


def test_the_report_of_dru_without_labels(tmp_path):
    adapt("dru", tmp_path / "run", target=write_images(tmp_path / "images", 2), report=True)
    page = Page((tmp_path / "run" / "report.html").read_text())
    assert all(title in page.text for title in ("DRU's decisions", "Pseudo-labels by class", "Loss in dru"))
    assert "AP50" not in page.text and "t-SNE" not in page.text and len(page.photos) == 4
    assert "Not measured" in (tmp_path / "run" / "model" / "README.md").read_text()


def test_names_stay_text_in_the_report_and_the_choice_is_marked(marked_up, tmp_path):
    folder, detector = RunFolder(tmp_path), reference.detector()
    detector.stock.config.id2label = dict(enumerate(MARKUP))
    names = [f"{group}/{name}" for group in ("selection", "pseudo_labels_by_class", "<i>own") for name in MARKUP]
    lines = ({"stage": "teaching", "step": step} | dict.fromkeys(names, step / 2) for step in (1, 2, 3))
    folder.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines))
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "damaged.png").write_bytes(b"no image")
    for number, pixels in enumerate(reference.inputs()["source.images"].flatten(0, 1)[:6]):
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(tmp_path / "images" / f"<script>{number}.png")
    images = open_dataset(tmp_path / "images")
    write_report(folder, marked_up, copy.deepcopy(detector), detector, SMALL, {"source": images, "target": images})
    page = Page(folder.report.read_text())
    assert "script" not in page.tags and len(page.photos) == 12
    assert all(text in page.text for text in (*MARKUP, "<script>0.png", "<i>own", "Step 2 agreed <b>best</b>."))
    assert "After, by class" in page.text and page.text.count("chosen, step 2") == len(MARKUP)


def test_streams_give_a_bounded_number_of_images_and_never_fail_the_report(mrt, tmp_path):
    def offline():
        raise UserError("The connection is lost.")

    cpu, image = torch.device("cpu"), save_image(tmp_path / "a.png").read_bytes()
    assert len(take_samples(Endless(image), SMALL, 24, cpu)) == 24
    assert len(take_samples(Endless(image), Preprocessing(), 24, cpu)) == 3
    assert take_samples(Endless(offline), SMALL, 24, cpu) == []
    folder = RunFolder(tmp_path)
    folder.metrics.touch()
    write_report(folder, mrt[1], None, reference.detector(), SMALL, {"source": Endless(b"no image")})
    assert "No image could be read" in folder.report.read_text() and not folder.picture.exists()


def test_a_long_journal_is_drawn_with_few_points_and_exact_totals(mrt, tmp_path, monkeypatch):
    lines = ({"stage": "dru", "step": step, "dru/update": step % 4 == 0, "loss/total": 2} for step in range(1, 100_001))
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    curves = read_curves(tmp_path / "metrics.jsonl")
    assert curves["dru"]["update"].accumulated().values[-1] == 25_000
    assert set(curves["dru"]["update"].averaged().values) == {0.25}
    drawn = []
    monkeypatch.setattr(Axes, "plot", lambda _, steps, *style, **colour: drawn.append(len(steps)))
    chart_history(curves, mrt[1] | {"stages": [{"name": "dru", "steps": 100_000}]})
    assert drawn == [100, 100]


def test_agreement_is_charted_beside_the_sources_and_not_called_accuracy(mrt):
    names = ("agreement", "source_agreement", "box_size", "box_count", "score")
    curves = {"selection": dict.fromkeys(names, Curve(np.array([1.0, 2.0]), np.array([0.4, 0.5])))}
    together, *others = chart_history(curves, mrt[1] | {"selection": {"step": 2}})["Choice of weights"]
    assert [name for name, _ in together.keys] == ["adapted detector", "source detector", "chosen, step 2"]
    assert "without labels" in together.note and "not accuracy" in together.note
    assert [chart.title for chart in others] == ["Box size", "Box count", "score"]


def test_each_detector_is_shown_at_its_own_threshold(mrt, tmp_path):
    folder, before, after = RunFolder(tmp_path), reference.detector(), reference.detector()
    folder.metrics.touch()
    Image.fromarray(reference.inputs()["source.images"][0, 0].permute(1, 2, 0).numpy()).save(tmp_path / "a.png")
    after.threshold = 0.01
    scores = before.predict(reference.images("source.images", 0)).logits[-1, 0].sigmoid().amax(-1)
    counts = [int((scores > threshold).sum()) for threshold in (0.3, 0.01)]
    write_report(folder, mrt[1], before, after, SMALL, {"target": open_dataset(tmp_path / "a.png")})
    text = Page(folder.report.read_text()).text
    assert "own threshold.\nBefore: 0.3. After: 0.01." in text
    assert counts[0] < counts[1] and re.findall(r"(\d+) found", text) == list(map(str, counts))


@pytest.mark.parametrize("recipe", ["mrt", "dru"])
@pytest.mark.parametrize("preset", ["city2foggy", "city2bdd", "sim2city"])
def test_the_papers_cards_give_commands_that_parse(recipe, preset):
    card = ModelCard.load(Path(__file__).parents[2] / "model_cards" / f"{recipe}-{preset}.md")
    commands = re.findall(r"^accelerate launch recipes/(\w+)\.py (.*)", card.text.replace("\\\n", ""), re.MULTILINE)
    assert commands[-1][0] == recipe
    for name, flags in commands:
        assert f"--config {preset}" in flags and parse(load_recipe(name), shlex.split(flags)).image_size == 800
    assert "not reproduced" in card.text and not card.data.eval_results
