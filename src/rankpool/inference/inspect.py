"""Pictures of a finished run's pooling: its weights, and its output beside max and average."""

import logging
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
import torch.nn.functional as F
from matplotlib import style
from matplotlib.figure import Figure, SubFigure
from torch import Tensor, nn

from rankpool.data.folders.listing import Findings, as_text, printable
from rankpool.errors import InputError
from rankpool.inference.run import PathLike, Run, image_files
from rankpool.ops import Window
from rankpool.plotting import STYLE, WIDTH, draw_values, panels, positions, save, short
from rankpool.pooling.learned import learned_values, named_pools, rank_weights
from rankpool.pooling.maxima import blend

MOST_IMAGES = 16
SHOWN_CHANNELS = 8

_NO_GAPS = {"hspace": 0, "wspace": 0}  # the style's would grow with the whole picture

_log = logging.getLogger("rankpool")


class Pooled(NamedTuple):
    """One image's maps (C, H, W) at one layer."""

    input: Tensor
    output: Tensor
    max: Tensor
    average: Tensor


def inspect_run(run: Run, out: PathLike, images: Iterable[PathLike] = ()) -> list[Path]:
    """Write `weights.png` and a picture for each image into the folder `out`, and list them."""
    folder, pools = Path(out).expanduser(), named_pools(run.model.network)
    if folder.is_file():
        raise InputError(f"--out must be a folder, and {folder} is a file.")
    if not pools:
        raise InputError(f"The network of {run.path} has no layer of a registered pooling method.")
    prepared, written = _prepare(run, images), []
    silent = [name for name, pool in pools.items() if not learned_values(pool)]
    if len(silent) == len(pools) and not prepared:
        raise InputError("This pooling has no learned values to draw. --images shows its output.")
    if silent:
        _log.warning(f"No learned values to draw: {', '.join(silent)}")
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the file has the name
        if len(silent) < len(pools):
            written.append(folder / "weights.png")
            save(_weights_figure(pools), written[-1])
        for number, (path, image) in enumerate(prepared, 1):
            written.append(folder / f"image{number}_{path.stem[:50]}.png")
            save(_image_figure(run, path, image, pools), written[-1])
    return written


def _prepare(run: Run, images: Iterable[PathLike]) -> list[tuple[Path, Tensor]]:
    findings = Findings()
    files = [file for name in images for file in image_files(Path(name).expanduser(), findings)]
    if len(files) > MOST_IMAGES:
        raise InputError(f"--images gives {len(files):,} images. Name at most {MOST_IMAGES}.")
    batches = [batch for _, batch, _ in run.batches(files, findings)] if files else []
    if findings.problems:
        raise InputError(as_text(findings.problems))
    if findings.notes:
        _log.warning(as_text(findings.notes))
    return list(zip(map(Path, files), (image for batch in batches for image in batch), strict=True))


def pooled_maps(run: Run, image: Tensor) -> dict[str, Pooled]:
    """What each 2d pooling layer makes of a prepared image, the first time that it is called."""
    names = {pool: name for name, pool in named_pools(run.model.network).items()}
    found: dict[str, Pooled] = {}

    def record(pool: nn.Module, args: tuple[Any, ...], y: Tensor) -> None:
        if names[pool] not in found and args[0].ndim == 4:
            # Copies, since the next layer may work in place.
            x, y = (maps.to(torch.float32, copy=True) for maps in (args[0], y))
            y = y if y.ndim == 4 else y.view(1, -1, 1, 1)
            windows = *args[1:], getattr(pool, "pool_window", None), getattr(pool, "window", None)
            rivals = _max_and_average(x, y.shape[2:], windows)
            found[names[pool]] = Pooled(*(maps[0].cpu() for maps in (x, y, *rivals)))

    hooks = [pool.register_forward_hook(record) for pool in names]
    try:
        with torch.inference_mode():
            run.model.network(image[None])
    finally:
        for hook in hooks:
            hook.remove()
    return found


def _max_and_average(x: Tensor, size: Any, windows: Iterable[Any]) -> tuple[Tensor, Tensor]:
    """In the layer's window. Where none gives its output's size, in evenly spread ones."""
    for window in windows:
        if isinstance(window, Window) and window.output_size(x.shape[2:]) == size:
            return blend(x, window, 1.0), blend(x, window, 0.0)
    return F.adaptive_max_pool2d(x, size), F.adaptive_avg_pool2d(x, size)


