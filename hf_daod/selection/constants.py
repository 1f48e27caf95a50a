"""The tuned constants of label-free choices, each with its reason. docs/accuracy.md names the data."""

# The calibration set. It has at most an eighth of the images that training sees, so that judging stays the lesser cost.
MOST_CALIBRATION_IMAGES, TRAINING_IMAGES_PER_CALIBRATION_IMAGE = 128, 8
CALIBRATION_IMAGES_PER_PART_IMAGE = 3  # a look, a --target or the source is filled up to this share of the set
MOST_STREAMED_IMAGES = 100_000  # that are read to draw it
SAME_FRAME = (
    0.012  # the largest difference of two thumbnails. Noise and recoding stay below it, a small object doesn't.
)

# AdaBN. Where new statistics undo a change of contrast, flip consistency rises by 0.1 or more, to about 0.7. On mostly
# empty images they make the detector repeat its false alarms, and it rises too, but only to about 0.3.
ADABN_GAIN, ADABN_CONSISTENCY = 0.05, 0.5
ADABN_IMAGES = 64  # of the calibration set
FIRST_ADABN_IMAGES, CONSISTENCY_DOUBT = 16, 0.4  # over the root of the images: how far more of them may move a lead
UNMIRRORED_SCALE = 0.92  # stands in for the mirror image where a mirror changes classes
SILENCE = 0.15  # squared score an image, added to the total so that finding nothing is not consistent

# Test-time augmentation. No view is a crop: those shrink the boxes of a detector that was not trained on crops.
SCALES = (1, 0.87, 1.15, 1.4, 1.75)  # in the order in which they are tried
SCALE_IMAGES, SCALE_BOXES = 32, 100  # that they are tried on, at least
SCALE_GAIN = 0.1  # in flip consistency. Where enlarging helps DETR it is 0.14, and where it harms it reaches 0.07.
LEAST_CONSISTENCY_WHEN_ENLARGED = 0.5  # as a share. The demo's detector keeps a third, and the tuning sets' nearly all.
LARGEST_SIDE = 1000  # pixels of a view's short side. Detectors are trained on no more, and memory would run out.

# The judge. Agreement runs from 0 to 1.
CHECKS, PATIENCE = 5, 3  # in a stage; and in a row without a chosen or a best teacher, before the run stops
MARGIN = 0.02  # over the source detector. Where there is nothing to learn, self-training still gains about half that.
# The reference shares the source detector's errors, so a better teacher can agree less than the best so far: by this
# much, or by this share of the way from that best to 1, which is long where the reference is unreliable.
TOLERANCE, DOUBT = 0.025, 0.25
F1_TOLERANCE = 0.05  # the reference leans to the source detector: by 0.03 where both truly had the same F1
GROUPS = 8  # of calibration images; the share on which a teacher leads says how sure the choice is
BOXES_PER_OBJECT = 1.1  # at the export's threshold, for each of the reference, which leaves out the doubtful ones
MOST_SIZE_DRIFT = 1.18  # of a box's sides, either way. Sound runs stay within 1.1, and harmful ones reach 1.3.
MOST_COUNT_DRIFT = 4  # of the number of confident boxes, either way
# With this lead in agreement, more confident boxes are only higher scores, which the export's threshold follows. DETR's
# rise fivefold as it improves.
LEAD_OVER_INFLATION = 0.15
BOXES_TO_MISS_A_CLASS = 10  # a class with as many boxes has vanished when it keeps under one in so many
BOXES_TO_JUDGE_A_PART = 10  # of the reference; on fewer, one box moves agreement by more than a tenth
SOURCE_TOLERANCE = 0.05  # the source detector has learnt the source's very images, which flatters it
BOXES_TO_SCORE_A_CLASS = 5  # one with a stray reference box or two would weigh as much as any other
EXPORT_NMS, MOST_DUPLICATES = 0.7, 0.02  # an IoU; and the share of an export's confident boxes from which it records it
