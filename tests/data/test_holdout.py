import shutil

import numpy as np
import pytest
from PIL import Image

from hf_daod import UserError
from hf_daod.data.holdout import HeldOut
from tests.data.reading import names, read
from tests.miniatures import save_text


def scene(seed, shift=0):
    blocks = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (12, 24, 3), np.uint8))
    return blocks.resize((192, 96), Image.Resampling.BICUBIC).crop((shift, 0, shift + 128, 96))


def write_labelled(root, images):
    (root / "images").mkdir(parents=True)
    for name, image in images.items():
        image.save(root / "images" / name)
        save_text((root / "labels" / name).with_suffix(".txt"), "0 0.5 0.5 0.2 0.2\n")
    save_text(root / "classes.txt", "car\n")
    return root


@pytest.fixture
def families(tmp_path):
    """The dataset, and the names that must stay together."""
    together = [
        {"a.png": scene(100), "z_copy.png": scene(100), "m_small.jpg": scene(100).resize((96, 72))},
        {f"IMG_{number}.png": scene(101, 2 * (number - 7)) for number in range(7, 15)},  # a pan, by its pixels
        {f"street_mp4-{number:04d}.png": scene(200 + number) for number in range(4)},  # by their names
        {f"park_frame_{number}.png": scene(300 + number) for number in range(3)},
        {f"b_jpg.rf.{letter * 32}.png": scene(400 + ord(letter)) for letter in "ab"},
    ]
    images = {f"IMG_{number}.png": scene(number) for number in range(20, 50)}
    write_labelled(tmp_path / "data", images | {name: image for each in together for name, image in each.items()})
    return tmp_path / "data", [{f"images/{name}" for name in each} for each in together]


def test_relatives_stay_on_one_side_whatever_the_seed(families):
    pool, shares = read(families[0]), []
    for seed in range(6):
        held_out = HeldOut(pool, 0.3, seed)
        val, rest = set(names(held_out.dataset)), held_out.removed_from(pool)
        assert len(val) == held_out.dataset.size and 14 <= len(val) <= 18
        assert sorted([*val, *names(rest)]) == sorted(names(pool)) and rest.size == 50 - len(val)
        assert {record.name for (record, _), _ in zip(rest.endless(0), range(rest.size), strict=False)} == {
            *names(rest)
        }
        assert all(family <= val or not family & val for family in families[1])
        shares.append(val)
    assert set(names(HeldOut(pool, 0.3, 0).dataset)) == shares[0] != shares[1]
    assert all(any(family <= val for val in shares) for family in families[1][1:3])


def test_copies_under_other_names_leave_the_training_data(families, tmp_path):
    held_out = HeldOut(read(families[0]), 0.3, 0)
    (tmp_path / "target").mkdir()
    for record in held_out.dataset:
        shutil.copy(record.image, tmp_path / "target" / f"x{record.id}{record.image.suffix}")
    with pytest.raises(UserError, match="leaves no image of target"):
        held_out.removed_from(read(tmp_path / "target", labels=False))
    scene(999).save(tmp_path / "target/new.png")
    assert names(held_out.removed_from(read(tmp_path / "target", labels=False))) == ["new.png"]


def test_one_video_cannot_be_parted_and_two_are_parted_whole(tmp_path, caplog):
    one = {f"{number}.png": scene(0, number) for number in range(10)}
    with pytest.raises(UserError, match="frames of one video"):
        HeldOut(read(write_labelled(tmp_path / "one", one)), 0.2, 0)
    two = one | {f"{number + 10}.png": scene(1, number) for number in range(10)}
    assert HeldOut(read(write_labelled(tmp_path / "two", two)), 0.1, 0).dataset.size == 10
    assert "only 2 separate scenes, so 50%" in caplog.text
