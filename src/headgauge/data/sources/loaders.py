"""Draws a sample from a data set by the numbers of its items, so that no other item is loaded."""

from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler

from headgauge.batch import InputSpec
from headgauge.data.options import DataOptions
from headgauge.data.sampling import take_ids
from headgauge.data.sources.hub import is_data_set


def sampled_before_loading(data: Any, spec: InputSpec, options: DataOptions) -> Any:
    """Returns the part of `data` that is asked for, where loading an item may take long.

    Anything else comes back whole. So does a loader that does not simply go in order, since its
    sampler is the user's own choice of examples.
    """
    if options.batches is None:
        return data
    if type(data) is DataLoader and type(data.sampler) is SequentialSampler and data.batch_size:
        count = options.batches * (options.batch_size or data.batch_size)
        return DataLoader(
            data.dataset,
            data.batch_size,
            sampler=take_ids(len(data.sampler), count, options.seed),
            collate_fn=data.collate_fn,
        )
    if not isinstance(data, Sized):
        return data
    numbered: Any = data
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        return [numbered[i] for i in take_ids(len(data), options.limit, options.seed)]
    if is_data_set(data) and "text" not in spec.modalities:
        return numbered.select(take_ids(len(data), options.limit, options.seed))
    return data
