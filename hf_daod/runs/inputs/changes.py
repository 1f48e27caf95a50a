"""What a run that has trained does when the same command finds other inputs."""

import logging
from collections.abc import Mapping

from hf_daod.core.errors import UserError
from hf_daod.core.records import Dataset
from hf_daod.core.run_folder import RunFolder
from hf_daod.runs.inputs.fingerprints import Fingerprint, changes, is_replaced
from hf_daod.runs.record import RunRecord

logger = logging.getLogger(__name__)


def follow_inputs(
    record: RunRecord, now: Mapping[str, Fingerprint], datasets: Mapping[str, Dataset], folder: RunFolder
) -> None:
    """Steps that are left go on with mended or extended data. No result stands for inputs that it never had."""
    changed = changes(record.inputs, now)
    if not record.inputs:
        logger.info("This run has no record of its inputs' content, so it can't tell whether they have changed.")
    replaced = bool(changed.keys() & {"model", "labeller", "target_labels"}) or any(
        is_replaced(record.inputs[role], datasets[role]) for role in changed.keys() & {"source", "target"}
    )
    if replaced or (changed and record.trained_to_the_end):
        longer = "" if replaced else " A larger --steps would go on with them as they are now."
        raise UserError(
            f"{folder.path} holds a run on other inputs: {'; '.join(changed.values())}. "
            f"Choose another --output, or restore them.{longer}"
        )
    # A stream that is trained on reads on at the revision that it began with, or stops.
    pinned = {role for role in changed.keys() & {"source", "target"} if datasets[role].revision is not None}
    record.inputs |= {role: own for role, own in now.items() if role not in pinned}
    for role in (role for role in changed if role not in pinned):
        logger.warning("%s. The run goes on with it as it is now.", changed[role])
        if role.startswith("val"):  # scores before and after must be of the same images
            for result in record.results.values():
                result.pop("scores", None)
        elif role not in record.changed_inputs:
            record.changed_inputs.append(role)
