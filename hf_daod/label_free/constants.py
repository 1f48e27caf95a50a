"""The tuned constants of the defaults, each with its reason. docs/accuracy.md says what data they were tuned on."""

from hf_daod.inference.tta import Augmentation

# The calibration set. It has at most an eighth of the images that training sees, so that judging stays the lesser cost.
MOST_CALIBRATION_IMAGES, TRAINING_IMAGES_PER_CALIBRATION_IMAGE = 128, 8

# AdaBN. Where new statistics undo a change of contrast, flip consistency rises by 0.1 or more, to about 0.7. On mostly
# empty images they make the detector repeat its false alarms, and it rises too, but only to about 0.3.
ADABN_GAIN, ADABN_CONSISTENCY = 0.05, 0.5
ADABN_IMAGES = 64  # of the calibration set, so that one pass over their crops fits any device
UNMIRRORED_VIEW = Augmentation(0.92)  # stands in for the mirror image where a mirror changes classes
SILENCE = 0.15  # squared score an image, added to the total so that finding nothing is not consistent

# Test-time augmentation. Each view shifts objects against the backbone's stride, so its errors are partly its own.
# Crops are not among them: they shrink the boxes of a detector that was not trained on crops.
TEACHING_VIEWS = (Augmentation(), Augmentation(1, True), Augmentation(0.85), Augmentation(1.15, True))
JUDGING_VIEWS = (Augmentation(0.92, True), Augmentation(0.96), Augmentation(1.04, True), Augmentation(1.08))

# The second opinion's tokens. The last layers place boxes less well. The judge reads another layer than the teacher.
TEACHING_DEPTH, JUDGING_DEPTH = 0.75, 0.5  # shares of the backbone's layers
PIXELS_PER_PATCH = 9  # of the detector's input, near its own finest stride. At 13 the smallest class was missed.
MOST_PATCHES = 2048  # an image; attention's cost is quadratic
MOST_TARGET_IMAGES, MOST_SOURCE_IMAGES = 512, 200  # that heads are fitted on
MOST_TOKEN_BYTES = 2**30  # for each of the two domains

# Its head is small and briefly trained on purpose: a larger one learns the detector's errors too.
HEAD_WIDTH, HEAD_DROPOUT, HEAD_STEPS, HEAD_BATCH, HEAD_RATE, HEAD_WEIGHT_DECAY = 64, 0.2, 400, 8, 3e-3, 0.05
HEAT_SPREAD = 0.2  # the deviation of an object's peak, as a share of its sides
HEAD_COMPETENCE = 30  # AP50 on its own training boxes, under which a head can't see a class and has no vote on it
SOURCE_HEAD_TRANSFER = 15  # AP50 against the detector on the target. Useful source heads had 27 and up, a blind one 3.

# Thresholds. The one that maximises expected F1 lets false alarms breed from round to round, so it is raised.
THRESHOLD_RAISE = 1.25
LEAST_CLASS_SHARE = 0.5  # of all classes' threshold, or a class that the target lacks would be learnt from its noise
DOUBTFUL_SHARE = 0.3  # of a threshold. Above it a box is neither an object nor background.

# The ensemble's vote on a pseudo-label, against the teacher's 1. At equal votes the teacher confirms its own errors.
ENSEMBLE_VOTES = 2
LABELLER_VOTES = 3  # against the source detector's 1: the user says that it is stronger, but it has its own errors
MOST_LABELLED_AHEAD = 2048  # a target this small is labelled in batches, which is faster than as training meets it
MOST_CACHED_IMAGES = 200_000  # whose ensemble labels a process keeps, at about 2 kB each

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
BOXES_TO_SCORE_A_CLASS = 5  # one with a stray reference box or two would weigh as much as any other
