"""Small charts as inline SVG. They take their colours from the page, so they follow its dark mode."""

import statistics
from collections.abc import Sequence

from markupsafe import Markup

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 420, 190, 48, 408, 12, 160
_BINS = 24
_TITLES = {
    "loss": "Training loss",
    "reward": "Reward",
    "completions/mean_length": "Tokens in a sample",
    "entropy": "Entropy",
    "kl": "KL from the starting model",
}


def _spread(values: Sequence[float], low: float, high: float, start: float, end: float) -> list[float]:
    return [start + (end - start) * (value - low) / (high - low or 1) for value in values]


def _framed(title: str, marks: Markup, xs: tuple[float, float], ys: tuple[float, float], unit: str) -> Markup:
    """Only the ends of each axis are labelled."""
    labels = [(_LEFT - 6, _BOTTOM, "end", ys[0]), (_LEFT - 6, _TOP + 8, "end", ys[1])]
    labels += [(_LEFT, _BOTTOM + 18, "start", xs[0]), (_RIGHT, _BOTTOM + 18, "end", xs[1])]
    text = Markup('<text x="{}" y="{}" text-anchor="{}">{}</text>')
    return Markup(
        '<figure><figcaption>{title}</figcaption><svg viewBox="0 0 {width} {height}" role="img" aria-label="{title}">'
        '<path class="axis" d="M{left} {top}V{bottom}H{right}"/>{marks}{labels}</svg></figure>'
    ).format(
        title=title,
        width=_WIDTH,
        height=_HEIGHT,
        left=_LEFT,
        right=_RIGHT,
        top=_TOP,
        bottom=_BOTTOM,
        marks=marks,
        labels=Markup().join(
            text.format(x, y, anchor, f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}")
            for x, y, anchor, value in labels
        )
        + text.format((_LEFT + _RIGHT) / 2, _BOTTOM + 18, "middle", unit),
    )


def curves(history: Sequence[dict[str, float]], validation: Sequence[dict[str, float]] = ()) -> Markup:
    """Each figure that is worth following and was logged. Where there is a reward, the loss says nothing."""
    logged = {name for entry in history for name in entry}
    shown = [name for name in _TITLES if name in logged and not (name == "loss" and "reward" in logged)]
    return Markup().join(_curve(name, history, validation) for name in shown)


def _curve(name: str, history: Sequence[dict[str, float]], validation: Sequence[dict[str, float]]) -> Markup:
    """The logged values, faintly, under their moving average; and those of validation as dots."""
    history, validation = ([entry for entry in entries if name in entry] for entries in (history, validation))
    steps, logged = [entry["step"] for entry in history], [entry[name] for entry in history]
    reach = len(logged) // 30
    smooth = [statistics.fmean(logged[at - min(at, reach) : at + min(at, reach) + 1]) for at in range(len(logged))]
    scored_steps, scores = [entry["step"] for entry in validation], [entry[name] for entry in validation]
    ends, span = (steps[0], max(steps + scored_steps)), (min(logged + scores), max(logged + scores))

    def points(xs: list[float], ys: list[float]) -> list[tuple[float, float]]:
        return list(zip(_spread(xs, *ends, _LEFT, _RIGHT), _spread(ys, *span, _BOTTOM, _TOP), strict=True))

    marks = Markup()
    for style, values in (("raw", logged), ("line", smooth)):
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points(steps, values))
        marks += Markup('<polyline class="{}" points="{}"/>').format(style, path)
    dot = Markup('<circle class="validation" cx="{:.1f}" cy="{:.1f}" r="3.5"/>')
    marks += Markup().join(dot.format(*point) for point in points(scored_steps, scores))
    return _framed(_TITLES[name] + f", and validation {name} as dots" * bool(validation), marks, ends, span, "step")


def margins(values: Sequence[float]) -> Markup:
    """A histogram about zero. To the right of it, the model prefers the chosen reply more than its reference did."""
    reach = max(map(abs, values)) or 1.0
    counts = [0] * _BINS
    for place in _spread(values, -reach, reach, 0, _BINS):
        counts[min(int(place), _BINS - 1)] += 1
    width = (_RIGHT - _LEFT) / _BINS
    bar = Markup('<rect class="{}" x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}"/>')
    tops = _spread(counts, 0, max(counts), _BOTTOM, _TOP)
    bars = Markup().join(
        bar.format("better" if at >= _BINS // 2 else "worse", _LEFT + at * width, top, width - 1, _BOTTOM - top)
        for at, top in enumerate(tops)
    )
    return _framed("Held-out reward margins", bars, (-reach, reach), (0, max(counts)), "chosen minus rejected")
