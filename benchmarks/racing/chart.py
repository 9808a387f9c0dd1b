"""The race as an SVG: a panel of bars for each heat, each panel on its own scale."""

from collections.abc import Iterator, Sequence

from racing.contestants import TITLES
from racing.heats import Heat
from racing.tables import number
from racing.targets import rivals

# Mid tones on no background, because a page's theme need not be the one that the browser reports.
GREY, BLUE = "#7a828c", "#2f81f7"
PANEL_WIDTH, NAME_WIDTH, BAR_WIDTH, LINE = 390, 102, 210, 20


def rates(heat: Heat) -> dict[str, float]:
    """The bare runtime would dwarf the servers, so it is drawn only where it is the yardstick."""
    drawn = (name for name in heat.samples if name != "bare" or name in rivals(heat))
    return {name: heat.median(name).rate for name in drawn}


def panel(heat: Heat, left: int, top: int) -> Iterator[str]:
    yield f'<text x="{left}" y="{top}" font-weight="bold">{heat}</text>'
    longest = max(rates(heat).values(), default=0) or 1
    for line, (name, rate) in enumerate(rates(heat).items(), start=1):
        x, y, width = left + NAME_WIDTH, top + line * LINE, round(BAR_WIDTH * rate / longest)
        colour, opacity = (BLUE, 1) if name == "opserve" else (GREY, 0.55)
        yield (
            f'<g fill="{colour}"><text x="{left}" y="{y}">{TITLES[name]}</text>'
            f'<rect x="{x}" y="{y - 11}" width="{width}" height="13" rx="2" opacity="{opacity}"/>'
            f'<text x="{x + width + 6}" y="{y}">{number(rate)}</text></g>'
        )


def svg(heats: Sequence[Heat]) -> str:
    """A row for each workload, and a column for each number of connections."""
    heats = [heat for heat in heats if not heat.arrival_rate]
    title, columns = "Requests a second; longer is better", len({heat.connections for heat in heats}) or 1
    parts, top = [f"<title>{title}</title>", f'<text y="14">{title}</text>'], 44
    for start in range(0, len(heats), columns):
        for column, heat in enumerate(heats[start : start + columns]):
            parts += panel(heat, column * PANEL_WIDTH, top)
        top += (len(rates(heats[start])) + 2) * LINE
    width, height = columns * PANEL_WIDTH, top - LINE
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width}" viewBox="0 0 {width} {height}" '
        f'font-family="system-ui, sans-serif" font-size="13" fill="{GREY}">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])
