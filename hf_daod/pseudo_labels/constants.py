"""The tuned constants of pseudo-labels, each with its reason. docs/accuracy.md says what data they were tuned on."""

# The second opinion's tokens. The last layers place boxes less well. Two heads on two layers are steadier than one.
DEPTHS = (0.75, 0.5, 0.625)  # shares of the backbone's layers: those that teach, then the judge's
PIXELS_PER_PATCH = 9  # of the detector's input, near its own finest stride. At 13 the smallest class was missed.
LEAST_PATCHES, LEAST_PIXELS_PER_PATCH = 900, 6  # small inputs can afford a finer grid, which gave 3 points of AP50
MOST_PATCHES = 2048  # an image; attention's cost is quadratic
MOST_TARGET_IMAGES, MOST_SOURCE_IMAGES = 512, 200  # that heads are fitted on
MOST_TOKEN_BYTES = 2**30  # for each of the two domains

# Its head is small and briefly trained on purpose: a larger one learns the detector's errors too.
HEAD_WIDTH, HEAD_DROPOUT, HEAD_STEPS, HEAD_BATCH, HEAD_RATE, HEAD_WEIGHT_DECAY = 64, 0.2, 400, 8, 3e-3, 0.05
BOXES_TO_LEARN_A_CLASS, MOST_HEAD_CLASSES = 5, 100  # each class costs a heat map, and most are absent from a target
HEAT_SPREAD = 0.2  # the deviation of an object's peak, as a share of its sides
HEAD_COMPETENCE = 30  # AP50 on its own training boxes, under which a head can't see a class and has no vote on it
SOURCE_HEAD_TRANSFER = (
    38  # AP50 against the detector on the target. One of 28 harmed its run, and those over 45 all helped.
)

# Thresholds. The one that maximises expected F1 lets false alarms breed from round to round, so it is raised.
THRESHOLD_RAISE = 1.25
LEAST_CLASS_SHARE = 0.5  # of all classes' threshold, or a class that the target lacks would be learnt from its noise
DOUBTFUL_SHARE = 0.3  # of a threshold. Above it a box is neither an object nor background.

# The ensemble's vote on a pseudo-label, against the teacher's 1. At equal votes the teacher confirms its own errors.
ENSEMBLE_VOTES = 2
TEACHER_LIMIT = 2  # times a threshold, on the teacher's score. The ensemble must then give a box half the threshold.
LABELLER_VOTES = 3  # against the source detector's 1: the user says that it is stronger, but it has its own errors

# Looks. Between logarithms of appearance, clusters of one weather are about 0.3 apart, and fog and clear weather 1.
LOOKS_APART, MOST_LOOKS, LEAST_IMAGES_OF_A_LOOK = 0.8, 6, 8

# Target labels. A head is scored only on images that it didn't learn, so one is fitted for each fold.
FOLDS = 4
TRUSTS, TRUST_GAIN = (1, 0.01, 0.3, 3), 0.02  # factors on the detector's vote; the share of AP50 by which 1 is ahead
BOXES_TO_SET_A_THRESHOLD = 10
BOXES_TO_WEIGH_A_VOTE = 30  # on 11 hard ones a good detector lost its vote, and the export 17 points
