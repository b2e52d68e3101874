"""A micro-batch's targets, the same for packed and padded rows."""

from collections.abc import Sequence

import numpy as np

from tuneline.data.example import LABELS, SOURCE_IDS, TOKEN_TYPES, Example
from tuneline.devices.device import Device
from tuneline.objectives.base import IGNORE, TOKENS, Targets


def targets_of(examples: Sequence[Example], device: Device, size: int = 0, completions: int = 0) -> Targets:
    """They are padded to `size` tokens and to so many `completions`."""
    lengths = np.concatenate([example.completion_lengths() for example in examples])
    ids = np.concatenate([example.target_ids for example in examples]).astype(np.int64)
    weights = np.concatenate([example.weights[example.weights != 0] for example in examples])
    padding, absent = (0, max(0, size - len(ids))), (0, max(0, completions - len(lengths)))
    names = sorted(examples[0].extras.keys() - {LABELS, TOKEN_TYPES, SOURCE_IDS})
    extras = {name: np.concatenate([example.extras[name] for example in examples]) for name in names}
    for name, values in extras.items():
        width = len(values) // len(lengths)  # the values that a completion has
        extras[name] = np.pad(values, padding if name.startswith(TOKENS) else (0, width * absent[1]))
    return Targets(
        device.tensor(np.pad(ids, padding, constant_values=IGNORE)),
        device.tensor(np.pad(weights, padding)),
        device.tensor(np.pad(np.repeat(np.arange(len(lengths)), lengths), padding)),
        device.tensor(np.pad(np.ones(len(lengths), bool), absent)),
        {name: device.tensor(values) for name, values in extras.items()},
    )
