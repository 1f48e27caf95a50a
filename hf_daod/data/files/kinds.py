"""What a file that no reader took looks like, and the words for leaving it out."""

import re
from collections.abc import Iterable

from hf_daod.core.grouping import grouped
from hf_daod.data.files.label_files import read_head
from hf_daod.data.images.decoding import IMAGE_SUFFIXES, OTHER_IMAGE_SUFFIXES, is_visible

UNLISTED = "images that no label file or split lists, left out"
UNUSED_LABELS = "label files without an image here, or in another format, left out"
OTHER_IMAGES = "images in a format that isn't read, such as HEIC, left out until converted to JPEG or PNG"
VIDEOS = "videos, left out unless given by themselves or in a folder without labels"
UNREADABLE_VIDEOS = "videos that give no frame, such as sound alone or an MP4 file without its index, left out"
OTHER_FILES = "other files, left out. An image or a video needs a usual suffix, and an archive must be unpacked"
SEVERAL_PAGES = "animations and stacks, of which only the first picture is read until they are saved as several"
VIDEO = "video"  # as a format

SCORE = re.compile(rb'"score"\s*:\s*0\.\d')  # which detections have, and labels don't

_VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".flv", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".3gp", ".ogv", ".mxf", ".asf", ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg"),
    *(".mjpg", ".dav", ".mod", ".tod", ".vob", ".m2v", ".m2t", ".dv", ".f4v", ".3g2", ".divx", ".y4m", ".ivf", ".nut"),
)
_VIDEO_SUFFIX_SET = frozenset(_VIDEO_SUFFIXES)
_NOTES = re.compile(r"readme|licen[cs]e|copying|thumbs\.db|desktop\.ini", re.IGNORECASE)
_JSON = re.compile(
    rb'"(images|annotations|shapes|regions|objects|detections|labels|result)"\s*:\s*\[\s*\{'
    rb'|"(bbox|box2d|bounding_?[bB]ox|imagePath|shape_attributes|xmin)"\s*:'
)
_LABEL_CONTENT = {
    ".txt": re.compile(rb"\A(#.*\s+)*[^\r\n:#]{1,80}?([ \t,]+[-+.\d][-+.\deE]*){4}"),  # KITTI's calibration has colons
    ".xml": re.compile(rb"<(annotations?|bndbox|box)[\s>]"),
    ".csv": re.compile(rb"\A.*(x_?min|bbox|\bx1\b|region_shape)", re.IGNORECASE),
    ".json": _JSON,
    ".jsonl": _JSON,
}
_OF_A_FORMAT = (*_LABEL_CONTENT, ".yaml", ".yml", ".names", ".data", ".labels", ".cache")


def is_video_name(path: str) -> bool:
    return path[path.rfind(".") :].lower() in _VIDEO_SUFFIX_SET


def unread_media(paths: Iterable[str]) -> dict[str, list[str]]:
    """The videos, and the images in formats that aren't read, by problem."""
    media = (path for path in paths if path.lower().endswith(OTHER_IMAGE_SUFFIXES + _VIDEO_SUFFIXES))
    visible = (path for path in media if path.startswith("/") or is_visible(path))  # a folder's walk skips the hidden
    return grouped((VIDEOS if is_video_name(path) else OTHER_IMAGES, path) for path in visible)


def other_files(paths: Iterable[str], may_be_labels: bool) -> list[str]:
    """Those that are no images or videos. Notes aren't data, and a format's own settings and lists are its affair."""
    known = IMAGE_SUFFIXES + OTHER_IMAGE_SUFFIXES + _VIDEO_SUFFIXES + _OF_A_FORMAT * may_be_labels
    others = (path for path in paths if not path.lower().endswith(known))
    return [path for path in others if not _NOTES.match(path.rpartition("/")[2])]


def suffix_of(path: str) -> str:
    return f".{path.rpartition('.')[2].lower()}"


def looks_like_labels(path: str) -> bool:
    """By its content, since notes, settings and a model's detections have the same suffixes."""
    if content := _LABEL_CONTENT.get(suffix_of(path)):
        head = read_head(path).replace(b"\0", b"")  # no reader takes UTF-16, so such files must at least be named
        return bool(content.search(head)) and not SCORE.search(head)
    return path.endswith("_gtFine_instanceIds.png")