def _title(name: str, pool: Any) -> str:
    is_waiting = getattr(pool, "pretraining", False)
    return short(name) + (f" (still {pool.replaces} pooling, in pretraining)" if is_waiting else "")


def _weights_figure(pools: dict[str, nn.Module]) -> Figure:
    shown = [
        (_title(name, pool), parameter, values.float().cpu().numpy())
        for name, pool in pools.items()
        for parameter, values in learned_values(pool).items()
    ]
    figure, all_axes = panels(len(shown), 2.4, columns=2)
    for axes, (title, parameter, values) in zip(all_axes, shown, strict=True):
        draw_values(axes, parameter, [values], sort=False)  # so that a channel can be looked up
        axes.set_title(title)
    return figure


def _image_figure(run: Run, path: Path, image: Tensor, pools: dict[str, nn.Module]) -> Figure:
    layers = pooled_maps(run, image)
    if left_out := [name for name in pools if name not in layers]:
        _log.warning(f"No 2d maps of {path} to draw: {', '.join(left_out)}")
    heights = [1.6, *(2 if maps.output[0].numel() == 1 else 3.9 for maps in layers.values())]
    figure = Figure(figsize=(WIDTH, sum(heights)), layout="constrained")
    top, *parts = figure.subfigures(len(heights), 1, False, hspace=0, height_ratios=heights).flat
    top.suptitle(f"{short(printable(path.name))}, as the network gets it", fontweight="bold")
    pixels = image.float().cpu().permute(1, 2, 0) * torch.tensor(run.spec.std)
    pixels += torch.tensor(run.spec.mean)
    pixels = pixels / pixels.max() if run.spec.deep else pixels
    axes = top.subplots()
    axes.imshow(pixels.clamp(0, 1).numpy(), "gray", vmin=0, vmax=1)
    axes.set_axis_off()
    for part, (name, maps) in zip(parts, layers.items(), strict=True):
        part.suptitle(_title(name, pools[name]), fontweight="bold")
        if maps.output[0].numel() == 1:
            _draw_global(part, maps)
        else:
            _draw_maps(part, maps, rank_weights(pools[name]))
    return figure


def _draw_maps(part: SubFigure, maps: Pooled, weights: Tensor | None) -> None:
    """A column for each of some channels, on a colour scale of its own."""
    # Where max and average agree, as in a dead channel, there is nothing to see.
    contrast = pd.Series((maps.max - maps.average).mean((1, 2)).numpy())
    channels = contrast.sort_values(ascending=False, kind="stable").index
    titles = [f"channel {channel}" for channel in range(len(channels))]
    if weights is not None and weights.ndim == 2:  # then of every kind that the layer has learned
        places = pd.Series(positions(weights.float().cpu().numpy()))
        titles = [f"channel {channel}\nposition {place:.2f}" for channel, place in places.items()]
        live = places[channels[: max(SHOWN_CHANNELS, (contrast > 0).sum())]]
        turn = live.groupby(live.mul(4).round()).cumcount().sort_values(kind="stable")
        channels = places[turn.index[:SHOWN_CHANNELS]].sort_values().index
    channels = channels[:SHOWN_CHANNELS]
    grid = part.subplots(len(maps), len(channels), squeeze=False, gridspec_kw=_NO_GAPS)
    for column, channel in zip(grid.T, channels, strict=True):
        values = torch.cat([own[channel].flatten() for own in maps])
        for axes, own in zip(column, maps, strict=True):
            axes.imshow(own[channel].numpy(), "magma", vmin=values.min(), vmax=values.max())
            axes.set(xticks=[], yticks=[], frame_on=False)
        column[0].set_title(titles[channel], fontsize=7)
    for axes, label in zip(grid[:, 0], maps._fields, strict=True):
        axes.set_ylabel(label)


def _draw_global(part: SubFigure, maps: Pooled) -> None:
    axes, order = part.subplots(), maps.average.flatten().argsort()
    looks = {"max": ("_", "#D55E00"), "average": ("-", "0.6"), "output": (".", "#0072B2")}
    for label, (mark, colour) in looks.items():
        values = getattr(maps, label).flatten()[order].numpy()
        axes.plot(values, mark, markersize=7, color=colour, label=label)
    axes.set(xlabel="channels, in the order of their average", ylabel="value")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
