"""Reads the values that a job chose for settings that were left unset, such as `head.init`.

They are facts of the job's record, so they are no part of its hash or of its method.
"""

from faceprobe.runs.jobs import JobRecord
from faceprobe.runs.methods import CHECKPOINT_KEY_PREFIX, DEFAULTS_KEY


def extract_default_settings(record: JobRecord) -> dict[str, str]:
    """Return the defaults in `record` by dotted key. Jobs of faceprobe 0.2.0 recorded none.

    Those of the training job that made the job's checkpoint get the prefix `checkpoint.`.
    """
    inherited = (record.facts.get("training") or {}).get(DEFAULTS_KEY, {})
    prefixed = {CHECKPOINT_KEY_PREFIX + key: value for key, value in inherited.items()}
    return prefixed | record.facts.get(DEFAULTS_KEY, {})
