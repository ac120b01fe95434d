"""Says how much memory a model's device can spare for what is held from one pass to the next."""

import psutil
import torch

from headgauge.models.attached.model import Attached

_SHARE_OF_FREE = 1 / 3  # The passes themselves and the solves need the rest.
_ALWAYS_MODEST = 1 << 30


def spare_bytes(model: Attached) -> int:
    """Returns a share of the free memory. Of several GPUs, the fullest decides."""
    parameters = list(model.module.parameters())
    gpus = {parameter.device for parameter in parameters if parameter.device.type == "cuda"}
    if gpus:
        return int(_SHARE_OF_FREE * min(map(_free_on_gpu, gpus)))
    # A container may allow far less than the host has free, so the model's size is a limit too.
    most = max(sum(parameter.nbytes for parameter in parameters) // 2, _ALWAYS_MODEST)
    return min(int(_SHARE_OF_FREE * psutil.virtual_memory().available), most)


def _free_on_gpu(device: torch.device) -> int:
    kept_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + kept_by_torch
