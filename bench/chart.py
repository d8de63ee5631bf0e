"""Draws latency against offered rate as SVG."""

import math

WIDTH, HEIGHT = 720, 400
LEFT, RIGHT, TOP, BOTTOM = 85, 670, 50, 330
COLOURS = {"p50": "#0b62a4", "p99": "#b34700"}


def draw(steps, dry):
    """Each step has `rate`, `p50`, `p99` and `warm` (per cent). `dry` is a rate, or None."""
    low = math.floor(math.log10(min(step.p50 for step in steps)))
    high = math.floor(math.log10(max(step.p99 for step in steps))) + 1

    def x(rate):
        return round(LEFT + (RIGHT - LEFT) * rate / steps[-1].rate, 1)

    def y(ms):
        return round(BOTTOM - (BOTTOM - TOP) * (math.log10(ms) - low) / (high - low), 1)

    def text(across, down, words, anchor="middle", colour="#222"):
        return (
            f'<text x="{across}" y="{down}" text-anchor="{anchor}" fill="{colour}">{words}</text>'
        )

    title = "Latency of a fresh-container call against the offered rate"
    parts = [f"<title>{title}</title>", f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>']
    parts.append(text(WIDTH / 2, 24, title))
    if dry:
        size = f'width="{RIGHT - x(dry):.1f}" height="{BOTTOM - TOP}"'
        parts.append(f'<rect x="{x(dry)}" y="{TOP}" {size} fill="#fbeee2"/>')
        parts.append(text(RIGHT - 6, BOTTOM - 8, f"the pool runs dry from {dry:g} a second", "end"))
    for power in range(low, high + 1):
        level = y(10**power)
        parts.append(f'<path d="M{LEFT} {level}H{RIGHT}" stroke="#ccc"/>')
        parts.append(text(LEFT - 6, level + 4, f"{10**power:,} ms", "end"))
    for down, label, figure in [
        (BOTTOM + 22, "calls/s", lambda step: f"{step.rate:g}"),
        (BOTTOM + 44, "warm", lambda step: f"{step.warm:.0f}%"),
    ]:
        parts.append(text(LEFT - 6, down, label, "end"))
        parts += (text(x(step.rate), down, figure(step)) for step in steps)
    for (name, colour), nudge in zip(COLOURS.items(), (12, -2), strict=True):
        points = [(x(step.rate), y(getattr(step, name))) for step in steps]
        line = " ".join(f"{across},{down}" for across, down in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += (f'<circle cx="{a}" cy="{d}" r="3" fill="{colour}"/>' for a, d in points)
        parts.append(text(RIGHT + 8, points[-1][1] + nudge, name, "start", colour))
    frame = f'viewBox="0 0 {WIDTH} {HEIGHT}" role="img" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])
