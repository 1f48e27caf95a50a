"""Large images, seen in tiles."""

import json
from itertools import islice

import numpy as np
import pytest
from PIL import Image

import hf_daod
from hf_daod import UserError
from hf_daod.core.records import Annotations, Detections, Record
from hf_daod.core.tiling import Grid
from hf_daod.data import tiles
from hf_daod.data.cleaning import box_areas
from hf_daod.data.images.decoding import decode, read_header
from hf_daod.evaluation import scoring
from hf_daod.inference.seams import joined, unrivalled
from tests.data.reading import read
from tests.miniatures import Scene, save_json, write_coco
from tests.reference import DETECTOR
from tests.runs import adapt
from tests.training import shapes
from tests.videos import write_video

NOTHING = Detections.from_rows([])


@pytest.fixture(scope="module")
def sheets(tmp_path_factory):
    return shapes.write_sheets(tmp_path_factory.mktemp("sheets"))


@pytest.mark.parametrize("seed", range(20))
def test_each_object_comes_out_once_and_whole_however_the_seams_cut_it(seed):
    rng = np.random.default_rng(seed)
    side, cell = int(rng.integers(60, 140)), int(rng.integers(40, 160))
    grid = Grid(tuple(rng.integers(200, 700, 2).tolist()), side)
    corners = np.stack(np.meshgrid(*(np.arange(length // cell) for length in grid.size)), -1).reshape(-1, 2) * cell
    truth = np.hstack(
        [corners + rng.uniform(0.05, 0.3, corners.shape) * cell, corners + rng.uniform(0.6, 0.95, corners.shape) * cell]
    )
    by_tile = []
    for tile in grid.boxes:
        parts = truth.clip(tile[[0, 1, 0, 1]], tile[[2, 3, 2, 3]])
        by_tile.append(Detections.from_rows([[*part, 0, 0.9] for part in parts[box_areas(parts) > 0]]))
    found = joined(by_tile, NOTHING, grid)
    assert len(found) == len(truth) and np.allclose(found.scores, 0.9)
    assert np.abs(truth[:, None] - found.boxes).max(-1).min(1).max() < 0.04 * side


def test_a_large_object_replaces_its_pieces_and_a_sliver_that_the_neighbour_denies_fades():
    grid = Grid((166, 100), 100)
    left = Detections.from_rows([[10, 0, 100, 40, 0, 0.9], [90, 70, 100, 90, 0, 0.8], [20, 10, 30, 20, 0, 0.7]])
    found = joined([left, NOTHING], Detections.from_rows([[10, 0, 160, 40, 0, 0.95]]), grid)
    assert found.above(0.3).boxes.tolist() == [[10, 0, 160, 40], [20, 10, 30, 20]] and len(found) == 3


def test_an_object_about_as_long_as_a_tile_comes_out_once():
    left = Detections.from_rows([[0, 10, 95, 40, 0, 0.9], [0, 60, 70, 70, 0, 0.9]])
    whole = Detections.from_rows([[0, 10, 101, 40, 0, 0.95], [0, 50, 150, 100, 0, 0.92]])
    found = joined([left, NOTHING], whole, Grid((166, 100), 100))
    assert found.boxes.tolist() == [*whole.boxes.tolist(), [0, 60, 70, 70]]


def test_tiles_find_what_the_whole_sheet_hides_and_their_file_scores_the_same(sheets, tmp_path):
    assert hf_daod.evaluate(sheets, DETECTOR).AP50 < 5
    tiled = hf_daod.evaluate(sheets, DETECTOR, tile=96)
    assert tiled.AP50 > 80 and tiled.recall > 75
    hf_daod.predict(DETECTOR, sheets, tmp_path, tile=96)
    assert pytest.approx(tiled.AP50) == hf_daod.evaluate(sheets, detections=tmp_path / "detections.json", tile=96).AP50


def test_a_file_beside_a_tiled_model_has_the_same_limit_on_boxes(tmp_path):
    corners = [(x, y) for x in range(0, 200, 10) for y in range(0, 100, 10)]
    predictor = hf_daod.Predictor(DETECTOR, tile=96)
    name = predictor.classes[0]
    scene = Scene(tuple((name, (x, y, x + 8, y + 8)) for x, y in corners), size=(200, 100))
    data = write_coco(tmp_path / "data", {"val": [scene]}, [name])
    image = next(iter(read(data))).name
    found = [{"file_name": image, "category_name": name, "bbox": [x, y, 8, 8], "score": 0.9} for x, y in corners]
    (file := tmp_path / "found.json").write_text(json.dumps([own | {"image_id": 1, "category_id": 1} for own in found]))
    scores = hf_daod.evaluate(data, predictor, against=file)
    assert scores.against["AP50"] == 100 and scores.against["gain"]["AP50"] == pytest.approx(scores.AP50 - 100)


def test_the_limit_on_boxes_grows_with_the_tiles(tmp_path):
    corners = [(x, y) for x in range(0, 200, 10) for y in range(0, 100, 10)]
    scene = Scene(tuple(("car", (x, y, x + 8, y + 8)) for x, y in corners), size=(200, 100))
    data = write_coco(tmp_path / "data", {"val": [scene]}, ["car"])
    name = next(iter(read(data))).name
    rows = [{"file_name": name, "category_name": "car", "bbox": [x, y, 8, 8], "score": 0.9} for x, y in corners]
    found = save_json(tmp_path / "found.json", [row | {"image_id": 1, "category_id": 1} for row in rows])
    assert [round(hf_daod.evaluate(data, detections=found, tile=tile).AP50) for tile in (None, 100)] == [50, 100]


def test_small_images_and_frames_pass_through_in_order(sheets, tmp_path):
    sheet, small = decode(next(iter(read(sheets)))).crop((0, 0, 300, 200)), shapes.picture(0)[0]
    predictor = hf_daod.Predictor(DETECTOR, tile=128)
    first, large, last = predictor([small, sheet, small])
    for own in (first, last):
        np.testing.assert_allclose(own.boxes, hf_daod.Predictor(DETECTOR)(small).boxes, atol=0.01)
    frames = hf_daod.predict(predictor, write_video(tmp_path / "a.mp4", [np.asarray(sheet)] * 2, options={"crf": "1"}))
    assert [(own.frame, own.width) for own in frames] == [(0, 300), (1, 300)] and abs(len(frames[0]) - len(large)) < 3
    suggested = hf_daod.suggest(DETECTOR, sheets, tmp_path / "suggested", count=1, tile=96)
    assert len(json.loads((suggested / "annotations.json").read_text())["annotations"]) > 60


def test_crowded_images_are_scored_in_halves_as_they_are_whole(monkeypatch):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 500, (400, 2))
    boxes, plain = np.hstack([corners, corners + rng.uniform(5, 60, (400, 2))]), np.zeros(400, bool)
    truth = Annotations(boxes, rng.integers(2, size=400), rng.random(400) < 0.02, plain, box_areas(boxes))
    found = Detections(boxes.repeat(2, 0) + rng.normal(0, 2, (800, 4)), rng.integers(2, size=800), rng.random(800))
    halved = scoring.score([truth], [found], "ab", limit=None)
    monkeypatch.setattr(scoring, "_PAIRS_AT_A_TIME", 10**9)
    assert scoring.score([truth], [found], "ab", limit=None) == halved


@pytest.mark.parametrize("labels", [True, False])
def test_empty_ground_is_a_fifth_of_training_and_an_image_is_decoded_once_for_many(tmp_path, monkeypatch, labels):
    objects = tuple(("car", (x, y, x + 20, y + 20)) for x in (100, 900, 1500) for y in (150, 600, 1100))
    data, decoded = write_coco(tmp_path, {"train": [Scene(objects, size=(1600, 1200))] * 2}, ["car"]), []
    monkeypatch.setattr(tiles, "decode", lambda record: decoded.append(1) or decode(record))
    drawn = [record for record, _ in islice(tiles.Tiled(read(data, labels=labels), 100).endless(0), 170)]
    shown = [np.ptp(np.asarray(decode(record), int), (0, 1)).max() > 20 for record in drawn]
    assert 0.7 < np.mean(shown) < 0.95 and len(decoded) <= 16
    for record in drawn if labels else ():
        for x1, y1, x2, y2 in record.annotations.boxes:
            assert (
                np.abs(np.subtract(decode(record).getpixel(((x1 + x2) // 2, (y1 + y2) // 2)), (90, 100, 110))).max()
                > 20
            )


def test_an_object_larger_than_a_tile_is_learnt_whole_and_any_cursor_resumes(tmp_path):
    scenes = [Scene((("car", (10, 10, 250, 150)),), size=(300, 200)), Scene((), size=(50, 50))]
    dataset = tiles.Tiled(read(write_coco(tmp_path, {"train": scenes}, ["car"])), 100)
    whole = next(record for record in dataset if record.name.endswith("#whole"))
    assert whole.annotations.boxes.tolist() == [[10, 10, 250, 150]]
    pairs = list(islice(dataset.endless(3), 60))
    for place, (_, cursor) in enumerate(pairs[:-3]):
        resumed = islice(dataset.endless(3, json.loads(json.dumps(cursor))), 3)
        assert [own.name for own, _ in resumed] == [own.name for own, _ in pairs[place + 1 : place + 4]]


def test_an_export_records_its_tiles_for_predict_and_for_the_next_run(sheets, tmp_path):
    summary = adapt("adapt", tmp_path / "run", target=sheets, val=sheets, tile=96, report=True, evaluate_every=0)
    assert summary["tile"] == 96 and summary["scores"]["before"]["AP50"] > 80 and not summary["unseen_objects"]
    assert pytest.approx(summary["scores"]["after"]["AP50"]) == hf_daod.evaluate(sheets, tmp_path / "run").AP50
    assert hf_daod.evaluate(sheets, tmp_path / "run", tile=0).AP50 < 5
    assert "give it one tile at a time" in (tmp_path / "run/model/README.md").read_text()
    assert adapt("source_only", tmp_path / "next", model=tmp_path / "run", source=sheets, steps=1)["tile"] == 96


def test_objects_that_cannot_be_seen_stop_labelled_training_and_are_repeated_otherwise(tmp_path):
    data = write_coco(
        tmp_path / "data", {"train": [Scene((("ellipse", (9, 9, 33, 33)),), size=(1600, 1200))]}, ["ellipse"]
    )
    with pytest.raises(UserError, match=r"too small to be found\. Try --tile 192\."):
        adapt("source_only", tmp_path / "run", source=data)
    assert adapt("source_only", tmp_path / "run", source=data, tile=192, steps=1)["unseen_objects"] == []
    (note,) = adapt("adapt", tmp_path / "whole", target=data, steps=1, report=True)["unseen_objects"]
    assert all(
        "Try --tile 96" in text
        for text in (note, *((tmp_path / "whole" / name).read_text() for name in ("report.html", "model/README.md")))
    )


def test_an_image_past_pillows_own_limit_is_read_and_that_limit_stays(tmp_path):
    limit = Image.MAX_IMAGE_PIXELS
    Image.new("1", (15_000, 12_500)).save(tmp_path / "a.png", compress_level=1)
    assert read_header(tmp_path / "a.png", "a")[:2] == (15_000, 12_500) and limit == Image.MAX_IMAGE_PIXELS


def test_an_object_that_two_tiles_give_two_classes_has_one():
    rows = [[[82, 10, 96, 40, 0, 0.8], [82, 10, 96, 40, 1, 0.4]], [[84, 11, 96, 40, 0, 0.7], [84, 11, 96, 40, 1, 0.5]]]
    found = joined(list(map(Detections.from_rows, rows)), NOTHING, Grid((166, 100), 100))
    assert len(found) == 2 and found.labels[unrivalled(found)].tolist() == [0]


def test_a_bright_timestamp_does_not_hide_faint_objects_from_training():
    pixels = np.full((800, 1200, 3), 100, np.uint8)
    pixels[:, :600][(np.arange(800) % 50 < 8)[:, None] & (np.arange(600) % 50 < 8)] = 125
    pixels[-30:-20, -90:-10] = 255
    drawn = tiles.some_tiles(Record("a", 1, Image.fromarray(pixels), None), 100)
    assert np.mean([(np.asarray(decode(own)) == 125).any() for own in drawn]) > 0.7


def test_a_target_is_also_learnt_whole_where_the_detector_finds_objects_larger_than_a_tile(tmp_path):
    (tmp_path / "large").mkdir()
    shapes.picture(0)[0].resize((512, 384)).save(tmp_path / "large/a.png")
    adapt("dru", run := tmp_path / "run", target=tmp_path / "large", tile=96, steps=1)
    assert json.loads((run / "run.json").read_text())["whole_target"]
    assert len(hf_daod.Predictor(DETECTOR, tile=96)(tmp_path / "large/a.png").boxes) >= 2


def test_a_run_that_began_without_tiles_refuses_them(sheets, tmp_path):
    adapt("dru", tmp_path, target=sheets, steps=1)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["requested"]["tile"], record["whole_target"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="--tile was null and is now 96"):
        adapt("dru", tmp_path, target=sheets, steps=1, tile=96)
