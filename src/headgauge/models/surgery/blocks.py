"""Takes whole blocks out of their lists, and gives those that stay their new places."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from torch import nn

from headgauge.errors import Unsupported
from headgauge.models.attached.library import network_in
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import numbered_blocks
from headgauge.models.surgery.config_keys import depth_changes
from headgauge.models.surgery.cut import Surgery
from headgauge.models.surgery.record import cuts_of, record_on, resized_earlier
from headgauge.models.surgery.twin import restate

# Under these names, a block's modules remember which layer of a cache is theirs.
_NAMED_LIKE_A_PLACE = re.compile("layer_(idx|id|index|num|number)")


def cut_blocks(model: Attached, names: Collection[str], surgery: Surgery) -> None:
    """Takes out the named blocks. The model's sites, MLPs and blocks are stale afterwards.

    The config of a transformers model then states the new depth, since its code reads that.
    """
    if not names:
        return
    gone = {block.module for block in model.blocks if block.name in names}
    block_lists = dict.fromkeys(site.block_list for site in model.sites)
    network = network_in(model.module)
    resized = resized_earlier(network) if network else []
    for block_list in block_lists:
        if not isinstance(block_list, nn.ModuleList | nn.Sequential):
            raise Unsupported("The model's blocks are not the entries of a list.")
        places = [place for place, block in enumerate(block_list) if block not in gone]
        if len(places) < len(block_list):
            if network:
                restate(network, depth_changes(network, block_list, places), surgery)
            keep_blocks(block_list, places, surgery)
    if network and record_on(network):  # Its paths have changed.
        restate(network, {((), "cuts"): cuts_of(network, resized)}, surgery)


def keep_blocks(block_list: nn.Module, places: Sequence[int], surgery: Surgery) -> None:
    """Leaves the blocks at `places`, and notes their original numbers on the list."""
    numbered = numbered_blocks(block_list)
    numbers, blocks = zip(*(numbered[place] for place in places), strict=True)
    surgery.set(vars(block_list), "_modules", {str(i): block for i, block in enumerate(blocks)})
    surgery.set(vars(block_list), "kept_blocks", list(numbers))
    for new_place, (old_place, block) in enumerate(zip(places, blocks, strict=True)):
        for module in block.modules():
            attributes = vars(module)
            for name in filter(_NAMED_LIKE_A_PLACE.fullmatch, list(attributes)):
                if type(attributes[name]) is int:
                    surgery.set(attributes, name, attributes[name] + new_place - old_place)


def former_names(model: Attached, gone: Collection[str]) -> Callable[[str], str]:
    """Returns a function from a tensor's name without the blocks `gone` to its name in `model`."""
    paths = {module: path for path, module in model.module.named_modules()}
    n_kept: Counter[str] = Counter()
    former_paths = {}
    for block in model.blocks:
        if gone and block.name not in gone:
            block_list = paths[block.module].rpartition(".")[0]
            former_paths[f"{block_list}.{n_kept[block_list]}."] = f"{paths[block.module]}."
            n_kept[block_list] += 1

    def former_name(name: str) -> str:
        block = next((path for path in former_paths if name.startswith(path)), "")
        return former_paths.get(block, "") + name.removeprefix(block)

    return former_name
