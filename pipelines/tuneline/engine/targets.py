"""A micro-batch's targets, the same for packed and padded rows."""

from collections.abc import Sequence

import numpy as np

from tuneline.data.example import LABELS, SOURCE_IDS, TOKEN_TYPES, Example
from tuneline.devices.device import Device
from tuneline.objectives.base import IGNORE, Targets


def targets_of(examples: Sequence[Example], device: Device, size: int | None = None) -> Targets:
    """With `size`, they are padded to so many."""
    lengths = np.concatenate([example.completion_lengths() for example in examples])
    ids = np.concatenate([example.target_ids for example in examples]).astype(np.int64)
    weights = np.concatenate([example.weights[example.weights != 0] for example in examples])
    padding = (0, (size or len(ids)) - len(ids))
    names = sorted(examples[0].extras.keys() - {LABELS, TOKEN_TYPES, SOURCE_IDS})
    return Targets(
        device.tensor(np.pad(ids, padding, constant_values=IGNORE)),
        device.tensor(np.pad(weights, padding)),
        device.tensor(np.pad(np.repeat(np.arange(len(lengths)), lengths), padding)),
        len(lengths),
        {name: device.tensor(np.concatenate([example.extras[name] for example in examples])) for name in names},
    )
